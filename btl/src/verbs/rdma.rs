//! One-sided operations: registration, put, get, atomics, and the reads that flush and probe.
//!
//! A write's completion says only that the peer's card has the bytes. A later read on the same
//! queue pair is answered after they have reached memory, so a flush reads the peer's beacon: a
//! page with no meaning, which every BTL opens to its peers and reads theirs into.

use std::ptr::{self, NonNull};

use byway_verbs::{
    Access as Rights, MemoryRegion, Operation, Payload, Provider, Refusal, RemoteAddress,
    RemoteKey, Sge,
};
use zerocopy::little_endian::U32;

use super::Verbs;
use super::connection::{Connection, State};
use super::pool::Buffer;
use super::send_queue::{Sequel, Supplies};
use super::sizes::INLINE;
use crate::convertor::copy;
use crate::*;

/// The base segment and a remote key.
pub(super) type VerbsSegment = Segment<U32>;

/// Bytes in a beacon: one packet of the largest MTU.
pub(super) const BEACON: usize = 4096;
/// Bytes in an atomic's operand.
const WORD: usize = size_of::<u64>();

/// The segment that opens a region to peers.
pub(super) fn describe<P: Provider>(region: &MemoryRegion<P>) -> VerbsSegment {
    let key = region.remote(0).expect("a region is not empty").key;
    Segment::new(
        ptr::slice_from_raw_parts_mut(region.as_ptr().as_ptr(), region.len()),
        key.0.into(),
    )
}

impl<P: Provider> Verbs<P> {
    /// # Safety
    /// As for [`Btl::register`].
    pub(super) unsafe fn pin(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        let mut rights = Rights::empty();
        rights.set(Rights::LOCAL_WRITE, region.access.local_write);
        rights.set(Rights::REMOTE_READ, region.access.remote_read);
        rights.set(Rights::REMOTE_WRITE, region.access.remote_write);
        rights.set(Rights::REMOTE_ATOMIC, region.access.remote_atomic);
        let memory = NonNull::new(region.memory).expect("a region has an address");
        // SAFETY: the caller keeps the memory valid for these rights until it is revoked.
        let region = unsafe { MemoryRegion::register(&self.domain, memory, rights) }?;
        self.supplies.counters.registrations += 1;
        Ok(Registration(self.regions.insert(region) as u32))
    }

    pub(super) fn unpin(&mut self, registration: Registration) {
        if let Err(error) = self.regions.remove(registration.0 as usize).deregister() {
            // The key still works and the memory is about to be reused, so no peer may stay.
            self.fail_device(error.into());
        }
    }

    /// # Safety
    /// As for [`Btl::put`].
    pub(super) unsafe fn write(
        &mut self,
        link: Link,
        from: Local,
        to: Remote,
        token: Token,
    ) -> Attempt {
        let len = from.memory.len();
        let to = self.locate(link, to, len)?;
        if len == 0 {
            return Ok(Some(Posted::Done));
        }
        if !self.make_way(link) {
            return Ok(None);
        }
        // The memory may be a window that others are writing, so it never becomes a slice.
        // SAFETY: the caller keeps the memory readable, and each place below has room for it.
        let fill =
            |place: &mut [u8]| unsafe { copy(from.memory.cast(), place[..len].as_mut_ptr(), len) };
        let mut short = [0; INLINE];
        let (data, sequel, posted) =
            if len <= INLINE && self.links[link.0 as usize].queue.fits_inline(len) {
                fill(&mut short);
                (Payload::Inline(&[&short[..len]]), None, Posted::Done)
            } else if let Some(entry) = self.registered(from) {
                (Payload::Registered(&[entry]), Some(Sequel::Put(token)), Posted::Pending)
            } else {
                let Some((buffer, entry)) = self.bounce(len) else { return Ok(None) };
                // SAFETY: the buffer was free.
                fill(unsafe { self.supplies.pool.bytes_mut(buffer) });
                (Payload::Registered(&[entry]), Some(Sequel::Free(buffer)), Posted::Done)
            };
        self.supplies.counters.rdma_writes += 1;
        self.post(link, Operation::Write { data, to, immediate: None }, sequel);
        let connection = &mut self.links[link.0 as usize];
        connection.last_put = connection.queue.posted();
        Ok(Some(posted))
    }

    /// # Safety
    /// As for [`Btl::get`].
    pub(super) unsafe fn read(
        &mut self,
        link: Link,
        to: Local,
        from: Remote,
        token: Token,
    ) -> Attempt {
        let len = to.memory.len();
        let from = self.locate(link, from, len)?;
        if len == 0 {
            return Ok(Some(Posted::Done));
        }
        if !self.make_way_to_read(link) {
            return Ok(None);
        }
        let (entry, sequel) = if let Some(entry) = self.registered(to) {
            (entry, Sequel::Get(token))
        } else {
            let Some((buffer, entry)) = self.bounce(len) else { return Ok(None) };
            (entry, Sequel::BouncedGet(token, buffer, Convertor::contiguous(to.memory.cast(), len)))
        };
        self.supplies.counters.rdma_reads += 1;
        self.post(link, Operation::Read { into: &[entry], from }, Some(sequel));
        Ok(Some(Posted::Pending))
    }

    pub(super) fn apply(&mut self, link: Link, op: Atomic, at: Remote, token: Token) -> Attempt {
        let agreed = self.links[link.0 as usize].queue.qp.connection();
        if !agreed.is_some_and(|agreed| agreed.atomics) {
            return Err(Error::Unsupported("an atomic"));
        }
        let at = self.locate(link, at, WORD)?;
        // The peer's device would fail the queue pair over it.
        if !at.address.is_multiple_of(WORD as u64) {
            return Err(Error::Unsupported("an atomic on a misaligned word"));
        }
        if !self.make_way_to_read(link) {
            return Ok(None);
        }
        let Some((buffer, old)) = self.bounce(WORD) else { return Ok(None) };
        let operation = match op {
            Atomic::FetchAdd(add) => Operation::FetchAdd { at, add, old },
            Atomic::CompareSwap { expected, new } => {
                Operation::CompareSwap { at, expected, new, old }
            }
        };
        self.supplies.counters.atomics += 1;
        self.post(link, operation, Some(Sequel::Atomic(token, buffer)));
        Ok(Some(Posted::Pending))
    }

    pub(super) fn flush_writes(&mut self, link: Link, token: Token) -> Option<Posted> {
        let Connection { last_put, last_flush, beacon: from, .. } = self.links[link.0 as usize];
        if last_put <= last_flush {
            return Some(Posted::Done);
        }
        if !self.make_way_to_read(link) {
            return None;
        }
        // A read of no bytes could be answered without a trip to memory.
        let into = &[front(&self.beacon, WORD)];
        self.supplies.counters.flushes += 1;
        self.post(link, Operation::Read { into, from }, Some(Sequel::Flush(token)));
        Some(Posted::Pending)
    }

    /// Checks a peer's segment, and finds `len` bytes in it.
    fn locate(&self, link: Link, remote: Remote, len: usize) -> Result<RemoteAddress, Error> {
        let segment = VerbsSegment::parse(remote.segment)?;
        let address = segment.locate(remote.offset, len)?;
        let agreed = self.links[link.0 as usize].queue.qp.connection();
        if agreed.is_some_and(|agreed| len > agreed.max_message as usize) {
            return Err(Error::Unsupported("a transfer past the peer's largest message"));
        }
        Ok(RemoteAddress { address, key: RemoteKey(segment.key().get()) })
    }

    fn registered(&self, local: Local) -> Option<Sge> {
        let region = &self.regions[local.registration?.0 as usize];
        let offset = local.memory.addr().wrapping_sub(region.as_ptr().addr().get());
        Some(region.sge(offset, local.memory.len()).expect("the registration covers the memory"))
    }

    /// A send buffer to stand in for `len` bytes that are not registered.
    fn bounce(&mut self, len: usize) -> Option<(Buffer, Sge)> {
        assert!(len <= self.sizes.frame, "{len} bytes need a registration");
        let buffer = self.supplies.pool.take()?;
        Some((buffer, self.supplies.pool.entry(buffer, len)))
    }

    /// Posts the fragments that came first, and says whether one more request has room.
    fn make_way(&mut self, link: Link) -> bool {
        self.release(link, Urgency::Now);
        if self.supplies.pool.is_exhausted() {
            // Held frames free their buffers only once they are posted.
            self.push_due();
        }
        self.links[link.0 as usize].queue.has_room(&self.supplies)
    }

    fn make_way_to_read(&mut self, link: Link) -> bool {
        self.make_way(link) && self.links[link.0 as usize].queue.may_read()
    }

    #[inline(always)]
    fn post(&mut self, link: Link, operation: Operation<'_, '_>, sequel: Option<Sequel>) {
        let queue = &mut self.links[link.0 as usize].queue;
        if let Err(refusal) = queue.post(&mut self.supplies, operation, sequel) {
            self.fail_post(link, refusal);
        }
    }
}

impl<P: Provider> Connection<P> {
    /// Reads a full packet from the peer. That proves the path both ways and its MTU one way, and
    /// needs nothing of the peer's CPU.
    pub(super) fn probe(
        &mut self,
        supplies: &mut Supplies<P>,
        beacon: &MemoryRegion<P>,
    ) -> Result<(), Refusal> {
        let agreed = self.queue.qp.connection().ok_or(Refusal::NotConnected)?;
        let into = &[front(beacon, agreed.mtu.bytes().min(agreed.max_message) as usize)];
        self.state = State::Probing;
        self.queue.post(supplies, Operation::Read { into, from: self.beacon }, Some(Sequel::Probe))
    }
}

fn front<P: Provider>(beacon: &MemoryRegion<P>, len: usize) -> Sge {
    beacon.sge(0, len).expect("a beacon holds a packet")
}
