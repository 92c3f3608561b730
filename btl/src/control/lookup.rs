//! Learning a service's address from its `host:port`.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use byway_process::Plugged;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::channel::Channel;
use super::handshake::Greeting;
use super::listener::{Attempt, dial_each};
use super::{Address, ControlError, Secret};

/// A host and a port, as a user names them.
#[derive(Clone, Debug)]
pub struct Service {
    /// A name, or an IP address with no brackets.
    pub host: String,
    /// It is not 0.
    pub port: u16,
}

impl Service {
    /// Reads `host:port` or `[IPv6 address]:port`.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.trim().rsplit_once(':')?;
        let host = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
        let port = port.parse().ok().filter(|&port| port != 0)?;
        let is_name =
            !host.is_empty() && host.chars().all(|it| it.is_alphanumeric() || "-._".contains(it));
        let service = Self { host: host.into(), port };
        (is_name || service.ip().is_some()).then_some(service)
    }

    /// The address that the host is written as. `localhost` counts as one, as it needs no name service.
    pub fn ip(&self) -> Option<IpAddr> {
        if self.host.eq_ignore_ascii_case("localhost") {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        self.host.split('%').next()?.parse().ok()
    }

    /// All of the host's addresses, as the name service gives them now.
    pub fn resolve(&self, patience: Duration) -> Result<Vec<SocketAddr>, ControlError> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return Ok(vec![(ip, self.port).into()]);
        }
        let (service, (sender, answer)) = (self.clone(), mpsc::channel());
        let ask = move || {
            let _plugged = Plugged::streams();
            let places = (&*service.host, service.port).to_socket_addrs().map(Vec::from_iter);
            // Whoever asked may have given up.
            let _ = sender.send(places);
        };
        // The resolver keeps to no deadline of ours.
        let places = byway_process::spawn("byway-resolver", ask)
            .and_then(|_| answer.recv_timeout(patience).unwrap_or(Err(ErrorKind::TimedOut.into())));
        let written = self.ip().filter(|_| !self.host.contains('%'));
        let places =
            places.or_else(|cause| written.map(|ip| vec![(ip, self.port).into()]).ok_or(cause));
        places.map_err(|cause| ControlError::Unresolved { name: self.host.clone(), cause })
    }

    /// Asks at all of its addresses at once, and makes an address of the first answer and `secret`.
    /// That is believed only when a connection to it has been authenticated.
    pub fn look_up(&self, secret: Secret, patience: Duration) -> Result<Address, ControlError> {
        let (mut calls, mut failures, start) = (Vec::new(), Vec::new(), Instant::now());
        for attempt in dial_each(self.resolve(patience)?.into_iter()) {
            match attempt {
                Ok(Attempt { socket, place }) => calls.push((Channel::new(socket), place)),
                Err(error) => failures.push(error),
            }
        }
        // One deadline for all reads, which an answer that comes a byte at a time cannot put off.
        while !calls.is_empty() && start.elapsed() <= patience {
            await_any(
                calls.iter().map(|(channel, _)| channel),
                patience.saturating_sub(start.elapsed()),
            );
            for (mut channel, place) in std::mem::take(&mut calls) {
                match greeter(&mut channel, secret) {
                    Ok(Some(address)) => return Ok(address),
                    Ok(None) => calls.push((channel, place)),
                    Err(error) => failures.push(error.at(place)),
                }
            }
        }
        let late = |(channel, place): (Channel, _)| match channel.is_connected() {
            true => ControlError::TimedOut(patience),
            false => ControlError::silence_at(place),
        };
        failures.extend(calls.into_iter().map(late));
        Err(ControlError::of_all(failures))
    }
}

fn await_any<'a>(channels: impl Iterator<Item = &'a Channel>, patience: Duration) {
    let mut fds = Vec::from_iter(channels.map(|channel| PollFd::new(channel, PollFlags::IN)));
    // An interruption is just an early return.
    let _ = poll(&mut fds, Timespec::try_from(patience).ok().as_ref());
}

/// The address of whoever has greeted us on a channel, once it has.
fn greeter(channel: &mut Channel, secret: Secret) -> Result<Option<Address>, ControlError> {
    let Some(frame) = channel.receive()? else { return Ok(None) };
    let (Greeting { host, incarnation, .. }, at) = (frame.decode()?, channel.remote()?);
    Ok(Some(Address::new(host, incarnation, secret).listening_on(at.port(), &[at.ip()])))
}
