//! The sockets that flows send from, each with a port of its own.

use std::net::{SocketAddr, UdpSocket};

use byway_process::Uninherited;

use super::socket;

/// Enough to spread over a fabric, and few beside a process's limit on descriptors.
const MOST: usize = 32;

#[derive(Debug)]
struct Source {
    socket: Uninherited<UdpSocket>,
    port: u16,
    flows: usize,
}

#[derive(Debug, Default)]
pub struct Sources(Vec<Source>);

impl Sources {
    /// The port of a new socket at `local`'s address, or else of the one that has the fewest flows.
    pub fn lend(&mut self, local: SocketAddr) -> Option<u16> {
        if self.0.len() < MOST {
            match socket::source(local) {
                Ok((socket, port)) => self.0.push(Source { socket, port, flows: 0 }),
                Err(error) => tracing::debug!(%error, "a flow has to share its source port"),
            }
        }
        let source = self.0.iter_mut().min_by_key(|source| source.flows)?;
        source.flows += 1;
        Some(source.port)
    }

    /// Closes the socket once its last flow has ended.
    pub fn take_back(&mut self, port: u16) {
        self.0.retain_mut(|source| {
            source.flows -= usize::from(source.port == port);
            source.flows > 0
        });
    }

    pub fn socket(&self, port: u16) -> Option<&UdpSocket> {
        self.0.iter().find(|source| source.port == port).map(|source| &*source.socket)
    }
}
