//! UDP sockets whose datagrams a RoCEv2 peer accepts.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use byway_process::Uninherited;
use libc::c_int;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};

const BUFFER_BYTES: usize = 4 << 20;

/// One at `local`, or at any other port if that is taken. It also says whether the kernel knows of
/// trains, which it has since Linux 5.0.
pub fn listener(local: SocketAddr) -> io::Result<(Uninherited<UdpSocket>, bool)> {
    let socket = match bind(local) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => source(local)?.0,
        other => other?,
    };
    if local.is_ipv4() {
        sockopt::set_ip_recvtos(&socket, true)?;
    } else {
        sockopt::set_ipv6_recvtclass(&socket, true)?;
        // RoCE leaves the UDP checksum out, which IPv6 otherwise forbids.
        turn_on(&socket, libc::UDP_NO_CHECK6_RX)?;
    }
    // Without privilege, the kernel grants as much as its `rmem_max` and `wmem_max` allow.
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES))?;
    // A sandbox may accept an option that it does not have, but does not then report it.
    let knows_trains = turn_on(&socket, libc::UDP_GRO).is_ok()
        && option(&socket, libc::SOL_UDP, libc::UDP_GRO) == [1];
    Ok((socket, knows_trains))
}

/// One to send from, at `local`'s address and any port, which it also gives.
pub fn source(mut local: SocketAddr) -> io::Result<(Uninherited<UdpSocket>, u16)> {
    local.set_port(0);
    let socket = bind(local)?;
    // Nobody reads it, so it is to keep as little as it can of what strays there.
    sockopt::set_socket_recv_buffer_size(&socket, 1)?;
    let port = socket.local_addr()?.port();
    Ok((socket, port))
}

fn bind(local: SocketAddr) -> io::Result<Uninherited<UdpSocket>> {
    let socket = Uninherited::new(UdpSocket::bind(local)?);
    socket.set_nonblocking(true)?;
    // RoCE is never fragmented. The ICRC also covers IPv4's id, which this makes 0 on a socket that
    // is not connected.
    match local {
        SocketAddr::V4(_) => sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?,
        SocketAddr::V6(_) => sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?,
    }
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES))?;
    Ok(socket)
}

fn turn_on(socket: &UdpSocket, option: c_int) -> io::Result<()> {
    let (on, len): (c_int, _) = (1, size_of::<c_int>() as libc::socklen_t);
    let (socket, value) = (socket.as_raw_fd(), (&raw const on).cast());
    // SAFETY: the kernel reads `len` bytes.
    match unsafe { libc::setsockopt(socket, libc::SOL_UDP, option, value, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// An option's first words, or zeros if the kernel will not say.
fn option<const N: usize>(socket: &UdpSocket, level: c_int, option: c_int) -> [u32; N] {
    let mut words = [0; N];
    let mut len = size_of_val(&words) as libc::socklen_t;
    let (socket, start) = (socket.as_raw_fd(), words.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe { libc::getsockopt(socket, level, option, start, &raw mut len) };
    words
}

/// The datagrams and trains that the kernel has had no room for.
pub fn dropped(socket: &UdpSocket) -> u64 {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    option::<{ DROPS + 1 }>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO)[DROPS].into()
}
