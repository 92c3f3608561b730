//! `sendmsg` and `recvmsg`, with the control messages for a traffic class and for a train.
//!
//! The crates that wrap these either allocate for each call, or cannot set all of a traffic class.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::{io, mem};

use libc::c_int;
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrStorage;

/// A control message of up to four bytes. Its padding makes it as long as any such message is.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Control {
    header: libc::cmsghdr,
    data: [u8; 4],
}

// SAFETY: this only does arithmetic.
const _: () = assert!(size_of::<Control>() == unsafe { libc::CMSG_SPACE(4) } as usize);

impl Control {
    fn new(level: c_int, kind: c_int, data: &[u8]) -> Self {
        // SAFETY: it holds only integers.
        let mut control: Self = unsafe { mem::zeroed() };
        control.header.cmsg_len = (mem::offset_of!(Self, data) + data.len()) as _;
        (control.header.cmsg_level, control.header.cmsg_type) = (level, kind);
        control.data[..data.len()].copy_from_slice(data);
        control
    }
}

/// A datagram or a train that has been received.
pub struct Arrival {
    pub from: SocketAddr,
    pub traffic_class: u8,
    pub len: usize,
    /// The length of each datagram but the last.
    pub segment: usize,
}

fn header(bytes: &mut libc::iovec, controls: &mut [Control]) -> libc::msghdr {
    // SAFETY: it holds only integers and raw pointers.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (bytes, 1);
    message.msg_controllen = size_of_val(controls) as _;
    message.msg_control = controls.as_mut_ptr().cast();
    message
}

/// Sends a datagram, or a train of datagrams of `segment` bytes.
pub fn send(
    socket: &UdpSocket,
    to: SocketAddr,
    traffic_class: u8,
    bytes: &[u8],
    segment: Option<u16>,
) -> io::Result<()> {
    let class = c_int::from(traffic_class).to_ne_bytes();
    let mut controls = [
        match to {
            SocketAddr::V4(_) => Control::new(libc::IPPROTO_IP, libc::IP_TOS, &class),
            SocketAddr::V6(_) => Control::new(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, &class),
        },
        Control::new(libc::SOL_UDP, libc::UDP_SEGMENT, &segment.unwrap_or(0).to_ne_bytes()),
    ];
    let mut bytes =
        libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let mut message = header(&mut bytes, &mut controls[..1 + usize::from(segment.is_some())]);
    let to = SocketAddrAny::from(to);
    (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.addr_len());
    // SAFETY: the message points to the address, the bytes and the controls, which are only read.
    match unsafe { libc::sendmsg(socket.as_raw_fd(), &raw const message, 0) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Receives a datagram or a train. Its length is 0 if `room` was too small for it.
pub fn receive(socket: &UdpSocket, room: &mut [u8]) -> io::Result<Arrival> {
    let mut controls = [Control::new(0, 0, &[]); 2];
    let mut room = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
    let mut message = header(&mut room, &mut controls);
    let mut from = mem::MaybeUninit::<SocketAddrStorage>::uninit();
    (message.msg_name, message.msg_namelen) = (from.as_mut_ptr().cast(), size_of_val(&from) as _);
    // SAFETY: the message points to room for the address, the bytes and the controls.
    let len = unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut message, 0) };
    let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: the kernel has written an address of this length.
    let from = unsafe { SocketAddrAny::read(from.as_ptr(), message.msg_namelen) }.try_into()?;
    let len = if message.msg_flags & libc::MSG_TRUNC == 0 { len } else { 0 };
    let mut arrival = Arrival { from, traffic_class: 0, len, segment: len };
    for Control { header, data } in controls {
        match (header.cmsg_level, header.cmsg_type) {
            (libc::IPPROTO_IP, libc::IP_TOS) => arrival.traffic_class = data[0],
            (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                arrival.traffic_class = c_int::from_ne_bytes(data) as u8;
            }
            (libc::SOL_UDP, libc::UDP_GRO) => arrival.segment = c_int::from_ne_bytes(data) as usize,
            _ => {}
        }
    }
    Ok(arrival)
}
