//! The `sm` BTL: shared memory between processes on one host.
//!
//! Each pair of endpoints has a ring each way. Only pairs with recent traffic are polled; the rest
//! are parked, and a peer that uses one rings the doorbell. Put and get are single copies: by the
//! kernel, or by this CPU if the peer's memory lies in a file, which can also be mapped outright.
//! Between GPUs they are copies by our GPU, which end in a later poll.

mod canary;
mod doorbell;
mod gpu;
mod mapped;
mod pair;
mod payload_writer;
mod ring;
mod single_copy;
mod streaming;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use slab::Slab;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::canary::Canary;
use self::doorbell::Doorbell;
use self::gpu::GpuLinks;
use self::pair::{Layout, Pair};
use self::ring::{LARGE_BULK, MAX_PAYLOAD, SMALL_BULK, Size};
use self::single_copy::{MAX_PIECES, PeerProcess, SegmentBytes};
use crate::gpu::GpuRef;
use crate::list::{CheckedList, Direction, start_alone};
use crate::sync::{MembarrierCommand, Ordering, fence, membarrier};
use crate::*;

/// Short enough that the receiver starts to copy while the sender has most of its work left.
const EAGER_LIMIT: usize = 8 << 10;
/// The most that one call copies. The owner of the memory may have to wait that long to shut us out.
const MAX_TRANSFER: usize = 2 << 20;
/// An endpoint makes large rings only while it has fewer links than this, which bounds its memory.
const LARGE_RINGS: usize = 8;
/// A pair that stays silent for this many polls is parked.
const SWEEP_POLLS: u32 = 1 << 17;

/// Another core's stores become visible within this time, even without a barrier.
const STORE_DELAY: Duration = Duration::from_millis(1);

/// The slots in a ring, unless told otherwise.
pub const DEFAULT_SLOTS: u32 = 512;

/// Whether a ring can have this many slots: a power of two from 2 to 65,536.
pub fn is_valid_ring(slots: u32) -> bool {
    slots.is_power_of_two() && (2..=1 << 16).contains(&slots)
}

/// The bytes of a card. The card also carries the doorbell's two descriptors and, from the
/// initiator, the file that holds the rings.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct CardBody {
    slots: U32,
    bulk: U32,
    has_membarrier: u8,
    sees_your_process: u8,
    canary: U64,
}

/// Where a link is in its life.
enum State {
    Offered {
        peer: PeerIndex,
        pid: Option<Pid>,
        layout: Option<Layout>,
    },
    /// Its pair is in `Sm::pairs`, unless `connect` failed.
    Connected,
    /// It is no longer polled, but the peer may still be copying to or from our memory.
    Quiescing(Box<Pair>),
}

/// The `sm` BTL.
pub struct Sm {
    /// Dropped before the pairs, whose guards it uses.
    gpu_links: GpuLinks,
    /// Indexed by link, as `links` is.
    pairs: Vec<Option<Pair>>,
    /// The links that are not parked.
    watched: Vec<Link>,
    /// The chores are done when it reaches [`SWEEP_POLLS`].
    polls: u32,
    /// How many polls after the next chores the next sweep is due.
    sweep_delay: u32,
    /// The header of the latest descriptor.
    header: [u8; MAX_HEADER],
    doorbell: Doorbell,
    doorbell_file: OwnedFd,
    canary: Canary,
    links: Slab<State>,
    segments: Slab<SegmentBytes>,
    slots: u32,
    has_membarrier: bool,
    /// Until when a parked pair may turn out to have work, because a `membarrier` failed.
    recheck_until: Option<Instant>,
    attributes: Attributes,
}

fn attributes() -> Attributes {
    let mut rdma = Rdma::new(size_of::<SegmentBytes>(), MAX_TRANSFER);
    rdma.unregistered_limit = usize::MAX;
    (rdma.put, rdma.get, rdma.map, rdma.cpu_driven) = (true, true, true, true);
    let mut attributes = Attributes::new("sm");
    attributes.eager_limit = EAGER_LIMIT;
    attributes.max_fragment = MAX_PAYLOAD;
    attributes.rendezvous_threshold = 128 << 10;
    attributes.latency = Duration::from_nanos(100);
    attributes.bandwidth = 20_000_000_000;
    attributes.exclusivity = 200;
    attributes.is_network = false;
    attributes.shares_memory = true;
    attributes.rdma = Some(rdma);
    attributes
}

impl Sm {
    /// Opens the BTL. Connections that this end initiates get rings of `slots` fragments.
    ///
    /// # Safety
    /// A card's descriptors open memory that the BTL lends out. So they must reach nothing but one
    /// call of `connect`, at the other end of the link.
    pub unsafe fn open(slots: u32) -> Result<Self, Error> {
        if !is_valid_ring(slots) {
            return Err(Error::Unsupported("a ring of that size"));
        }
        let (doorbell, doorbell_file) = Doorbell::create()?;
        let has_membarrier = membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
        Ok(Self {
            gpu_links: GpuLinks::default(),
            pairs: Vec::new(),
            watched: Vec::new(),
            polls: 0,
            sweep_delay: 0,
            header: [0; MAX_HEADER],
            doorbell,
            doorbell_file,
            canary: Canary::new()?,
            links: Slab::new(),
            segments: Slab::new(),
            slots,
            has_membarrier,
            recheck_until: None,
            attributes: attributes(),
        })
    }

    #[inline(always)]
    fn pair(pairs: &mut [Option<Pair>], link: Link) -> &mut Pair {
        pairs[link.0 as usize].as_mut().expect("the link is connected")
    }

    /// Makes the descriptor of a reserved fragment, and keeps its header until it is sent.
    #[inline(always)]
    fn describe(kept: &mut [u8; MAX_HEADER], header: &[u8], len: usize) -> Descriptor {
        kept[..header.len()].copy_from_slice(header);
        Descriptor { slot: header.len(), len, in_place: None }
    }

    /// Watches exactly the pairs that `wanted` picks.
    #[cold]
    fn watch(&mut self, wanted: fn(&Pair) -> bool) {
        self.watched.clear();
        let links = (0..).map(Link).zip(&self.pairs);
        self.watched.extend(
            links.filter_map(|(link, pair)| pair.as_ref().is_some_and(wanted).then_some(link)),
        );
    }

    /// Parks the watched pairs that `wanted` picks, except those that turn out to have work.
    #[cold]
    fn park(&mut self, mut wanted: impl FnMut(&mut Pair) -> bool) {
        let mut needs_membarrier = false;
        for &link in &self.watched {
            let pair = Self::pair(&mut self.pairs, link);
            if wanted(pair) {
                pair.set_parked(true);
                needs_membarrier |= !pair.must_fence;
            }
        }
        fence(Ordering::SeqCst);
        if needs_membarrier && membarrier(MembarrierCommand::GlobalExpedited).is_err() {
            // A sandbox has denied the call since the pair was made.
            self.recheck_until = Some(Instant::now() + STORE_DELAY);
        }
        if let Some(until) = self.recheck_until {
            self.recheck_until = (Instant::now() < until).then_some(until);
            self.watch(|_| true);
        }
        self.watched.retain(|&link| {
            let pair = Self::pair(&mut self.pairs, link);
            if pair.has_work() {
                pair.set_parked(false);
            }
            !pair.is_parked()
        });
    }

    /// Has the chores done within this many polls, and the sweep no sooner for that. This is how a GPU
    /// gets polled at no cost to a poll that has none to look at.
    fn do_chores_within(&mut self, polls: u32) {
        let until_sweep = SWEEP_POLLS - self.polls + self.sweep_delay;
        let step = polls.min(until_sweep);
        (self.polls, self.sweep_delay) = (SWEEP_POLLS - step, until_sweep - step);
    }

    /// It is one call, because any more in [`poll`](Btl::poll) would take registers from the fast path.
    #[cold]
    #[inline(never)]
    fn do_chores(&mut self, sink: &mut impl Sink) {
        if self.sweep_delay == 0 {
            self.sweep_delay = SWEEP_POLLS;
            self.park_silent_pairs();
        }
        let polls = self.gpu_links.poll(|peer, link, outcome| match outcome {
            Ok(token) => sink.completed(peer, token, 0),
            Err(error) => {
                self.watched.retain(|&watched| watched != link);
                sink.link_down(peer, link, error);
            }
        });
        self.do_chores_within(polls);
    }

    fn park_silent_pairs(&mut self) {
        self.park(|pair| {
            let count = pair.inbound.count();
            std::mem::replace(&mut pair.swept_at, count) == count
        });
    }

    /// # Safety
    /// As for [`Btl::put_list`] or [`Btl::get_list`].
    unsafe fn copy(&mut self, link: Link, way: Direction, list: List) -> ListAttempt {
        let segment = single_copy::parse(list.remote.segment)?;
        let checked = CheckedList::new(&list, &segment, (MAX_PIECES, MAX_TRANSFER))?;
        let pair = Self::pair(&mut self.pairs, link);
        let far = (segment.start(), pair.mapped.locate(&pair.process, segment));
        // SAFETY: the caller vouches for the local memory and the segment, and a mapping holds it.
        unsafe { pair.process.copy(pair.their_guard(), way, checked, far)? };
        Ok(Some((checked.len(), Posted::Done)))
    }

    /// # Safety
    /// As for [`Btl::put_list`] or [`Btl::get_list`].
    unsafe fn start(
        &mut self,
        link: Link,
        way: Direction,
        list: List,
        token: Token,
    ) -> ListAttempt {
        // SAFETY: passed on to the caller.
        let Some(gpu) = list.gpu else { return unsafe { self.copy(link, way, list) } };
        self.do_chores_within(1);
        let pair = Self::pair(&mut self.pairs, link);
        // SAFETY: the caller vouches for the list, and a pair is dropped only after its GPU link.
        unsafe { self.gpu_links.start((link, pair), (gpu, way), list, token) }
    }
}

// SAFETY: this end touches the caller's host memory only during the call that names it. A link ends
// only when our GPU's last copy is over, and dropping a pair waits until the peer's is.
unsafe impl Btl for Sm {
    #[inline]
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn affinity(&self, path: Path, _locator: &[u8]) -> Result<u8, Error> {
        match path {
            Path::Unix { .. } => Ok(0),
            _ => Err(Error::Unreachable(
                "the peer is on another host, or in another network namespace".into(),
            )),
        }
    }

    fn offer(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        self.affinity(contact.path, &[])?;
        let pid = match contact.path {
            Path::Unix { pid: Some(pid) } => pid.try_into().ok().and_then(Pid::from_raw),
            _ => None,
        };
        let mut descriptors = self.doorbell.share(&self.doorbell_file)?;
        let mut bulk = if self.links.len() < LARGE_RINGS { LARGE_BULK } else { SMALL_BULK };
        let mut layout = None;
        if contact.role == Role::Initiator {
            let create = |bulk| Layout::create(Size { slots: self.slots, bulk });
            // A limit on the size of files or of the address space may still allow the small rings.
            let (rings, file) = create(bulk).or_else(|_| {
                bulk = SMALL_BULK;
                create(bulk)
            })?;
            layout = Some(rings);
            descriptors.push(file);
        }
        let body = CardBody {
            slots: self.slots.into(),
            bulk: bulk.into(),
            has_membarrier: self.has_membarrier.into(),
            sees_your_process: pid.is_some().into(),
            canary: self.canary.address().into(),
        };
        let link = self.links.insert(State::Offered { peer: contact.peer, pid, layout });
        self.pairs.resize_with(self.pairs.len().max(link + 1), || None);
        Ok((Link(link as u32), Card { bytes: body.as_bytes().into(), descriptors }))
    }

    fn connect(&mut self, link: Link, card: Card) -> Result<Linked, Error> {
        let offer = std::mem::replace(&mut self.links[link.0 as usize], State::Connected);
        let State::Offered { peer, pid, layout } = offer else {
            panic!("the link is not on offer")
        };
        let malformed = || Error::Malformed("an incomplete shared-memory card");
        let theirs = CardBody::read_from_bytes(&card.bytes).map_err(|_| malformed())?;
        let mut descriptors = card.descriptors.into_iter();
        let mut next = || descriptors.next().ok_or_else(malformed);
        let doorbell = Doorbell::open(next()?, next()?)?;
        let layout = match layout {
            Some(layout) => layout,
            None => {
                Layout::open(next()?, Size { slots: theirs.slots.get(), bulk: theirs.bulk.get() })?
            }
        };
        let process = PeerProcess::new(pid, theirs.sees_your_process != 0, theirs.canary.get());
        let must_fence = !self.has_membarrier || theirs.has_membarrier == 0;
        self.pairs[link.0 as usize] = Some(Pair::new(peer, layout, doorbell, process, must_fence));
        self.watched.push(link);
        Ok(Linked::Up)
    }

    fn quiesce(&mut self, link: Link) -> bool {
        let state = &mut self.links[link.0 as usize];
        if let Some(pair) = self.pairs[link.0 as usize].take() {
            *state = State::Quiescing(Box::new(pair));
            self.watched.retain(|&watched| watched != link);
        }
        match state {
            State::Quiescing(pair) => pair.shut_out() & self.gpu_links.quiesce(link),
            State::Offered { .. } | State::Connected => true,
        }
    }

    fn disconnect(&mut self, link: Link) {
        if !self.quiesce(link) {
            self.gpu_links.wait();
            self.gpu_links.quiesce(link);
        }
        // Dropping the pair waits for the peer, if that is still necessary.
        self.links.remove(link.0 as usize);
    }

    #[inline(always)]
    fn sendi(&mut self, link: Link, header: &[u8], data: &mut Source, _: Urgency) -> Sendi {
        let (pair, len) = (Self::pair(&mut self.pairs, link), data.len().min(EAGER_LIMIT));
        pair.outbound.claim_ahead();
        let Some(payload) = pair.outbound.reserve(header.len(), len) else { return Sendi::Busy };
        pair.writer.fill(data, payload);
        if !data.is_empty() {
            return Sendi::Prepared(Self::describe(&mut self.header, header, len));
        }
        // SAFETY: it has just been reserved.
        unsafe { pair.outbound.publish(header, len) };
        pair.notify();
        Sendi::Sent
    }

    fn alloc(&mut self, link: Link, header: &[u8], len: usize) -> Option<(Descriptor, &mut [u8])> {
        let payload = Self::pair(&mut self.pairs, link).outbound.reserve(header.len(), len)?;
        Some((Self::describe(&mut self.header, header, len), payload))
    }

    fn prepare_src(&mut self, link: Link, header: &[u8], data: &mut Source) -> Option<Descriptor> {
        let (pair, len) = (Self::pair(&mut self.pairs, link), data.len().min(MAX_PAYLOAD));
        pair.writer.fill(data, pair.outbound.reserve(header.len(), len)?);
        Some(Self::describe(&mut self.header, header, len))
    }

    unsafe fn send(&mut self, link: Link, descriptor: Descriptor, _: Token, _: Urgency) -> Posted {
        let pair = Self::pair(&mut self.pairs, link);
        // SAFETY: the caller vouches that this is the latest descriptor, and is for this link.
        unsafe { pair.outbound.publish(&self.header[..descriptor.slot], descriptor.len) };
        pair.notify();
        Posted::Done
    }

    unsafe fn register(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        Ok(Registration(self.segments.insert(single_copy::describe(region)?) as u32))
    }

    fn segment(&self, registration: Registration, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.segments[registration.0 as usize]);
    }

    fn revoke(&mut self, registration: Registration) {
        self.segments.remove(registration.0 as usize);
    }

    fn gpu_distance(&mut self, _: GpuRef) -> Result<u8, Error> {
        Ok(0)
    }

    fn open_segment(&mut self, link: Link, local: Option<GpuRef>, of: &[u8]) -> Result<u8, Error> {
        let gpu = local.ok_or(ipc::MIXED)?;
        self.do_chores_within(1);
        let pair = Self::pair(&mut self.pairs, link);
        // SAFETY: a pair is dropped only after its GPU link.
        unsafe { self.gpu_links.open((link, pair), gpu, of) }.map(|()| 0)
    }

    fn close_segment(&mut self, link: Link, segment: &[u8]) {
        self.gpu_links.close(link, segment);
    }

    unsafe fn put(&mut self, link: Link, from: Local, to: Remote, _: Token) -> Attempt {
        // SAFETY: passed on to the caller.
        start_alone((from, to), |list| unsafe { self.copy(link, Direction::Write, list) })
    }

    unsafe fn get(&mut self, link: Link, to: Local, from: Remote, _: Token) -> Attempt {
        // SAFETY: passed on to the caller.
        start_alone((to, from), |list| unsafe { self.copy(link, Direction::Read, list) })
    }

    unsafe fn put_list(&mut self, link: Link, list: List, token: Token) -> ListAttempt {
        // SAFETY: passed on to the caller.
        unsafe { self.start(link, Direction::Write, list, token) }
    }

    unsafe fn get_list(&mut self, link: Link, list: List, token: Token) -> ListAttempt {
        // SAFETY: passed on to the caller.
        unsafe { self.start(link, Direction::Read, list, token) }
    }

    fn flush(&mut self, link: Link, token: Token) -> Attempt {
        Ok(self.gpu_links.flush(link, token))
    }

    fn map(&mut self, link: Link, segment: &[u8]) -> Result<SharedMemory, Error> {
        Self::pair(&mut self.pairs, link).process.map(single_copy::parse(segment)?)
    }

    #[inline(always)]
    fn poll(&mut self, _now: Instant, sink: &mut impl Sink) {
        if self.doorbell.answer() {
            self.watch(|pair| !pair.is_parked());
        }
        self.polls += 1;
        if self.polls == SWEEP_POLLS {
            self.do_chores(sink);
        }
        for &link in &self.watched {
            if let Err(error) = Self::pair(&mut self.pairs, link).deliver(sink) {
                sink.link_down(Self::pair(&mut self.pairs, link).peer, link, error);
            }
        }
    }

    fn arm(&mut self) -> Armed {
        self.park(|_| true);
        if self.watched.is_empty() && self.doorbell.try_sleep() {
            Armed::Until(self.gpu_links.arm().into_iter().chain(self.recheck_until).min())
        } else {
            Armed::Busy
        }
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.doorbell.signal())
    }
}
