//! Listening and dialling over TCP, as both the control channel and the `tcp` BTL do.

mod addresses;
pub(crate) mod retransmission;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use byway_process::descriptor;
use socket2::{Domain, SockAddr, Socket, Type};

pub(crate) use self::addresses::{needs_link, on_each_link, on_link_of};
pub use self::addresses::{own_addresses, sources_towards};
use crate::Error;

/// The ports that a listener may take. With none, the system chooses.
pub type Ports = Option<RangeInclusive<u16>>;

/// A segment of this size crosses any network, whatever its hosts believe their MTU to be.
pub(crate) const SAFE_SEGMENT: u32 = 1200;

/// A stream socket that does not block.
pub(crate) fn socket(domain: Domain) -> io::Result<Socket> {
    descriptor(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
}

pub(crate) fn accept(listener: &Socket) -> io::Result<Socket> {
    let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    descriptor(|| listener.accept4(flags).map(|(socket, _)| socket))
}

pub(crate) fn bind(at: &SockAddr) -> io::Result<Socket> {
    let socket = socket(at.domain())?;
    // A service that restarts must get its port back at once.
    socket.set_reuse_address(true)?;
    if at.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(at)?;
    // The kernel lowers this to `net.core.somaxconn`.
    socket.listen(i32::MAX)?;
    Ok(socket)
}

/// Listens at `at`, or if its port is 0, at one of `ports`. It also gives the port.
pub(crate) fn listen(at: SocketAddr, ports: &Ports) -> Result<(Socket, u16), Error> {
    let open = |port| {
        let mut at = at;
        at.set_port(port);
        let socket = bind(&at.into())?;
        let bound = socket.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported)?;
        Ok((socket, bound.port()))
    };
    let opened = match ports {
        Some(ports) if at.port() == 0 => open_one_of(ports, open),
        _ => open(at.port()),
    };
    opened.map_err(|cause| Error::Listen { at, cause })
}

fn open_one_of<T>(
    ports: &RangeInclusive<u16>,
    open: impl Fn(u16) -> io::Result<T>,
) -> io::Result<T> {
    // The processes of a host start at different places, so that each finds a port at once.
    let start = std::process::id() as usize % ports.len().max(1);
    let round = ports.clone().skip(start).chain(ports.clone().take(start));
    let is_taken = |error: &io::Error| error.kind() == ErrorKind::AddrInUse;
    round.map(open).find(|it| !it.as_ref().is_err_and(is_taken)).unwrap_or_else(|| {
        let (first, last) = (ports.start(), ports.end());
        Err(io::Error::other(format!(
            "every port from {first} to {last} is taken; widen BYWAY_PORTS"
        )))
    })
}

/// Starts to connect. The socket becomes writable when that has ended, one way or the other.
pub(crate) fn dial(
    from: Option<IpAddr>,
    to: SocketAddr,
    max_segment: Option<u32>,
) -> io::Result<Socket> {
    let socket = socket(Domain::for_address(to))?;
    // The peer hears of it too, so it holds both ways. A sandbox may lack the option.
    let _ = max_segment.map(|size| socket.set_tcp_mss(size));
    from.map_or(Ok(()), |from| socket.bind(&SocketAddr::new(from, 0).into()))?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    // If nothing listens at a local port, the kernel may pick that very port to call from. The socket
    // then answers itself, and keeps the port from its owner unless it is reset.
    if socket.local_addr()?.as_socket() == Some(to) {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(socket)
}
