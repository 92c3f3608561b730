//! Learning a service's address from its `host:port`.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::channel::Channel;
use super::handshake::Greeting;
use super::{Address, ControlError, Secret};
use crate::sleep_on;

/// Asks whatever listens at `at` who it is, and makes an address of that and `secret`.
/// The answer is believed only when a connection to that address has been authenticated.
pub fn look_up(
    at: SocketAddr,
    secret: Secret,
    patience: Duration,
) -> Result<Address, ControlError> {
    let patience = patience.max(Duration::from_millis(1));
    let deadline = Instant::now() + patience;
    let socket = Socket::new(Domain::for_address(at), Type::STREAM, None)?;
    let connected = socket.connect_timeout(&at.into(), patience);
    connected.map_err(|cause| ControlError::NoAnswer { place: at.to_string(), cause })?;
    socket.set_nonblocking(true)?;
    let mut channel = Channel::new(socket);
    // One deadline for all reads, which an answer that comes a byte at a time cannot put off.
    let frame = loop {
        match channel.receive()? {
            Some(frame) => break frame,
            None if Instant::now() >= deadline => return Err(ControlError::TimedOut(patience)),
            None => _ = sleep_on([channel.as_fd()], Some(deadline)),
        }
    };
    let Greeting { host, incarnation, .. } = frame.decode()?;
    Ok(Address::new(host, incarnation, secret).listening_on(at.port(), &[at.ip()]))
}
