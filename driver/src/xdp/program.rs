//! Loading the [filter](super::filter), and attaching it to an interface.
//!
//! It is attached by a BPF link, which lasts only as long as its descriptor. However the process
//! ends, the interface goes back to the kernel.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{
    XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_map_type,
    bpf_prog_type,
};
use byway_process::Uninherited;
use rustix::io::{Errno, Result};

use super::filter;

/// Where the kernel runs the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Hook {
    /// In the NIC's driver.
    Native = XDP_FLAGS_DRV_MODE,
    /// In the network stack, which is slower but suits any driver and any MTU.
    Generic = XDP_FLAGS_SKB_MODE,
}

/// The attached program. It passes a queue's frames to the kernel until that queue has a socket.
#[derive(Debug)]
pub struct Program {
    _link: Uninherited<OwnedFd>,
    sockets: OwnedFd,
    pub hook: Hook,
}

impl Program {
    pub fn attach(interface_index: u32, queues: u32) -> Result<Self> {
        let sockets = create_map(queues)?;
        let program = load(sockets.as_fd())?;
        let attach = |hook| link(program.as_fd(), interface_index, hook).map(|link| (link, hook));
        let (link, hook) = match attach(Hook::Native) {
            // Drivers refuse in many ways, most often because of a large MTU.
            Err(error) if error != Errno::BUSY => attach(Hook::Generic),
            outcome => outcome,
        }?;
        Ok(Self { _link: Uninherited::new(link), sockets, hook })
    }

    /// Sends a queue's RoCE frames to the socket that is bound to it.
    pub fn redirect(&self, queue: u32, socket: BorrowedFd<'_>) -> Result<()> {
        let socket = socket.as_raw_fd();
        let mut request = blank();
        request.__bindgen_anon_2.map_fd = self.sockets.as_raw_fd() as u32;
        request.__bindgen_anon_2.key = &raw const queue as u64;
        request.__bindgen_anon_2.__bindgen_anon_1.value = &raw const socket as u64;
        // SAFETY: the key and the value are alive, and have the sizes that the map was given.
        unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut request) }.map(drop)
    }
}

fn create_map(queues: u32) -> Result<OwnedFd> {
    let mut request = blank();
    request.__bindgen_anon_1.map_type = bpf_map_type::BPF_MAP_TYPE_XSKMAP as u32;
    request.__bindgen_anon_1.key_size = size_of::<u32>() as u32;
    request.__bindgen_anon_1.value_size = size_of::<RawFd>() as u32;
    request.__bindgen_anon_1.max_entries = queues;
    // SAFETY: the request holds no pointer, and the result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_MAP_CREATE, &mut request)?)) }
}

fn load(sockets: BorrowedFd<'_>) -> Result<OwnedFd> {
    let code = filter::assemble(sockets);
    let mut request = blank();
    request.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_XDP as u32;
    request.__bindgen_anon_3.prog_name = b"byway_roce\0\0\0\0\0\0".map(|byte| byte as _);
    request.__bindgen_anon_3.license = c"MIT OR Apache-2.0".as_ptr() as u64;
    request.__bindgen_anon_3.insns = code.as_ptr() as u64;
    request.__bindgen_anon_3.insn_cnt = code.len() as u32;
    // SAFETY: the code and the licence are alive, and the result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_PROG_LOAD, &mut request)?)) }
}

fn link(program: BorrowedFd<'_>, interface_index: u32, hook: Hook) -> Result<OwnedFd> {
    let mut request = blank();
    request.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    request.link_create.__bindgen_anon_2.target_ifindex = interface_index;
    request.link_create.attach_type = bpf_attach_type::BPF_XDP as u32;
    request.link_create.flags = hook as u32;
    // SAFETY: the request holds no pointer, and the result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_LINK_CREATE, &mut request)?)) }
}

/// The kernel insists that whatever a command does not use is zero.
fn blank() -> bpf_attr {
    // SAFETY: it is a union of integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Every address in the request must be valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, request: &mut bpf_attr) -> Result<RawFd> {
    let request = std::ptr::from_mut(request);
    // SAFETY: the request has the size that is given, and the caller vouches for its contents.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, request, size_of::<bpf_attr>()) } {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        result => Ok(result as RawFd),
    }
}
