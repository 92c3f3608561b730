//! The sockets that an endpoint listens on, and how another endpoint dials them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, SockAddr, Socket};

use super::{Address, ControlError, Incarnation};
use crate::error::{During, Error};
use crate::ip::{self, Ports};

/// Who can reach an endpoint. Its own host always can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Listen {
    /// Its own host alone.
    Host,
    /// Any host, on every interface, at a port that the system chooses.
    Any,
    /// Any host, at this address and port.
    At(SocketAddr),
}

/// What is known of how other hosts can get to a listener.
#[derive(Clone, Debug, Default)]
pub struct Reach {
    /// The ports that the firewall lets through.
    pub ports: Ports,
    /// This host's addresses that are known to lead to the others, which are advertised first.
    pub preferred: Vec<IpAddr>,
}

/// An abstract name, so that nothing is left in the file system.
fn unix_name(incarnation: Incarnation) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0byway/{:016x}", incarnation.0))
}

pub fn listen_on_host(incarnation: Incarnation) -> Result<Socket, Error> {
    unix_name(incarnation).and_then(|name| ip::bind(&name)).during("listen on a Unix socket")
}

fn dial_on_host(incarnation: Incarnation) -> io::Result<Socket> {
    let socket = ip::socket(Domain::UNIX)?;
    socket.connect(&unix_name(incarnation)?).map(|()| socket)
}

/// An abstract Unix socket that only processes on the same host can reach. To reach it proves that
/// the host is shared, whereas an equal [`Host`](super::Host) is only a hint.
pub struct HostMarker {
    name: Incarnation,
    _socket: Socket,
}

impl HostMarker {
    /// Opens a marker, which lasts until it is dropped.
    pub fn new() -> Result<Self, Error> {
        let name = Incarnation(u64::from_le_bytes(super::random()?));
        Ok(Self { name, _socket: listen_on_host(name)? })
    }

    /// The marker's unique name.
    pub fn name(&self) -> Incarnation {
        self.name
    }

    /// Whether the marker of this name is on our host.
    pub fn is_visible(name: Incarnation) -> bool {
        dial_on_host(name).is_ok()
    }
}

/// Opens the TCP listener if one is wanted, and adds it to `address`.
pub fn listen_on_network(
    listen: Listen,
    reach: &Reach,
    address: &mut Address,
) -> Result<Option<Socket>, Error> {
    let mut at = match listen {
        Listen::Host => return Ok(None),
        Listen::Any => (Ipv6Addr::UNSPECIFIED, 0).into(),
        Listen::At(at) => ip::on_link_of(at.ip(), at),
    };
    let mut opened = ip::listen(at, &reach.ports);
    // IPv6's wildcard covers IPv4 too, unless the kernel or a sandbox has no IPv6.
    if at.ip() == Ipv6Addr::UNSPECIFIED
        && matches!(&opened, Err(Error::Listen { cause, .. }) if cause.kind() != ErrorKind::AddrInUse)
    {
        at = (Ipv4Addr::UNSPECIFIED, at.port()).into();
        opened = ip::listen(at, &reach.ports);
    }
    let (socket, port) = opened?;
    let mut ips = vec![at.ip()];
    if at.ip().is_unspecified() {
        ips = ip::own_addresses(&reach.preferred);
        ips.retain(|ip| ip.is_ipv4() || at.is_ipv6());
    }
    *address = address.listening_on(port, &ips);
    Ok(Some(socket))
}

/// A connection under way.
pub struct Attempt {
    pub socket: Socket,
    pub place: String,
}

fn attempt(place: String, started: io::Result<Socket>) -> Result<Attempt, ControlError> {
    match started {
        Ok(socket) => Ok(Attempt { socket, place }),
        Err(cause) => Err(ControlError::NoAnswer { place, cause }),
    }
}

/// Starts a connection to each of `places`.
pub fn dial_each(places: impl Iterator<Item = SocketAddr>) -> Vec<Result<Attempt, ControlError>> {
    let dial = |at: SocketAddr| attempt(at.to_string(), ip::dial(None, at, Some(ip::SAFE_SEGMENT)));
    places.flat_map(ip::on_each_link).map(dial).collect()
}

/// Starts a connection to each place where `callee` may be. Only the handshake can tell which of
/// them is right, since hosts often share addresses on their container bridges.
pub fn dial(own: &Address, callee: &Address) -> Vec<Result<Attempt, ControlError>> {
    let has_candidates = callee.candidates().next().is_some();
    if own.shares_host_with(callee) {
        let started = dial_on_host(callee.incarnation());
        let is_absent = started.as_ref().is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused);
        if !is_absent || !has_candidates {
            return vec![attempt("its Unix socket".into(), started)];
        }
    }
    match (has_candidates, callee.has_port()) {
        (true, _) => dial_each(callee.candidates()),
        (false, true) => vec![Err(ControlError::NoAddress)],
        (false, false) => vec![Err(ControlError::NotListening)],
    }
}
