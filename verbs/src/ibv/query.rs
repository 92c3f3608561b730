//! Asking a device for its limits, its ports and their tables.

use std::ffi::{CStr, c_int};
use std::{fs, io, mem};

use rdma_mummy_sys as sys;

use super::context::{Context, SYSFS};
use super::object::check;
use crate::{
    Atomics, DeviceInfo, Gid, GidEntry, GidKind, Lid, Limits, Link, Mtu, PartitionKey, PortInfo,
    PortState,
};

/// `IBV_LINK_LAYER_ETHERNET`, which the binding lacks. Anything else means InfiniBand.
const ETHERNET: u8 = 2;
/// `IBV_QPF_GRH_REQUIRED`, likewise.
const GRH_REQUIRED: u8 = 1 << 0;

pub(super) fn device(context: &Context) -> io::Result<DeviceInfo> {
    // SAFETY: the struct is all integers.
    let mut attr: sys::ibv_device_attr = unsafe { mem::zeroed() };
    // SAFETY: the context is open, and `attr` is writable.
    check(unsafe { sys::ibv_query_device(context.raw(), &mut attr) })?;
    Ok(DeviceInfo {
        name: context.name.to_string(),
        numa_node: numa_node(&context.name),
        pci_path: Vec::new(),
        pins_pages: true,
        is_fork_safe: true,
        limits: limits(&attr),
        ports: (1..=attr.phys_port_cnt)
            .map(|number| port(context, number))
            .collect::<Result<_, _>>()?,
    })
}

/// The file is missing for a virtual device, and holds -1 on a machine with one node.
fn numa_node(device: &str) -> Option<u32> {
    fs::read_to_string(format!("{SYSFS}/{device}/device/numa_node")).ok()?.trim().parse().ok()
}

fn limits(attr: &sys::ibv_device_attr) -> Limits {
    let count = |value: c_int| value.max(0) as u32;
    let reads = |value: c_int| value.clamp(0, u8::MAX.into()) as u8;
    Limits {
        inline: 0,
        on_demand_paging: false,
        send_entries: count(attr.max_sge),
        // Some drivers leave it at 0, though every device can read into one entry.
        read_entries: count(attr.max_sge_rd).max(1),
        shared_entries: count(attr.max_srq_sge),
        queue_depth: count(attr.max_qp_wr),
        shared_depth: if attr.max_srq > 0 { count(attr.max_srq_wr) } else { 0 },
        completion_depth: count(attr.max_cqe),
        queue_pairs: count(attr.max_qp),
        region_size: attr.max_mr_size,
        initiator_reads: reads(attr.max_qp_init_rd_atom),
        responder_reads: reads(attr.max_qp_rd_atom),
        atomics: match attr.atomic_cap {
            sys::ibv_atomic_cap::IBV_ATOMIC_HCA => Atomics::Device,
            sys::ibv_atomic_cap::IBV_ATOMIC_GLOB => Atomics::Global,
            _ => Atomics::None,
        },
    }
}

fn port(context: &Context, number: u8) -> io::Result<PortInfo> {
    use sys::ibv_port_state::*;

    // SAFETY: the struct is all integers.
    let mut attr: sys::ibv_port_attr = unsafe { mem::zeroed() };
    // SAFETY: the context is open, and `attr` is writable.
    check(unsafe { sys::ibv_query_port(context.raw(), number, &mut attr) })?;
    // A route names its source GID in 8 bits, so later entries are of no use.
    let gids = (0..=u8::MAX).take(attr.gid_tbl_len.max(0) as usize);
    let gids = gids.filter_map(|index| gid(context, number, index).transpose());
    let partitions = (0..attr.pkey_tbl_len).map(|index| partition(context, number, index));
    Ok(PortInfo {
        number,
        state: match attr.state {
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
            IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initialising,
            _ => PortState::Down,
        },
        link: if attr.link_layer == ETHERNET { Link::Ethernet } else { Link::InfiniBand },
        lid: Lid(attr.lid),
        grh_required: attr.flags & GRH_REQUIRED != 0,
        // `ibv_mtu` counts from 1, and a port that is down may report anything.
        mtu: Mtu::ALL[attr.active_mtu.clamp(1, 5) as usize - 1],
        speed: None,
        max_message: attr.max_msg_sz,
        gids: gids.collect::<Result<_, _>>()?,
        partitions: partitions.collect(),
        engine: None,
    })
}

/// The entry at `index`, unless it is a gap in the table.
fn gid(context: &Context, port: u8, index: u8) -> io::Result<Option<GidEntry>> {
    // SAFETY: the struct is all integers.
    let mut entry: sys::ibv_gid_entry = unsafe { mem::zeroed() };
    // SAFETY: the context is open, and `entry` is writable.
    let status =
        unsafe { sys::ibv_query_gid_ex(context.raw(), port.into(), index.into(), &mut entry, 0) };
    match status {
        0 => {}
        libc::EOPNOTSUPP => {
            return Err(io::Error::other(
                "libibverbs has no ibv_query_gid_ex; install rdma-core 32 or later",
            ));
        }
        // Besides `ENODATA`, entries of another network namespace fail, in ways that vary.
        _ => return Ok(None),
    }
    // SAFETY: every view of the union is plain bytes.
    let gid = Gid(unsafe { entry.gid.raw });
    let kind = match entry.gid_type {
        sys::IBV_GID_TYPE_IB => GidKind::InfiniBand,
        sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        _ => return Ok(None),
    };
    // An unused InfiniBand entry may still hold the subnet's prefix.
    let unused = !gid.is_unicast() || (kind == GidKind::InfiniBand && gid.0[8..] == [0; 8]);
    Ok((!unused).then(|| GidEntry {
        index,
        gid,
        kind,
        interface: interface_name(entry.ndev_ifindex),
    }))
}

fn interface_name(index: u32) -> Option<String> {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the function requires.
    if index == 0 || unsafe { libc::if_indextoname(index, name.as_mut_ptr().cast()) }.is_null() {
        return None;
    }
    Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned())
}

/// The key at `index`. One that cannot be read counts as unused.
fn partition(context: &Context, port: u8, index: u16) -> PartitionKey {
    let mut key = 0;
    // SAFETY: the context is open, and `key` is writable.
    let status = unsafe { sys::ibv_query_pkey(context.raw(), port, index.into(), &mut key) };
    PartitionKey(if status == 0 { u16::from_be(key) } else { 0 })
}
