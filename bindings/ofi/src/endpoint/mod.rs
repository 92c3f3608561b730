//! An endpoint: one of Byway's, what it is bound to, and what it owes the application.
//!
//! A call that is at fault in itself fails at once. Whatever depends on a peer, its death included,
//! is an error completion.

mod access;
mod completion;
mod multi_receive;
mod receive;
mod send;

use byway::{Address, Peer, Transports};
use byway_pml::{Arrival, Entered};
use foldhash::HashMap;

use self::access::Accesses;
pub use self::access::{Access, Action, Combine};
use self::completion::Operations;
use self::multi_receive::MultiReceives;
pub use self::receive::Receive;
pub use self::send::{QUIET, Send};
use crate::domain::{Domain, Sinks, State, wait};
use crate::errno::{Errno, Result};
use crate::info::{REMOTE_WAYS, TX_WAYS};
use crate::sys::*;

pub type Engine = byway_pml::Engine<Transports>;

pub struct Endpoint {
    // Closed first, since its engine may use buffers that the books own.
    inner: byway::Endpoint,
    pub books: Books,
}

/// One direction of an endpoint.
#[derive(Clone, Copy, Default)]
pub struct Side {
    queue: Option<usize>,
    /// Has `FI_COMPLETION` unless completions are selective.
    implied: u64,
    /// The flags of the calls that take none.
    pub flags: u64,
}

/// All of an endpoint but its engine.
#[derive(Default)]
pub struct Books {
    caps: u64,
    /// The capabilities that can be used: none until it is enabled, and none that lacks a queue.
    usable: u64,
    pub tx: Side,
    pub rx: Side,
    /// For `FI_READ`, `FI_WRITE`, `FI_RECV` and `FI_SEND`, in the order of their bits.
    counters: [Option<usize>; 4],
    vector: Option<usize>,
    /// By `fi_addr_t`.
    peers: Vec<Option<Peer>>,
    operations: Operations,
    /// By the context that claimed them.
    claims: HashMap<usize, Arrival>,
    pub multi: MultiReceives,
    accesses: Accesses,
    /// The engine's activity when its unexpected messages were last looked through.
    looked_at: u64,
}

/// An endpoint whose engine has been entered.
pub struct Session<'a> {
    engine: &'a mut Engine,
    pub books: &'a mut Books,
    sinks: &'a mut Sinks,
}

const COUNTED: [u64; 4] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND];

#[inline(always)]
fn engine_of(endpoint: &byway::Endpoint) -> Entered<'_, Transports> {
    // SAFETY: the provider never moves an engine, and every request in it is the provider's own.
    unsafe { endpoint.handle() }.enter().expect("a forked child gets no object")
}

impl Endpoint {
    pub fn new(inner: byway::Endpoint, caps: u64, [tx, rx]: [u64; 2]) -> Self {
        // An MPI may insert a peer's address only after that peer has called, sent and gone.
        engine_of(&inner).keep_guests();
        let side = |flags| Side { flags, ..Side::default() };
        Self { inner, books: Books { caps, tx: side(tx), rx: side(rx), ..Books::default() } }
    }

    pub fn engine(&self) -> Entered<'_, Transports> {
        engine_of(&self.inner)
    }

    #[inline(always)]
    pub fn enter<T>(&mut self, sinks: &mut Sinks, work: impl FnOnce(&mut Session) -> T) -> T {
        let engine = &mut *engine_of(&self.inner);
        work(&mut Session { engine, books: &mut self.books, sinks })
    }

    /// What peers may do to regions through this endpoint.
    pub fn exposure(&self) -> u64 {
        self.books.usable & REMOTE_WAYS
    }

    pub fn set_peer(&mut self, index: usize, address: Option<Address>) {
        let peers = &mut self.books.peers;
        peers.resize(peers.len().max(index + 1), None);
        peers[index] = address.map(|address| self.inner.add_peer(&address));
    }
}

impl Books {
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

/// What an endpoint can be bound to.
pub enum Resource {
    AddressVector,
    Queue,
    Counter,
}

impl State {
    pub fn bind(&mut self, key: usize, (kind, to): (Resource, usize), flags: u64) -> Result<()> {
        let endpoint = &mut self.endpoints[key];
        let books = &mut endpoint.books;
        Errno::OPBADSTATE.unless(books.usable == 0)?;
        let bound = match kind {
            Resource::AddressVector => {
                Errno::INVAL.unless(books.vector.is_none())?;
                books.vector = Some(to);
                let addresses = self.vectors[to].addresses.iter().enumerate();
                addresses.for_each(|(index, &address)| endpoint.set_peer(index, address));
                &mut self.vectors[to].endpoints
            }
            Resource::Queue => {
                let ways = flags & !FI_SELECTIVE_COMPLETION;
                Errno::BADFLAGS.unless(ways != 0 && ways & !(FI_TRANSMIT | FI_RECV) == 0)?;
                let sides = [(FI_TRANSMIT, &mut books.tx), (FI_RECV, &mut books.rx)];
                let sides: Vec<_> = sides.into_iter().filter(|(way, _)| ways & way != 0).collect();
                Errno::INVAL.unless(sides.iter().all(|(_, side)| side.queue.is_none()))?;
                let implied = if ways == flags { FI_COMPLETION } else { 0 };
                sides.into_iter().for_each(|(_, it)| (it.queue, it.implied) = (Some(to), implied));
                &mut self.sinks.queues[to].endpoints
            }
            Resource::Counter => {
                Errno::BADFLAGS.unless(flags != 0 && flags & !(TX_WAYS | FI_RECV) == 0)?;
                let chosen = || (0..COUNTED.len()).filter(|&n| flags & COUNTED[n] != 0);
                Errno::INVAL.unless(chosen().all(|n| books.counters[n].is_none()))?;
                chosen().for_each(|n| books.counters[n] = Some(to));
                &mut self.sinks.counters[to].endpoints
            }
        };
        if !bound.contains(&key) {
            bound.push(key);
        }
        Ok(())
    }

    pub fn enable(&mut self, key: usize) -> Result<()> {
        let endpoint = &mut self.endpoints[key];
        let Books { caps, usable, tx, rx, vector, .. } = &mut endpoint.books;
        Errno::NOAV.unless(vector.is_some())?;
        Errno::NOCQ.unless(tx.queue.or(rx.queue).is_some() || *caps & (TX_WAYS | FI_RECV) == 0)?;
        *usable = *caps & !tx.queue.map_or(TX_WAYS, |_| 0) & !rx.queue.map_or(FI_RECV, |_| 0);
        self.regions.expose_all(endpoint)
    }

    /// Unbinds an endpoint and takes it out. It reports nothing from then on.
    fn remove_endpoint(&mut self, key: usize) -> Endpoint {
        let mut endpoint = self.endpoints.remove(key);
        self.closing += 1;
        endpoint.enter(&mut self.sinks, |it| it.withdraw_sends());
        let Books { tx, rx, counters, vector, .. } = &mut endpoint.books;
        let unbind = |bound: &mut Vec<usize>| bound.retain(|&other| other != key);
        let queues = tx.queue.iter().chain(&rx.queue);
        queues.for_each(|&queue| unbind(&mut self.sinks.queues[queue].endpoints));
        counters.iter().flatten().for_each(|&it| unbind(&mut self.sinks.counters[it].endpoints));
        vector.iter().for_each(|&vector| unbind(&mut self.vectors[vector].endpoints));
        (tx.queue, rx.queue, *counters) = Default::default();
        endpoint
    }
}

impl Domain {
    /// Closes an endpoint. That may wait for peers, so the gate is open meanwhile.
    pub fn close_endpoint(&self, key: usize) {
        let mut endpoint = self.control(|state| state.remove_endpoint(key));
        let deliver = |it: &mut Session| {
            it.progress(0);
            (!it.books.accesses.has_unannounced_writes()).then_some(())
        };
        if wait(self.patience(), || endpoint.enter(&mut Sinks::default(), deliver)).is_none() {
            tracing::warn!("closed an endpoint before its peers had taken all that it wrote");
        }
        drop(endpoint);
        self.control(|state| state.closing -= 1);
    }
}
