//! `fi_getinfo`: what the provider offers, and whether that meets an application's hints.

use std::ffi::{CStr, c_char, c_int};

use byway::{Address, MAX_OUTSTANDING};

use crate::boundary::{array, zeroed};
use crate::errno::{Errno, Result};
use crate::sys::*;

/// The name of the provider, and of its one fabric and domain.
pub const NAME: &CStr = c"byway";

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// Every transport takes this much in a fragment or two.
pub const INJECT_SIZE: usize = 4096;
pub const MAX_MESSAGE: usize = 1 << 40;
/// The bytes in one atomic operation.
pub const MAX_ATOMIC: usize = 64 << 10;
/// The RMA and atomic operations that an endpoint may have under way.
pub const MAX_ACCESSES: usize = 1 << 16;
/// The bytes of an error's description.
pub const MAX_ERROR_DATA: usize = 512;
/// Stands for the counts that only memory and descriptors limit.
const PLENTY: usize = 1 << 20;

/// The only source address. An endpoint gets its name as it opens, so this stands for any, as the
/// port 0 does.
const ANY_SOURCE: [u8; Address::LEN] = [0; _];

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
const MESSAGE_WAYS: u64 = FI_SEND | FI_RECV;
pub const REMOTE_WAYS: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
const ONE_SIDED_WAYS: u64 = FI_READ | FI_WRITE | REMOTE_WAYS;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
pub const TX_WAYS: u64 = FI_SEND | FI_READ | FI_WRITE;
const TX_CAPS: u64 = MESSAGES | ONE_SIDED | TX_WAYS;
const RX_CAPS: u64 =
    MESSAGES | ONE_SIDED | FI_RECV | REMOTE_WAYS | FI_DIRECTED_RECV | FI_MULTI_RECV;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// What an endpoint's default flags may have.
pub const TX_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

const ORDERS: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;

/// Directed receives change what a receive's address means, so only blank hints get them unasked.
fn default_messages(wanted: u64) -> u64 {
    if wanted == 0 { MESSAGES | FI_DIRECTED_RECV } else { MESSAGES }
}

/// The capabilities that asking for `wanted` gives, by fi_getinfo(3)'s rules, if all can be had.
pub fn capabilities(wanted: u64) -> Option<u64> {
    let mut caps = wanted;
    if caps & (MESSAGES | ONE_SIDED) == 0 {
        caps |= default_messages(wanted) | ONE_SIDED;
    }
    let implied = [(MESSAGES, MESSAGE_WAYS), (ONE_SIDED, ONE_SIDED_WAYS), (CAPS, REACH)];
    for (kinds, ways) in implied {
        caps |= if caps & kinds != 0 && caps & ways == 0 { ways } else { 0 };
    }
    caps |= if caps & FI_MSG != 0 && caps & FI_RECV != 0 { FI_MULTI_RECV } else { 0 };
    (wanted & !CAPS == 0).then_some(caps)
}

/// The hints, with zeros for the parts that were left out.
struct Hints {
    info: fi_info,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    endpoint: fi_ep_attr,
    domain: fi_domain_attr,
    fabric: fi_fabric_attr,
}

/// The field's name differs between versions of the headers, and its place does not.
fn data_progress(domain: *mut fi_domain_attr) -> *mut fi_progress {
    domain
        .wrapping_byte_add(std::mem::offset_of!(fi_domain_attr, control_progress))
        .cast::<fi_progress>()
        .wrapping_add(1)
}

impl Hints {
    /// # Safety
    /// The hints' pointers must be null or valid.
    unsafe fn of(hints: Option<&fi_info>) -> Self {
        unsafe fn part<T: Copy>(part: *const T) -> T {
            // SAFETY: passed on to the caller.
            unsafe { part.as_ref() }.copied().unwrap_or(zeroed())
        }
        let info = hints.copied().unwrap_or(zeroed());
        // SAFETY: passed on to the caller.
        let mut wanted = unsafe {
            let (tx, rx, endpoint) = (part(info.tx_attr), part(info.rx_attr), part(info.ep_attr));
            Self { info, tx, rx, endpoint, domain: zeroed(), fabric: part(info.fabric_attr) }
        };
        if info.domain_attr.is_null() {
            wanted.domain.mr_mode = FI_MR_ALLOCATED as c_int;
        } else {
            let len = std::mem::offset_of!(fi_domain_attr, mr_cnt) + size_of::<usize>();
            // SAFETY: the caller's struct may be older and shorter than ours, but has this field.
            unsafe {
                (&raw mut wanted.domain).cast::<u8>().copy_from(info.domain_attr.cast(), len)
            };
        }
        wanted
    }

    /// The capabilities to grant. One-sided access is a default only if `mr_mode` allows it.
    fn capabilities(&self) -> Option<u64> {
        let grant = |wanted| {
            capabilities(wanted).filter(|&caps| registration_mode(caps) & !self.domain.mr_mode == 0)
        };
        let wanted = self.info.caps;
        let needs_one_sided =
            (wanted | self.tx.caps | self.rx.caps) & (ONE_SIDED | ONE_SIDED_WAYS) != 0;
        grant(wanted)
            .or_else(|| grant(wanted | default_messages(wanted)).filter(|_| !needs_one_sided))
    }

    /// Whether everything but the capabilities can be met.
    ///
    /// # Safety
    /// The names must be null or C strings, and the source address as long as it is said to be.
    unsafe fn are_met(&mut self) -> bool {
        let Self { info, tx, rx, endpoint, domain, fabric } = self;
        // SAFETY: the field is within the struct, and the caller vouches for the address.
        let (progress, source) =
            unsafe { (*data_progress(domain), array(info.src_addr.cast(), info.src_addrlen)) };
        // SAFETY: passed on to the caller.
        let is_ours = |name: *mut c_char| name.is_null() || unsafe { CStr::from_ptr(name) } == NAME;
        let bits = [
            (tx.caps | rx.caps | domain.caps, CAPS),
            (tx.op_flags, TX_FLAGS),
            (rx.op_flags, RX_FLAGS),
            (tx.msg_order | rx.msg_order, ORDERS),
            (tx.comp_order | rx.comp_order, 0),
        ];
        let limits = [
            (tx.inject_size, INJECT_SIZE),
            (tx.size, MAX_ACCESSES),
            (rx.size, MAX_OUTSTANDING),
            (tx.iov_limit.max(tx.rma_iov_limit).max(rx.iov_limit).max(domain.mr_iov_limit), 1),
            (endpoint.max_msg_size, MAX_MESSAGE),
            (endpoint.max_order_raw_size, MAX_ATOMIC),
            (endpoint.max_order_war_size, MAX_ATOMIC),
            (endpoint.max_order_waw_size, MAX_ATOMIC),
            (endpoint.tx_ctx_cnt.max(endpoint.rx_ctx_cnt), 1),
            (domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx), 1),
            (domain.max_ep_stx_ctx.max(domain.max_ep_srx_ctx), 0),
            (endpoint.auth_key_size.max(domain.auth_key_size), 0),
            (domain.cq_data_size.max(domain.mr_key_size), size_of::<u64>()),
            (domain.cq_cnt.max(domain.ep_cnt).max(domain.cntr_cnt).max(domain.mr_cnt), PLENTY),
        ];
        bits.iter().all(|(wanted, offered)| wanted & !offered == 0)
            && limits.iter().all(|(wanted, offered)| wanted <= offered)
            && matches!(endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM)
            && endpoint.protocol == FI_PROTO_UNSPEC
            && progress != FI_PROGRESS_AUTO
            && info.addr_format == FI_FORMAT_UNSPEC
            && (info.src_addr.is_null() || source == Ok(&ANY_SOURCE[..]))
            && (info.dest_addr.is_null() || info.dest_addrlen == Address::LEN)
            && is_ours(domain.name)
            && is_ours(fabric.name)
    }

    /// Fills a blank result, but for what it must own.
    ///
    /// # Safety
    /// `info` must have all its parts.
    unsafe fn grant(&self, caps: u64, info: &mut fi_info) {
        let or = |hint: u32, default: u32| if hint == 0 { default } else { hint };
        // SAFETY: passed on to the caller.
        let (tx, rx, endpoint, domain) = unsafe {
            *data_progress(info.domain_attr) = FI_PROGRESS_MANUAL;
            (&mut *info.tx_attr, &mut *info.rx_attr, &mut *info.ep_attr, &mut *info.domain_attr)
        };
        (info.caps, tx.caps, rx.caps) = (caps, caps & TX_CAPS, caps & RX_CAPS);
        let level = if self.tx.op_flags & LEVELS == 0 { FI_INJECT_COMPLETE } else { 0 };
        (tx.op_flags, rx.op_flags) = (self.tx.op_flags | level, self.rx.op_flags);
        (tx.msg_order, rx.msg_order) = (ORDERS, ORDERS);
        (tx.size, rx.size, tx.inject_size) = (MAX_ACCESSES, MAX_OUTSTANDING, INJECT_SIZE);
        (tx.iov_limit, tx.rma_iov_limit, rx.iov_limit, domain.mr_iov_limit) = (1, 1, 1, 1);

        (endpoint.type_, endpoint.max_msg_size) = (FI_EP_RDM, MAX_MESSAGE);
        endpoint.max_order_raw_size = MAX_ATOMIC;
        endpoint.max_order_war_size = MAX_ATOMIC;
        endpoint.max_order_waw_size = MAX_ATOMIC;
        // Any mask will do, so any fields can be had. By default each bit is one. 1 and 2 name formats.
        let format = self.endpoint.mem_tag_format;
        endpoint.mem_tag_format = if format > 2 { format } else { 0xaaaa_aaaa_aaaa_aaaa };
        (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);

        domain.threading = or(self.domain.threading, FI_THREAD_SAFE);
        domain.control_progress = or(self.domain.control_progress, FI_PROGRESS_AUTO);
        domain.av_type = or(self.domain.av_type, FI_AV_TABLE);
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.mr_mode = registration_mode(caps);
        (domain.mr_key_size, domain.cq_data_size) = (size_of::<u64>(), size_of::<u64>());
        (domain.cq_cnt, domain.ep_cnt, domain.cntr_cnt) = (PLENTY, PLENTY, PLENTY);
        (domain.tx_ctx_cnt, domain.rx_ctx_cnt, domain.mr_cnt) = (PLENTY, PLENTY, PLENTY);
        (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
        (domain.caps, domain.max_err_data) = (caps & REACH, MAX_ERROR_DATA);
    }
}

/// An RDMA device pins what peers may reach, so the pages must exist.
fn registration_mode(caps: u64) -> c_int {
    if caps & REMOTE_WAYS == 0 { 0 } else { FI_MR_ALLOCATED as c_int }
}

/// A blank `fi_info` from the libfabric that loaded us, whose structs may be longer than ours.
fn allocate() -> Option<*mut fi_info> {
    // SAFETY: the names are C strings, and the function has had this type in every version.
    unsafe {
        let host = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        // With no such library the handle is null, which searches the program itself.
        let duplicate: Option<unsafe extern "C" fn(*const fi_info) -> *mut fi_info> =
            std::mem::transmute(libc::dlsym(host, c"fi_dupinfo".as_ptr()));
        if !host.is_null() {
            libc::dlclose(host);
        }
        Some(duplicate?(std::ptr::null())).filter(|info| !info.is_null())
    }
}

/// # Safety
/// As fi_getinfo(3) says.
pub unsafe fn get(
    api: u32,
    has_node_or_service: bool,
    flags: u64,
    hints: Option<&fi_info>,
    found: *mut *mut fi_info,
) -> Result<c_int> {
    /// Older headers do not name it. Nothing is cached, so there is nothing to scan again.
    const RESCAN: u64 = 1 << 35;
    // The other flags come with a node or a service, or from a provider that would layer itself over this one.
    Errno::NODATA.unless(
        api >= version(1, 5) && !has_node_or_service && flags & !(FI_SOURCE | RESCAN) == 0,
    )?;
    // SAFETY: the caller vouches for the hints and `found`. The result has all its parts, and
    // libfabric frees what they point to with `free`.
    unsafe {
        let mut wanted = Hints::of(hints);
        let caps = wanted.capabilities().ok_or(Errno::NODATA)?;
        Errno::NODATA.unless(wanted.are_met())?;

        let info = &mut *allocate().ok_or(Errno::NOMEM)?;
        wanted.grant(caps, info);
        (*info.domain_attr).name = libc::strdup(NAME.as_ptr());
        (*info.fabric_attr).name = libc::strdup(NAME.as_ptr());
        let duplicate = |address: *const u8| {
            let copy = libc::malloc(Address::LEN);
            let len = if copy.is_null() { 0 } else { Address::LEN };
            copy.copy_from(address.cast(), len);
            (copy, len)
        };
        (info.src_addr, info.src_addrlen) = duplicate(ANY_SOURCE.as_ptr());
        if !wanted.info.dest_addr.is_null() {
            (info.dest_addr, info.dest_addrlen) = duplicate(wanted.info.dest_addr.cast());
        }
        found.write(info);
    }
    Ok(0)
}
