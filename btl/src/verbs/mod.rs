//! The `verbs` BTL: one port of an RDMA device, on any [`Provider`].
//!
//! Each link is a reliable-connection queue pair. All links share a completion queue, a receive
//! queue and two pools of registered buffers, so a link costs little more than its send queue.
//! `docs/verbs.md` is the manual.
//!
//! | Module | Job |
//! |---|---|
//! | `sizes`, `locator` | What follows from the device: limits, and whom it may reach |
//! | `frame`, `credits` | The protocol |
//! | `pool`, `send_queue`, `receive_queue` | Buffers and slots, and when they come back |
//! | `connection`, `numbers`, `failure` | A link's start, its queue pair's number, and its end |
//! | `sender`, `rdma`, `progress` | Fragments out, one-sided operations, and completions in |

mod connection;
mod counters;
mod credits;
mod failure;
mod frame;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod locator;
mod numbers;
mod pool;
mod progress;
mod rdma;
mod receive_queue;
mod send_queue;
mod sender;
mod sizes;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

#[cfg(feature = "ibv")]
pub use byway_verbs::ibv::Ibv;
use byway_verbs::{Access as Rights, Completion, CompletionQueue, MemoryRegion, ProtectionDomain};
pub use byway_verbs::{
    Device, DeviceInfo, Error as DeviceError, PortOptions, PortSettings, Provider,
};
use rustix::event::epoll;
use slab::Slab;
use zerocopy::IntoBytes;

use self::connection::Connection;
use self::locator::Locator;
use self::numbers::Numbers;
use self::progress::BATCH;
use self::receive_queue::ReceiveQueue;
use self::send_queue::Supplies;
use self::sizes::{INLINE, Sizes};
use crate::error::During;
use crate::*;

/// The `verbs` BTL.
pub struct Verbs<P: Provider> {
    /// First, so that a drop stops every queue pair before it frees any memory.
    links: Slab<Connection<P>>,
    numbers: Numbers,
    /// The links that may have held frames, a probe or a credit update to post.
    due: Vec<Link>,
    /// The links that are not yet proven, and when to give up on each.
    probes: Vec<(Link, Instant)>,
    /// The failures that are yet to be reported.
    failures: Vec<(Link, Error)>,
    /// Why the device can no longer be used.
    fatal: Option<String>,
    /// The port's address may have changed. It often changes back, as when a cable is put in again.
    doubts_address: bool,

    supplies: Supplies<P>,
    /// Where an inline frame is put together.
    staging: [u8; INLINE],
    receives: ReceiveQueue<P>,
    regions: Slab<MemoryRegion<P>>,
    beacon: MemoryRegion<P>,

    completions: CompletionQueue<P>,
    batch: [Completion; BATCH],
    backlog: Vec<Completion>,
    /// A send has made room since the last `arm`, perhaps on another link, whose sender must hear.
    has_reaped: bool,
    /// When a poll next looks for asynchronous events.
    next_check: Instant,
    /// Raised for what happens outside a poll and wakes no other descriptor.
    alarm: Signal,
    /// An epoll of the alarm, the completion queue and the device.
    signal: OwnedFd,

    domain: ProtectionDomain<P>,
    locator: Locator,
    sizes: Sizes,
    attributes: Attributes,
}

impl<P: Provider> Verbs<P> {
    /// Opens the BTL on the named device, or else on the first that suits the options.
    pub fn open(provider: &P, name: Option<&str>, options: &PortOptions) -> Result<Self, Error> {
        // The BTL consumes the device's events, so it has an opening of its own.
        let device = Device::open(provider, name, options)?;
        let sizes = Sizes::of(&device)?;
        let domain = ProtectionDomain::new(&device)?;
        let completions = CompletionQueue::new(&device, sizes.completions)?;
        let alarm = Signal::new()?;
        let signal = epoll::create(epoll::CreateFlags::CLOEXEC).during("make an epoll")?;
        for source in [alarm.as_fd(), completions.as_fd(), device.as_fd()] {
            epoll::add(&signal, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
                .during("watch an RDMA device")?;
        }
        let beacon_rights = Rights::LOCAL_WRITE | Rights::REMOTE_READ;
        let mut btl = Self {
            links: Slab::new(),
            numbers: Numbers::new(),
            due: Vec::new(),
            probes: Vec::new(),
            failures: Vec::new(),
            fatal: None,
            supplies: Supplies::new(&domain, &sizes)?,
            staging: [0; INLINE],
            receives: ReceiveQueue::new(&domain, &sizes)?,
            regions: Slab::new(),
            beacon: MemoryRegion::new(&domain, rdma::BEACON, beacon_rights)?,
            completions,
            batch: [Completion::default(); BATCH],
            backlog: Vec::with_capacity(BATCH),
            has_reaped: false,
            doubts_address: false,
            next_check: Instant::now(),
            alarm,
            signal,
            domain,
            locator: Locator::of(&device),
            sizes,
            attributes: sizes.attributes(&device),
        };
        btl.refill();
        btl.check_device()?;
        Ok(btl)
    }

    /// The device, for its limits and the values in force on its port. Its events are the BTL's
    /// to read.
    pub fn device(&self) -> &Device<P> {
        self.domain.device()
    }

    /// Stops watching a failed device, whose descriptors may stay readable for good.
    fn ignore_device(&self) {
        for source in [self.completions.as_fd(), self.device().as_fd()] {
            // It fails only for a descriptor that is not watched.
            let _ = epoll::delete(&self.signal, source);
        }
    }
}

// SAFETY: the device reaches the caller's memory only by the key of a registration, within the
// range of a request or a peer's segment. A request is reported only after its completion, and
// disconnecting or dropping a link destroys its queue pair.
unsafe impl<P: Provider> Btl for Verbs<P> {
    #[inline]
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        [self.supplies.counters.named(), self.device().counters()].concat()
    }

    fn locator(&self) -> Vec<u8> {
        self.locator.to_bytes()
    }

    fn affinity(&self, _path: Path, locator: &[u8]) -> Result<u8, Error> {
        self.check_device()?;
        self.locator.affinity(locator).map_err(|why| self.unreachable(why))
    }

    fn offer(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        self.make_link(contact)
    }

    fn connect(&mut self, link: Link, card: Card) -> Result<Linked, Error> {
        self.join_link(link, &card)
    }

    fn set_patience(&mut self, link: Link, patience: Duration) {
        self.links[link.0 as usize].set_patience(patience);
    }

    fn quiesce(&mut self, link: Link) -> bool {
        self.stop(link)
    }

    fn disconnect(&mut self, link: Link) {
        self.end_link(link);
    }

    #[inline(always)]
    fn sendi(&mut self, link: Link, header: &[u8], data: &mut Source, urgency: Urgency) -> Sendi {
        self.send_at_once(link, header, data, urgency)
    }

    #[inline]
    fn alloc(&mut self, link: Link, header: &[u8], len: usize) -> Option<(Descriptor, &mut [u8])> {
        self.allocate(link, header, len)
    }

    #[inline]
    unsafe fn send(&mut self, link: Link, _: Descriptor, _: Token, urgency: Urgency) -> Posted {
        self.release(link, urgency);
        Posted::Done
    }

    #[inline]
    fn push(&mut self) {
        if !self.due.is_empty() {
            self.push_due();
        }
    }

    unsafe fn register(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        // SAFETY: passed on to the caller.
        unsafe { self.pin(region) }
    }

    fn segment(&self, registration: Registration, out: &mut Vec<u8>) {
        out.extend_from_slice(rdma::describe(&self.regions[registration.0 as usize]).as_bytes());
    }

    fn revoke(&mut self, registration: Registration) {
        self.unpin(registration);
    }

    unsafe fn put(&mut self, link: Link, from: Local, to: Remote, token: Token) -> Attempt {
        // SAFETY: passed on to the caller.
        unsafe { self.write(link, from, to, token) }
    }

    unsafe fn get(&mut self, link: Link, to: Local, from: Remote, token: Token) -> Attempt {
        // SAFETY: passed on to the caller.
        unsafe { self.read(link, to, from, token) }
    }

    unsafe fn atomic(&mut self, link: Link, op: Atomic, at: Remote, token: Token) -> Attempt {
        self.apply(link, op, at, token)
    }

    fn flush(&mut self, link: Link, token: Token) -> Attempt {
        Ok(self.flush_writes(link, token))
    }

    #[inline]
    fn poll(&mut self, now: Instant, sink: &mut impl Sink) {
        self.progress(now, sink);
    }

    fn arm(&mut self) -> Armed {
        self.prepare_to_sleep()
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.signal.as_fd())
    }
}
