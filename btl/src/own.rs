//! The `self` BTL: an endpoint's messages to itself.
//!
//! Fragments wait in a bounded queue until the next poll. Put and get are plain copies, and need
//! no key. A GPU does those of its own memory, and they end in a later poll.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use slab::Slab;
use zerocopy::IntoBytes;

use crate::gpu::GpuRef;
use crate::ipc::{Copier, MAX_PIECES, Opened, Residence};
use crate::list::{CheckedList, Direction, start_alone};
use crate::*;

/// In place of a key it has its [`Residence`].
type OwnSegment = Segment<u8>;

const MAX_FRAGMENT: usize = 32 << 10;
const QUEUE_BYTES: usize = 256 << 10;
/// The most that one call copies.
const MAX_TRANSFER: usize = 4 << 20;

/// The `self` BTL.
pub struct Own {
    attributes: Attributes,
    peer: PeerIndex,
    /// Headers and payloads, end to end, up to `filled`.
    bytes: Vec<u8>,
    filled: usize,
    /// The header and payload length of each queued fragment.
    fragments: VecDeque<(usize, usize)>,
    segments: Slab<OwnSegment>,
    copier: Copier,
}

impl Default for Own {
    fn default() -> Self {
        let attributes = Attributes {
            kind: "self",
            name: "self".into(),
            eager_limit: MAX_FRAGMENT,
            max_fragment: MAX_FRAGMENT,
            rendezvous_threshold: MAX_FRAGMENT,
            latency: Duration::from_nanos(100),
            bandwidth: 30_000_000_000,
            exclusivity: u8::MAX,
            is_network: false,
            shares_memory: false,
            endurance: Duration::MAX,
            rdma: Some(Rdma {
                segment_len: OwnSegment::LEN,
                max_transfer: MAX_TRANSFER,
                unregistered_limit: usize::MAX,
                break_even: 0,
                put: true,
                get: true,
                atomics: false,
                map: false,
                cpu_driven: false,
            }),
        };
        let (bytes, fragments, segments, copier) = Default::default();
        Self { attributes, peer: PeerIndex(0), bytes, filled: 0, fragments, segments, copier }
    }
}

impl Own {
    /// # Safety
    /// As for [`Btl::put_list`] or [`Btl::get_list`].
    #[inline]
    unsafe fn copy(direction: Direction, list: List) -> ListAttempt {
        let segment = ipc::parse_on_host::<()>(list.remote.segment, OwnSegment::LEN)?;
        let checked = CheckedList::new(&list, &segment, (usize::MAX, MAX_TRANSFER))?;
        let there = std::ptr::with_exposed_provenance_mut(segment.start() as usize);
        // SAFETY: the caller vouches for both sides.
        unsafe { checked.copy(direction, there) };
        Ok(Some((checked.len(), Posted::Done)))
    }

    /// # Safety
    /// As for [`Btl::put_list`] or [`Btl::get_list`].
    unsafe fn start(&mut self, way: Direction, list: List, token: Token) -> ListAttempt {
        // SAFETY: passed on to the caller.
        let Some(gpu) = list.gpu else { return unsafe { Self::copy(way, list) } };
        let segment: OwnSegment = ipc::parse_on_gpu(list.remote.segment)?;
        let checked = CheckedList::new(&list, &segment, (MAX_PIECES, usize::MAX))?;
        // SAFETY: the caller vouches for both sides.
        unsafe { self.copier.start(gpu, way, (checked, Opened::own(segment.start())), token) }
    }

    fn commit(&mut self, descriptor: Descriptor) {
        self.fragments.push_back((descriptor.slot, descriptor.len));
        self.filled += descriptor.slot + descriptor.len;
    }
}

// SAFETY: the caller's host memory is touched only during the call that names it, and dropping the
// copier waits for a GPU's copies.
unsafe impl Btl for Own {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn affinity(&self, path: Path, _locator: &[u8]) -> Result<u8, Error> {
        match path {
            Path::Own => Ok(0),
            _ => Err(Error::Unreachable("it reaches only its own endpoint".into())),
        }
    }

    fn offer(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        self.affinity(contact.path, &[])?;
        self.peer = contact.peer;
        self.bytes = vec![0; QUEUE_BYTES];
        Ok((Link(0), Card::default()))
    }

    fn connect(&mut self, _link: Link, _card: Card) -> Result<Linked, Error> {
        Ok(Linked::Up)
    }

    fn quiesce(&mut self, _link: Link) -> bool {
        self.fragments.clear();
        self.filled = 0;
        self.copier.quiesce()
    }

    fn disconnect(&mut self, link: Link) {
        self.quiesce(link);
        self.copier = Copier::default();
    }

    fn sendi(&mut self, link: Link, header: &[u8], data: &mut Source, _: Urgency) -> Sendi {
        match self.prepare_src(link, header, data) {
            Some(descriptor) if data.is_empty() => {
                self.commit(descriptor);
                Sendi::Sent
            }
            Some(descriptor) => Sendi::Prepared(descriptor),
            None => Sendi::Busy,
        }
    }

    fn alloc(&mut self, _: Link, header: &[u8], len: usize) -> Option<(Descriptor, &mut [u8])> {
        let room = self.bytes[self.filled..].get_mut(..header.len() + len)?;
        let (head, payload) = room.split_at_mut(header.len());
        head.copy_from_slice(header);
        Some((Descriptor { slot: header.len(), len, in_place: None }, payload))
    }

    unsafe fn send(&mut self, _: Link, descriptor: Descriptor, _: Token, _: Urgency) -> Posted {
        self.commit(descriptor);
        Posted::Done
    }

    unsafe fn register(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        let segment = Segment::new(region.memory, Residence::of(&region) as u8);
        Ok(Registration(self.segments.insert(segment) as u32))
    }

    fn segment(&self, registration: Registration, out: &mut Vec<u8>) {
        out.extend_from_slice(self.segments[registration.0 as usize].as_bytes());
    }

    fn revoke(&mut self, registration: Registration) {
        self.segments.remove(registration.0 as usize);
    }

    fn gpu_distance(&mut self, _: GpuRef) -> Result<u8, Error> {
        Ok(0)
    }

    fn open_segment(&mut self, _: Link, local: Option<GpuRef>, of: &[u8]) -> Result<u8, Error> {
        let _: OwnSegment = ipc::parse_on_gpu(of)?;
        self.copier.prepare(local.ok_or(ipc::MIXED)?).map(|_| 0)
    }

    unsafe fn put(&mut self, _: Link, from: Local, to: Remote, _: Token) -> Attempt {
        // SAFETY: passed on to the caller.
        start_alone((from, to), |list| unsafe { Self::copy(Direction::Write, list) })
    }

    unsafe fn get(&mut self, _: Link, to: Local, from: Remote, _: Token) -> Attempt {
        // SAFETY: passed on to the caller.
        start_alone((to, from), |list| unsafe { Self::copy(Direction::Read, list) })
    }

    unsafe fn put_list(&mut self, _: Link, list: List, token: Token) -> ListAttempt {
        // SAFETY: passed on to the caller.
        unsafe { self.start(Direction::Write, list, token) }
    }

    unsafe fn get_list(&mut self, _: Link, list: List, token: Token) -> ListAttempt {
        // SAFETY: passed on to the caller.
        unsafe { self.start(Direction::Read, list, token) }
    }

    fn flush(&mut self, _: Link, token: Token) -> Attempt {
        Ok(self.copier.flush(token))
    }

    fn poll(&mut self, _now: Instant, sink: &mut impl Sink) {
        let mut rest = &self.bytes[..std::mem::take(&mut self.filled)];
        while let Some((header_len, len)) = self.fragments.pop_front() {
            let (header, payload) = rest[..header_len + len].split_at(header_len);
            sink.fragment(self.peer, header, payload);
            rest = &rest[header_len + len..];
        }
        if let Err(error) = self.copier.poll(|token| sink.completed(self.peer, token, 0)) {
            sink.link_down(self.peer, Link(0), error);
        }
    }

    fn arm(&mut self) -> Armed {
        if self.fragments.is_empty() { Armed::Until(self.copier.timer()) } else { Armed::Busy }
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
