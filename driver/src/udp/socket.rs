//! A UDP socket whose datagrams a RoCEv2 peer accepts.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use byway_process::Uninherited;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};

use crate::ROCE_PORT;
const BUFFER_BYTES: usize = 4 << 20;

/// One at RoCEv2's port, or at any other if that is taken.
pub fn bind(address: Ipv4Addr) -> io::Result<Uninherited<UdpSocket>> {
    let socket = match UdpSocket::bind((address, ROCE_PORT)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => UdpSocket::bind((address, 0))?,
        other => other?,
    };
    socket.set_nonblocking(true)?;
    // The ICRC covers the IP id and DF. On an unconnected socket, this makes them 0 and 1.
    sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
    sockopt::set_ip_recvtos(&socket, true)?;
    // Without privilege, the kernel grants as much as its `rmem_max` and `wmem_max` allow.
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES))?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES))?;
    Ok(Uninherited::new(socket))
}

/// The datagrams that the kernel has had no room for, or 0 if it will not say.
pub fn dropped(socket: &UdpSocket) -> u64 {
    let mut figures = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut len = size_of_val(&figures) as libc::socklen_t;
    let (socket, start) = (socket.as_raw_fd(), figures.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, start, &raw mut len) };
    figures[libc::SK_MEMINFO_DROPS as usize].into()
}
