//! A BTL between endpoints in one process, with keys of any length and a choice of [`Quirks`].
//!
//! It is as lazy as the contract allows: whatever names the caller's memory waits for a later
//! poll, so a caller that reuses memory early sends the wrong bytes. It checks every key.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use slab::Slab;
use zerocopy::IntoBytes;

use super::{Fault, Quirks};
use crate::*;

const EAGER_LIMIT: usize = 4 << 10;
const MAX_FRAGMENT: usize = 16 << 10;

type Fragment = (Vec<u8>, Vec<u8>);

/// The far end of a link. `None` once its owner has disconnected.
type Port = Mutex<Option<Inbox>>;

struct Inbox {
    fragments: VecDeque<Fragment>,
    host: Arc<Host>,
}

/// What a mock shows to all its peers.
struct Host {
    signal: Signal,
    /// The address, length and access of each registration.
    registrations: Mutex<Slab<(u64, u64, Access)>>,
}

/// Where a card leads.
static PORTS: Mutex<BTreeMap<u64, Weak<Port>>> = Mutex::new(BTreeMap::new());
static NEXT_PORT: AtomicU64 = AtomicU64::new(0);

enum Operation {
    Copied(Fragment),
    InPlace(Vec<u8>, *const [u8], Token),
    Put(Local, u64, Token),
    Get(Local, u64, Token),
    Atomic(Atomic, u64, Token),
    Flush(Token),
}

struct Connection {
    peer: PeerIndex,
    id: u64,
    near: Arc<Port>,
    far: Arc<Port>,
    queue: VecDeque<Operation>,
    /// When a link of limited rate has carried what it was given.
    free_at: Instant,
    payloads: u64,
    /// Whether `quiesce` has been called, after which the connection is not polled.
    is_closing: bool,
}

/// The mock BTL. Its remote keys are `KEY` bytes long.
pub struct Mock<const KEY: usize> {
    attributes: Attributes,
    quirks: Quirks,
    host: Arc<Host>,
    connections: Slab<Connection>,
    staged: Fragment,
}

// SAFETY: the queued pointers lead to memory that the caller lends, whichever thread polls.
unsafe impl<const KEY: usize> Send for Mock<KEY> {}

impl<const KEY: usize> Mock<KEY> {
    /// Makes a mock.
    pub fn new(quirks: Quirks) -> Self {
        let attributes = Attributes {
            kind: "mock",
            name: format!("mock:{}", quirks.network),
            eager_limit: EAGER_LIMIT,
            max_fragment: MAX_FRAGMENT,
            rendezvous_threshold: 2 * MAX_FRAGMENT,
            latency: quirks.latency,
            bandwidth: 1_000_000_000,
            exclusivity: 220,
            is_network: true,
            shares_memory: false,
            endurance: Duration::MAX,
            rdma: (quirks.put || quirks.get).then_some(Rdma {
                segment_len: Segment::<[u8; KEY]>::LEN,
                max_transfer: 96 << 10,
                unregistered_limit: 512,
                break_even: 0,
                put: quirks.put,
                get: quirks.get,
                atomics: true,
                map: false,
                cpu_driven: false,
            }),
        };
        let signal = Signal::new().expect("an eventfd");
        let host = Arc::new(Host { signal, registrations: Mutex::default() });
        Self { attributes, quirks, host, connections: Slab::new(), staged: Fragment::default() }
    }

    fn key(address: u64) -> [u8; KEY] {
        std::array::from_fn(|i| (address >> (i % 6 * 8)) as u8 ^ i as u8)
    }

    fn is_full(&self, link: Link) -> bool {
        self.connections[link.0 as usize].queue.len() >= self.quirks.depth
    }

    fn prepare(
        &mut self,
        link: Link,
        header: &[u8],
        data: &mut Source,
        limit: usize,
    ) -> Option<Descriptor> {
        let in_place = self.quirks.in_place && !data.is_empty() && !self.is_full(link);
        let Some(bytes) = in_place.then(|| data.take_in_place(limit)).flatten() else {
            let (descriptor, payload) = self.alloc(link, header, data.len().min(limit))?;
            data.pack(payload);
            return Some(descriptor);
        };
        self.quirks.probe.descriptors.fetch_add(1, Relaxed);
        self.staged = (header.into(), Vec::new());
        Some(Descriptor { slot: 0, len: bytes.len(), in_place: Some(bytes.cast()) })
    }

    /// Checks a one-sided operation as the target's NIC would, and queues it.
    fn access(
        &mut self,
        link: Link,
        (remote, len): (Remote, usize),
        allowed: impl Fn(Access) -> bool,
        operation: impl FnOnce(u64) -> Operation,
    ) -> Attempt {
        let segment = Segment::<[u8; KEY]>::parse(remote.segment)?;
        let (start, address) = (segment.locate(0, 0)?, segment.locate(remote.offset, len)?);
        if self.is_full(link) {
            return Ok(None);
        }
        let connection = &mut self.connections[link.0 as usize];
        let host = connection.far.lock().unwrap().as_ref().ok_or(Error::Closed)?.host.clone();
        let is_registered =
            host.registrations.lock().unwrap().iter().any(|(_, &(base, size, access))| {
                (base, size) == (start, segment.size()) && allowed(access)
            });
        if !is_registered || segment.key() != Self::key(start) {
            assert!(matches!(self.quirks.fault, Some(Fault::Mangle)), "a stale or damaged segment");
            return Err(Error::Malformed("a segment that opens nothing"));
        }
        connection.queue.push_back(operation(address));
        Ok(Some(Posted::Pending))
    }

    fn check_local(&self, local: Local) {
        let rdma = self.attributes.rdma.expect("RDMA is declared");
        assert!(local.memory.len() <= rdma.max_transfer);
        assert!(local.registration.is_some() || local.memory.len() <= rdma.unregistered_limit);
    }
}

impl Connection {
    /// Whether the first queued operation could run, were its time come.
    fn is_runnable(&self, quirks: &Quirks, far: &Inbox) -> bool {
        !self.queue.is_empty() && far.fragments.len() < quirks.depth
    }

    fn carry(&mut self, quirks: &Quirks, far: &mut Inbox, (mut header, mut payload): Fragment) {
        self.payloads += u64::from(!payload.is_empty());
        let due = |every: u64| !payload.is_empty() && self.payloads.is_multiple_of(every);
        match quirks.fault {
            Some(Fault::Corrupt(every)) if due(every) => payload[0] ^= 0x10,
            Some(Fault::Drop(every)) if due(every) => return,
            Some(Fault::Duplicate(every)) if due(every) => {
                far.fragments.push_back((header.clone(), payload.clone()));
            }
            Some(Fault::Mangle) => {
                let recipe = quirks.probe.recipes.lock().unwrap().pop_front();
                super::fuzz::mangle_fragment(
                    &recipe.unwrap_or_default(),
                    &mut header,
                    &mut payload,
                );
            }
            _ => {}
        }
        far.fragments.push_back((header, payload));
        far.host.signal.raise();
    }

    /// Runs queued operations. Without `completed`, it stops at the first that has a token.
    fn run(&mut self, quirks: &Quirks, mut completed: Option<&mut dyn FnMut(Token, u64)>) {
        // Holding the port keeps its owner from disconnecting while we are in its memory.
        let port = self.far.clone();
        let Some(far) = &mut *port.lock().unwrap() else { return };
        while self.is_runnable(quirks, far) && !quirks.probe.held.load(Relaxed) {
            let now = Instant::now();
            let is_copy = matches!(self.queue[0], Operation::Copied(_));
            if now < self.free_at || (completed.is_none() && !is_copy) {
                break;
            }
            let Some(operation) = self.queue.pop_front() else { break };
            // SAFETY: the operation is incomplete and its link connected.
            let (len, outcome) = unsafe { self.perform(quirks, far, operation) };
            if let Some(rate) = quirks.rate {
                // A late poll may catch up on a little lost time, as a NIC would not have lost it.
                let start = self.free_at.max(now - Duration::from_millis(1));
                self.free_at = start + Duration::from_secs_f64(len as f64 / rate as f64);
            }
            if let (Some((token, value)), Some(completed)) = (outcome, &mut completed) {
                completed(token, value);
            }
        }
    }

    /// Returns the bytes carried, and the completion if there is one.
    unsafe fn perform(
        &mut self,
        quirks: &Quirks,
        far: &mut Inbox,
        operation: Operation,
    ) -> (usize, Option<(Token, u64)>) {
        let remote = |address: u64| std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: the local memory is lent until completion, and the remote range was checked
        // against a registration.
        unsafe {
            match operation {
                Operation::Copied(fragment) => {
                    let len = fragment.1.len();
                    self.carry(quirks, far, fragment);
                    (len, None)
                }
                Operation::InPlace(header, payload, token) => {
                    self.carry(quirks, far, (header, (*payload).to_vec()));
                    (payload.len(), Some((token, 0)))
                }
                Operation::Put(Local { memory, .. }, address, token) => {
                    std::ptr::copy(memory.cast(), remote(address), memory.len());
                    (memory.len(), Some((token, 0)))
                }
                Operation::Get(Local { memory, .. }, address, token) => {
                    std::ptr::copy(remote(address), memory.cast(), memory.len());
                    (memory.len(), Some((token, 0)))
                }
                Operation::Atomic(op, address, token) => {
                    let word = AtomicU64::from_ptr(remote(address).cast());
                    let old = match op {
                        Atomic::FetchAdd(amount) => word.fetch_add(amount, SeqCst),
                        Atomic::CompareSwap { expected, new } => word
                            .compare_exchange(expected, new, SeqCst, SeqCst)
                            .unwrap_or_else(|old| old),
                    };
                    (8, Some((token, old)))
                }
                Operation::Flush(token) => (0, Some((token, 0))),
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        PORTS.lock().unwrap().remove(&self.id);
        if let Ok(mut near) = self.near.lock() {
            *near = None;
        }
    }
}

fn add(counter: &AtomicUsize, amount: usize) {
    counter.fetch_add(amount, Relaxed);
}

// SAFETY: an operation touches memory only just before its completion is reported. Dropping a
// connection drops its operations and locks the peer out.
unsafe impl<const KEY: usize> Btl for Mock<KEY> {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn locator(&self) -> Vec<u8> {
        vec![self.quirks.network]
    }

    fn affinity(&self, path: Path, locator: &[u8]) -> Result<u8, Error> {
        if path == Path::Own || locator != self.locator() {
            return Err(Error::Unreachable("the peer is not on its network".into()));
        }
        Ok(0)
    }

    fn offer(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        let inbox = Inbox { fragments: VecDeque::new(), host: self.host.clone() };
        let (id, near) = (NEXT_PORT.fetch_add(1, Relaxed), Arc::new(Mutex::new(Some(inbox))));
        PORTS.lock().unwrap().insert(id, Arc::downgrade(&near));
        let (far, queue, free_at) = (Arc::default(), VecDeque::new(), Instant::now());
        let connection = Connection {
            peer: contact.peer,
            id,
            near,
            far,
            queue,
            free_at,
            payloads: 0,
            is_closing: false,
        };
        let card = Card { bytes: id.to_le_bytes().into(), descriptors: Vec::new() };
        Ok((Link(self.connections.insert(connection) as u32), card))
    }

    fn connect(&mut self, link: Link, card: Card) -> Result<Linked, Error> {
        let timeouts = &self.quirks.probe.connect_timeouts;
        if timeouts.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return Err(Error::TimedOut("the peer's address did not resolve".into()));
        }
        let id = card.bytes.try_into().map_err(|_| Error::Malformed("a card of another length"))?;
        let far = PORTS.lock().unwrap().get(&u64::from_le_bytes(id)).and_then(Weak::upgrade);
        self.connections[link.0 as usize].far = far.ok_or(Error::Closed)?;
        Ok(Linked::Up)
    }

    fn quiesce(&mut self, link: Link) -> bool {
        let (connection, refusals) =
            (&mut self.connections[link.0 as usize], &self.quirks.probe.quiesce_refusals);
        connection.is_closing = true;
        let mut near = connection.near.lock().unwrap();
        near.take_if(|_| {
            refusals.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
        });
        near.is_none()
    }

    fn disconnect(&mut self, link: Link) {
        let is_early = self.connections.remove(link.0 as usize).near.lock().unwrap().is_some();
        add(&self.quirks.probe.early_disconnects, is_early.into());
    }

    fn sendi(&mut self, link: Link, header: &[u8], data: &mut Source, urgency: Urgency) -> Sendi {
        match self.prepare(link, header, data, EAGER_LIMIT) {
            None => Sendi::Busy,
            Some(descriptor) if descriptor.in_place.is_none() && data.is_empty() => {
                // SAFETY: the descriptor is the last one made, and is not in place.
                let _done = unsafe { self.send(link, descriptor, Token(0), urgency) };
                Sendi::Sent
            }
            Some(descriptor) => Sendi::Prepared(descriptor),
        }
    }

    fn alloc(&mut self, link: Link, header: &[u8], len: usize) -> Option<(Descriptor, &mut [u8])> {
        assert!((1..=MAX_HEADER).contains(&header.len()) && len <= MAX_FRAGMENT);
        if self.is_full(link) {
            return None;
        }
        add(&self.quirks.probe.descriptors, 1);
        add(&self.quirks.probe.bytes_staged, len);
        self.staged = (header.into(), vec![0; len]);
        Some((Descriptor { slot: 0, len, in_place: None }, &mut self.staged.1))
    }

    fn prepare_src(&mut self, link: Link, header: &[u8], data: &mut Source) -> Option<Descriptor> {
        self.prepare(link, header, data, MAX_FRAGMENT)
    }

    unsafe fn send(&mut self, link: Link, what: Descriptor, token: Token, _: Urgency) -> Posted {
        let (connection, staged) =
            (&mut self.connections[link.0 as usize], std::mem::take(&mut self.staged));
        let Some(address) = what.in_place else {
            connection.queue.push_back(Operation::Copied(staged));
            connection.run(&self.quirks, None);
            return Posted::Done;
        };
        self.quirks.probe.last_in_place.store(address.addr(), Relaxed);
        let payload = std::ptr::slice_from_raw_parts(address, what.len);
        connection.queue.push_back(Operation::InPlace(staged.0, payload, token));
        Posted::Pending
    }

    unsafe fn register(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        self.attributes.rdma.ok_or(Error::Unsupported("registration"))?;
        if !self.quirks.can_register {
            return Err(Error::Device("the mock refuses to register memory".into()));
        }
        add(&self.quirks.probe.registrations, 1);
        let address = region.memory.cast::<u8>().expose_provenance() as u64;
        let entry = (address, region.memory.len() as u64, region.access);
        Ok(Registration(self.host.registrations.lock().unwrap().insert(entry) as u32))
    }

    fn segment(&self, registration: Registration, out: &mut Vec<u8>) {
        let (address, len, _) = self.host.registrations.lock().unwrap()[registration.0 as usize];
        let memory = std::ptr::slice_from_raw_parts_mut(address as *mut u8, len as usize);
        out.extend_from_slice(Segment::new(memory, Self::key(address)).as_bytes());
    }

    fn revoke(&mut self, registration: Registration) {
        self.quirks.probe.registrations.fetch_sub(1, Relaxed);
        self.host.registrations.lock().unwrap().remove(registration.0 as usize);
    }

    unsafe fn put(&mut self, link: Link, from: Local, to: Remote, token: Token) -> Attempt {
        assert!(self.quirks.put);
        self.check_local(from);
        let operation = |address| Operation::Put(from, address, token);
        self.access(link, (to, from.memory.len()), |access| access.remote_write, operation)
    }

    unsafe fn get(&mut self, link: Link, to: Local, from: Remote, token: Token) -> Attempt {
        assert!(self.quirks.get);
        self.check_local(to);
        let operation = |address| Operation::Get(to, address, token);
        self.access(link, (from, to.memory.len()), |access| access.remote_read, operation)
    }

    unsafe fn atomic(&mut self, link: Link, op: Atomic, at: Remote, token: Token) -> Attempt {
        let operation = |address| Operation::Atomic(op, address, token);
        self.access(link, (at, 8), |access| access.remote_atomic, operation)
    }

    fn flush(&mut self, link: Link, token: Token) -> Attempt {
        if self.is_full(link) {
            return Ok(None);
        }
        self.connections[link.0 as usize].queue.push_back(Operation::Flush(token));
        Ok(Some(Posted::Pending))
    }

    fn poll(&mut self, _now: Instant, sink: &mut impl Sink) {
        for (_, connection) in
            self.connections.iter_mut().filter(|(_, connection)| !connection.is_closing)
        {
            let peer = connection.peer;
            connection
                .run(&self.quirks, Some(&mut |token, value| sink.completed(peer, token, value)));
            let take = |inbox: &mut Inbox| std::mem::take(&mut inbox.fragments);
            let fragments = connection.near.lock().unwrap().as_mut().map(take).unwrap_or_default();
            for (header, payload) in &fragments {
                let asks = self.quirks.in_place;
                match asks.then(|| sink.landing(peer, header, payload.len())).flatten() {
                    Some(place) => {
                        // SAFETY: the sink vouches for that many bytes.
                        unsafe { place.copy_from_nonoverlapping(payload.as_ptr(), payload.len()) };
                        sink.landed(peer, header, payload.len());
                    }
                    None => _ = sink.fragment(peer, header, payload),
                }
            }
            if let Some(far) =
                connection.far.lock().unwrap().as_ref().filter(|_| !fragments.is_empty())
            {
                far.host.signal.raise();
            }
        }
    }

    fn arm(&mut self) -> Armed {
        self.host.signal.clear();
        let mut wake = None;
        for (_, connection) in
            self.connections.iter().filter(|(_, connection)| !connection.is_closing)
        {
            if connection
                .near
                .lock()
                .unwrap()
                .as_ref()
                .is_some_and(|near| !near.fragments.is_empty())
            {
                return Armed::Busy;
            }
            let far = connection.far.lock().unwrap();
            if far.as_ref().is_some_and(|far| connection.is_runnable(&self.quirks, far)) {
                // Nothing signals the end of a hold, so it is looked for every millisecond.
                let held = self.quirks.probe.held.load(Relaxed);
                let at = if held {
                    Instant::now() + Duration::from_millis(1)
                } else {
                    connection.free_at
                };
                wake = Some(wake.map_or(at, |wake| at.min(wake)));
            }
        }
        Armed::Until(wake)
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.host.signal.as_fd())
    }
}
