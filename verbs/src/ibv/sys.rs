//! The structures and constants of `infiniband/verbs.h` that Byway uses, under their C names.
//!
//! Requests and completions are not here, since the crate's own types have their layouts. A C `enum`
//! is a plain integer, so that a value from a newer release is harmless. A field that starts with
//! `_` stands for one or more that Byway never touches. The `layout` test checks all of this.

use std::ffi::{c_int, c_void};

use crate::Completion;
use crate::provider::{ReceiveRequest, SendRequest};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

/// A `whole` structure has the header's size. A `prefix` leaves out the last fields, so only the
/// library may make one, unless it is told the size.
macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub const STRUCTURES: &[super::layout::Structure] =
            &[$(super::layout::structure!($extent $name as $name, $($field = $field),*)),*];
    };
}

constants! {
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_TRANSPORT_IWARP: c_int = 1;
    IBV_TRANSPORT_USNIC: c_int = 2;
    IBV_TRANSPORT_USNIC_UDP: c_int = 3;
    IBV_TRANSPORT_UNSPECIFIED: c_int = 4;

    IBV_FORK_UNNEEDED: u32 = 2;

    IBV_ATOMIC_HCA: u32 = 1;
    IBV_ATOMIC_GLOB: u32 = 2;

    IBV_ODP_SUPPORT: u64 = 1 << 0;
    IBV_ODP_SUPPORT_SEND: u32 = 1 << 0;
    IBV_ODP_SUPPORT_WRITE: u32 = 1 << 2;
    IBV_ODP_SUPPORT_READ: u32 = 1 << 3;

    IBV_PORT_INIT: u32 = 2;
    IBV_PORT_ARMED: u32 = 3;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_PORT_ACTIVE_DEFER: u32 = 5;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_QPF_GRH_REQUIRED: u8 = 1 << 0;
    IBV_MTU_256: u32 = 1;
    IBV_MTU_4096: u32 = 5;

    IBV_GID_TYPE_IB: u32 = 0;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;

    IBV_EVENT_CQ_ERR: u32 = 0;
    IBV_EVENT_QP_FATAL: u32 = 1;
    IBV_EVENT_QP_REQ_ERR: u32 = 2;
    IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ACTIVE: u32 = 9;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_LID_CHANGE: u32 = 11;
    IBV_EVENT_PKEY_CHANGE: u32 = 12;
    IBV_EVENT_SRQ_ERR: u32 = 14;
    IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;
    IBV_EVENT_GID_CHANGE: u32 = 18;

    IBV_ACCESS_OPTIONAL_RANGE: u32 = 0x3ff << 20;

    IBV_QPT_RC: u32 = 2;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_ERR: u32 = 6;

    IBV_QP_STATE: c_int = 1 << 0;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;

    __VERBS_ABI_IS_EXTENDED: usize = usize::MAX;
}

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut Completion) -> c_int;
pub type NotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
/// Takes a chain, and a place for the first request that fails.
type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *const Request, *mut *const Request) -> c_int;
pub type PostSend = Post<ibv_qp, SendRequest>;
pub type PostReceive<Queue> = Post<Queue, ReceiveRequest>;
type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;
type QueryDevice =
    unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> c_int;

/// The header's union is aligned as two 64-bit halves.
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

#[repr(C)]
pub union ibv_event_element {
    pub qp: *mut ibv_qp,
    pub port_num: c_int,
}

structures! {
    whole ibv_device {
        _ops: [usize; 2],
        _node_type: c_int,
        transport_type: c_int,
        name: [u8; 64],
        dev_name: [u8; 64],
        _dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }

    whole ibv_context_ops {
        _before_poll_cq: [usize; 11],
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<NotifyCq>,
        _before_post_srq_recv: [usize; 7],
        post_srq_recv: Option<PostReceive<ibv_srq>>,
        _before_post_send: [usize; 4],
        post_send: Option<PostSend>,
        post_recv: Option<PostReceive<ibv_qp>>,
        _rest: [usize; 5],
    }

    whole ibv_context {
        _device: *mut ibv_device,
        ops: ibv_context_ops,
        _cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        _mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }

    // This ends where an extended context's `ibv_context` starts, and new releases add to its front.
    // `sz` counts the bytes that exist, the `ibv_context` included.
    suffix verbs_context {
        query_port: Option<QueryPort>,
        _before_query_device_ex: [usize; 26],
        query_device_ex: Option<QueryDevice>,
        _before_sz: [usize; 11],
        sz: usize,
        context: ibv_context,
    }

    whole ibv_async_event {
        element: ibv_event_element,
        event_type: u32,
    }

    whole ibv_device_attr {
        _fw_ver: [u8; 64],
        _guids: [u64; 2],
        max_mr_size: u64,
        _page_size_cap: u64,
        vendor_id: u32,
        _part_and_version: [u32; 2],
        max_qp: c_int,
        max_qp_wr: c_int,
        _device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        _max_cq: c_int,
        max_cqe: c_int,
        _max_mr_and_pd: [c_int; 2],
        max_qp_rd_atom: c_int,
        _other_rd_atom: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        _before_max_srq: [c_int; 11],
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        _max_pkeys: u16,
        _local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    whole ibv_odp_caps {
        general_caps: u64,
        // For RC, UC and UD.
        per_transport_caps: [u32; 3],
    }

    // Old providers fill the later fields whatever size they are told.
    prefix ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        _comp_mask: u32,
        odp_caps: ibv_odp_caps,
        _rest: [u64; 17],
    }

    whole ibv_port_attr {
        state: u32,
        _max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        _port_cap_flags: u32,
        max_msg_sz: u32,
        _violation_counters: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        _sm_lid: u16,
        _before_active_width: [u8; 5],
        active_width: u8,
        active_speed: u8,
        _phys_state: u8,
        link_layer: u8,
        flags: u8,
        _port_cap_flags2: u16,
        active_speed_ex: u32,
    }

    whole ibv_gid_entry {
        gid: ibv_gid,
        _index_and_port: [u32; 2],
        gid_type: u32,
        ndev_ifindex: u32,
    }

    prefix ibv_pd {
        _context: *mut ibv_context,
    }

    whole ibv_mr {
        _context_pd_addr_length: [usize; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }

    whole ibv_comp_channel {
        _context: *mut ibv_context,
        fd: c_int,
        _refcnt: c_int,
    }

    prefix ibv_cq {
        _context: *mut ibv_context,
    }

    prefix ibv_srq {
        _context: *mut ibv_context,
    }

    whole ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    whole ibv_srq_init_attr {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
    }

    prefix ibv_qp {
        _parents: [usize; 6],
        _handle: u32,
        qp_num: u32,
    }

    whole ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    whole ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }

    whole ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    whole ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        _src_path_bits: u8,
        _static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    whole ibv_qp_attr {
        qp_state: u32,
        _cur_qp_state: u32,
        path_mtu: u32,
        _path_mig_state: u32,
        _qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        _cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        _alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        _alt_pkey_index: u16,
        _draining: [u8; 2],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alt_port_and_timeout: [u8; 2],
        _rate_limit: u32,
    }
}
