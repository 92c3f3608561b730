//! The AF_XDP sockets on an interface's receive queues, and how much memory they get.

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;

use super::diagnosis::{Step, memlock_limit};
use super::interface::Interface;
use super::program::Program;
use super::receiver::{Depth, Receiver};
use super::seat::MOST_QUEUES;
use super::socket::{Hook, Socket};
use super::transmitter::Transmitter;
use super::umem::{CHUNK, Umem};
use crate::{Options, Result};

/// The most memory that is locked for receive queues, unless a single one needs more.
const BUDGET: usize = 256 << 20;

/// Sockets on the first queues, or on all of them.
#[derive(Debug)]
pub struct Queues {
    pub transmitter: Transmitter,
    /// The first one's socket is also the transmitter's.
    pub receivers: Vec<Receiver>,
    /// Whether no queue is left to the ring buffer.
    pub is_complete: bool,
}

impl Queues {
    /// Takes as many queues as the budget and the memlock limit allow, and warns if that is not all.
    /// It may be none.
    pub fn open(
        interface: &Interface,
        program: &Program,
        mtu: usize,
        options: &Options,
    ) -> Result<Option<(Self, Umem)>> {
        // A program in the network stack only ever sees the kernel's own buffers.
        let card = if program.hook == Hook::Native { interface.receive_ring_size()? } else { 0 };
        let depth = Depth::new(options.ring_size, card);
        let all = interface.receive_queues()?.min(MOST_QUEUES) as usize;
        let affordable = affordable(all, depth);
        let buffers = |queues| queues * depth.lent + Umem::own_buffers(options);
        let name = &interface.name;
        let warn = |queues: usize, limit: String, remedy: String| {
            byway_process::warn_once(&format!("xdp/{name}"), || {
                format!(
                    "xdp/{name} has AF_XDP sockets on {queues} of {all} receive queues and copies \
                     what arrives on the rest, because {limit}; {remedy}"
                )
            });
        };

        let first = Socket::new().map_err(|error| interface.explain(Step::Create, error))?;
        let mut count = affordable;
        let umem = loop {
            let umem = Umem::new(buffers(count), mtu)?;
            match first.register(&umem) {
                Ok(()) => break Some(umem),
                // The limit covers all of a user's processes, so only trying shows what is left.
                Err(Errno::NOBUFS | Errno::NOMEM | Errno::PERM) => count /= 2,
                Err(error) => return Err(interface.explain(Step::Pin, error)),
            }
            if count == 0 {
                break None;
            }
        };
        if count < affordable {
            let needed = (buffers(affordable) * CHUNK) >> 10;
            let remedy = format!("raise it by {needed} KiB with `ulimit -l`");
            warn(count, format!("the memlock limit is {}", memlock_limit()), remedy);
        } else if count < all {
            let limit = format!("more would lock over {} MiB", BUDGET >> 20);
            warn(count, limit, format!("run `ethtool -L {name} combined {count}`"));
        }
        let Some(mut umem) = umem else { return Ok(None) };

        let create = || {
            let sockets = std::iter::once(Ok(first)).chain((1..count).map(|_| Socket::new()));
            let receivers = sockets.map(|socket| Receiver::new(socket?, depth));
            let receivers: Vec<_> = receivers.collect::<Result<_, _>>()?;
            let transmitter = Transmitter::new(&receivers[0].socket, options.ring_size)?;
            Ok(Self { transmitter, receivers, is_complete: count == all })
        };
        let mut queues = create().map_err(|error| interface.explain(Step::Create, error))?;
        queues.receivers.iter_mut().for_each(|receiver| receiver.lend(&mut umem));
        queues.bind(interface, program).map_err(|error| interface.explain(Step::Bind, error))?;
        Ok(Some((queues, umem)))
    }

    fn bind(&mut self, interface: &Interface, program: &Program) -> rustix::io::Result<()> {
        let first = &self.receivers[0].socket;
        for (queue, Receiver { socket, .. }) in (0..).zip(&self.receivers) {
            match queue {
                0 => socket.bind_first(interface.index, program.hook),
                _ => socket.bind_beside(first, interface.index, queue),
            }?;
            program.maps.sockets.set(queue, socket.as_fd().as_raw_fd())?;
        }
        if first.is_zero_copy() {
            self.transmitter.lift_batch_limit();
        }
        Ok(())
    }
}

/// How many of `all` queues the budget allows.
fn affordable(all: usize, depth: Depth) -> usize {
    (BUDGET / (depth.lent * CHUNK)).clamp(1, all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_outlasts_a_cards_ring_and_its_burst_and_many_queues_keep_to_the_budget() {
        let ring_size = Options::default().ring_size;
        for (card, all, expected) in [(0, 64, 64), (1024, 8, 8), (2048, 64, 20), (1 << 17, 4, 1)] {
            let depth = Depth::new(ring_size, card);
            assert!(depth.waiting >= 2 * 480 && depth.lent >= card + depth.waiting);
            assert_eq!(affordable(all, depth), expected);
        }
    }
}
