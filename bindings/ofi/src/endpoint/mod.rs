//! An endpoint: one of Byway's, what it is bound to, and its operations under way.
//!
//! A call that is wrong in itself fails at once. Whatever depends on a peer, its death included,
//! is an error completion.

mod access;
mod completion;
mod multi_receive;
mod receive;
mod send;

use std::time::Instant;

use byway::{Address, Peer, Transports};
use byway_pml::{UnexpectedMessage, Worker, wait_on_workers};
use foldhash::HashMap;

use self::access::Accesses;
pub use self::access::{Access, Action};
pub use self::completion::Completions;
use self::completion::Operations;
use self::multi_receive::MultiReceives;
pub use self::receive::Receive;
pub use self::send::{QUIET, Send};
use crate::address_vector::AddressVector;
use crate::errno::{Errno, Result};
use crate::info::{REMOTE_WAYS, RX_FLAGS, TX_FLAGS, TX_WAYS};
use crate::sys::*;

type Core<'a> = byway_pml::Core<'a, Transports>;

pub struct Endpoint {
    // Closed first, since its operations may use buffers that `state` owns.
    inner: byway::Endpoint,
    state: EndpointState,
}

/// One direction of an endpoint.
#[derive(Clone, Copy, Default)]
struct Side {
    queue: Option<usize>,
    /// Has `FI_COMPLETION` unless completions are selective.
    implied: u64,
    /// The flags of the calls that take none.
    flags: u64,
}

/// What the provider keeps beside Byway's endpoint.
#[derive(Default)]
struct EndpointState {
    caps: u64,
    /// The capabilities that can be used: none until it is enabled, and none that lacks a queue.
    usable: u64,
    tx: Side,
    rx: Side,
    /// For `FI_READ`, `FI_WRITE`, `FI_RECV` and `FI_SEND`, in the order of their bits.
    counters: [Option<usize>; 4],
    has_vector: bool,
    /// By `fi_addr_t`.
    peers: Vec<Option<Peer>>,
    operations: Operations,
    /// By the context that claimed them.
    claims: HashMap<usize, UnexpectedMessage>,
    multi: MultiReceives,
    accesses: Accesses,
    /// The core's activity at the last `follow_up`.
    followed_up_at: u64,
}

/// An endpoint whose worker has been entered.
pub struct Entered<'a> {
    core: Core<'a>,
    state: &'a mut EndpointState,
    completions: &'a mut Completions,
}

const COUNTED: [u64; 4] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND];

#[inline(always)]
fn worker_of(endpoint: &byway::Endpoint) -> &Worker<Transports> {
    // SAFETY: every operation of the endpoint is the provider's own, and it is in no group.
    unsafe { endpoint.worker() }
}

const NOT_FORKED: &str = "a forked child's calls fail before they reach an endpoint";

impl Endpoint {
    pub fn new(inner: byway::Endpoint, caps: u64, [tx, rx]: [u64; 2]) -> Self {
        let side = |flags| Side { flags, ..Side::default() };
        let state = EndpointState { caps, tx: side(tx), rx: side(rx), ..Default::default() };
        let endpoint = Self { inner, state };
        endpoint.with(|core| {
            // An MPI may insert a peer's address only after that peer has called, sent and gone.
            core.keep_guests();
            // The application frees its buffers once it has closed the endpoint.
            core.note_foreign_memory();
        });
        endpoint
    }

    pub fn worker(&self) -> &Worker<Transports> {
        worker_of(&self.inner)
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Core) -> T) -> T {
        self.worker().with(work).expect(NOT_FORKED)
    }

    #[inline(always)]
    pub fn enter<T>(
        &mut self,
        completions: &mut Completions,
        work: impl FnOnce(&mut Entered) -> T,
    ) -> T {
        let mut entered = worker_of(&self.inner).enter().expect(NOT_FORKED);
        work(&mut Entered { core: entered.core(), state: &mut self.state, completions })
    }

    /// What peers may do to regions through this endpoint.
    pub fn remote_access(&self) -> u64 {
        self.state.usable & REMOTE_WAYS
    }

    pub fn set_peer(&mut self, index: usize, address: Option<Address>) {
        let peers = &mut self.state.peers;
        peers.resize(peers.len().max(index + 1), None);
        peers[index] = address.map(|address| self.inner.add_peer(&address));
    }

    pub fn bind_vector(&mut self, vector: &AddressVector) -> Result<()> {
        Errno::OPBADSTATE.unless(self.state.usable == 0)?;
        Errno::INVAL.unless(!std::mem::replace(&mut self.state.has_vector, true))?;
        vector.addresses().iter().enumerate().for_each(|(index, &it)| self.set_peer(index, it));
        Ok(())
    }

    pub fn bind_queue(&mut self, queue: usize, flags: u64) -> Result<()> {
        let (state, ways) = (&mut self.state, flags & !FI_SELECTIVE_COMPLETION);
        Errno::OPBADSTATE.unless(state.usable == 0)?;
        Errno::BADFLAGS.unless(ways != 0 && ways & !(FI_TRANSMIT | FI_RECV) == 0)?;
        let sides = [(FI_TRANSMIT, &mut state.tx), (FI_RECV, &mut state.rx)];
        let sides: Vec<_> = sides.into_iter().filter(|(way, _)| ways & way != 0).collect();
        Errno::INVAL.unless(sides.iter().all(|(_, side)| side.queue.is_none()))?;
        let implied = if ways == flags { FI_COMPLETION } else { 0 };
        sides.into_iter().for_each(|(_, it)| (it.queue, it.implied) = (Some(queue), implied));
        Ok(())
    }

    pub fn bind_counter(&mut self, counter: usize, flags: u64) -> Result<()> {
        let state = &mut self.state;
        Errno::OPBADSTATE.unless(state.usable == 0)?;
        Errno::BADFLAGS.unless(flags != 0 && flags & !(TX_WAYS | FI_RECV) == 0)?;
        let chosen = || (0..COUNTED.len()).filter(|&n| flags & COUNTED[n] != 0);
        Errno::INVAL.unless(chosen().all(|n| state.counters[n].is_none()))?;
        chosen().for_each(|n| state.counters[n] = Some(counter));
        Ok(())
    }

    pub fn enable(&mut self) -> Result<()> {
        let EndpointState { caps, usable, tx, rx, has_vector, .. } = &mut self.state;
        Errno::NOAV.unless(*has_vector)?;
        Errno::NOCQ.unless(tx.queue.or(rx.queue).is_some() || *caps & (TX_WAYS | FI_RECV) == 0)?;
        *usable = *caps & !tx.queue.map_or(TX_WAYS, |_| 0) & !rx.queue.map_or(FI_RECV, |_| 0);
        Ok(())
    }

    /// Gets or sets the default flags of the side that `flags` names.
    pub fn control_flags(&mut self, flags: &mut u64, must_set: bool) -> Result<()> {
        let ways = FI_TRANSMIT | FI_RECV;
        let (side, known) = match *flags & ways {
            FI_TRANSMIT => (&mut self.state.tx, TX_FLAGS),
            FI_RECV => (&mut self.state.rx, RX_FLAGS),
            _ => return Err(Errno::INVAL),
        };
        if must_set {
            Errno::BADFLAGS.unless(*flags & !(ways | known) == 0)?;
            side.flags = *flags & known;
        } else {
            *flags = side.flags;
        }
        Ok(())
    }

    /// `FI_OPT_MIN_MULTI_RECV`.
    pub fn min_multi_receive(&mut self) -> &mut usize {
        &mut self.state.multi.min_room
    }

    /// Delivers what looks complete to the application, and closes. It reports nothing more.
    pub fn close(mut self, deadline: Option<Instant>) {
        let EndpointState { tx, rx, counters, .. } = &mut self.state;
        (tx.queue, rx.queue, *counters) = Default::default();
        let nowhere = &mut Completions::default();
        self.enter(nowhere, |it| it.withdraw_sends());
        // Byway's own close delivers the operations that have started, but lets no more start.
        let delivered = wait_on_workers(deadline, |watch| {
            watch.add(self.worker());
            self.enter(nowhere, |it| it.progress(0));
            (!self.state.accesses.has_unsent_notices()).then_some(())
        });
        if delivered.is_none() {
            tracing::warn!("closed an endpoint before its peers had taken all that it wrote");
        }
    }
}

impl Entered<'_> {
    /// The flags of the calls that take none, for `FI_TRANSMIT` or `FI_RECV`.
    #[inline(always)]
    pub fn default_flags(&self, way: u64) -> u64 {
        if way == FI_RECV { self.state.rx.flags } else { self.state.tx.flags }
    }
}

impl EndpointState {
    /// Checks that the endpoint can do an operation, which its completion's flags name.
    #[inline(always)]
    fn check(&self, kind: u64) -> Result<()> {
        if kind & !self.usable == 0 { Ok(()) } else { Err(self.refusal(kind)) }
    }

    #[cold]
    fn refusal(&self, kind: u64) -> Errno {
        match self.usable {
            0 => Errno::OPBADSTATE,
            _ if kind & !self.caps == 0 => Errno::NOCQ,
            _ => Errno::OPNOTSUPP,
        }
    }

    #[inline(always)]
    fn peer(&self, address: fi_addr_t) -> Result<Peer> {
        self.peers.get(address as usize).copied().flatten().ok_or(Errno::INVAL)
    }
}
