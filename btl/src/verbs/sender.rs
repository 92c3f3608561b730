//! Sending fragments: inline at once, or through held frames.
//!
//! A fragment that does not go inline at once joins its link's last held frame, or starts a new
//! one. A held frame has its credit, slot and buffer already, so a push can always post it.

use std::mem;

use byway_verbs::{Operation, Payload, Provider, Refusal};

use super::connection::{Connection, State};
use super::send_queue::{HeldFrame, Supplies};
use super::sizes::INLINE;
use super::{Verbs, frame};
use crate::{Descriptor, Link, Sendi, Source, Urgency};

/// The most frames that wait for one doorbell. More would leave the wire idle while they fill.
pub(super) const CHAIN: usize = 4;

impl<P: Provider> Verbs<P> {
    /// The first way that [`sendi`](crate::Btl::sendi) tries: one inline work request, now. If
    /// that cannot be, nothing has been sent. A caller may compile it apart from the rest of
    /// `sendi`, for a header whose length it knows.
    #[inline(always)]
    pub fn send_inline(&mut self, link: Link, header: &[u8], data: &mut Source) -> bool {
        let size = frame::size(header.len(), data.len());
        let Some(frame) = self.staging.get_mut(..size) else { return false };
        // Gathering here suits any layout and any device, and is cheaper than a driver's list walk.
        let mut rest = *data;
        rest.pack(frame::write(frame, header));
        let is_sent = self.post_staged(link, size);
        if is_sent {
            *data = rest;
        }
        is_sent
    }

    #[inline(always)]
    fn post_staged(&mut self, link: Link, size: usize) -> bool {
        let connection = &mut self.links[link.0 as usize];
        if !connection.queue.fits_inline(size) || !connection.held.is_empty() {
            return false;
        }
        if !connection.can_send(&self.supplies) {
            return self.reap_and_post_staged(link, size);
        }
        connection.credits.spend();
        self.supplies.counters.inline_sends += 1;
        let immediate = Some(connection.credits.repay());
        let send = Operation::Send { data: Payload::Inline(&[&self.staging[..size]]), immediate };
        if let Err(refusal) = connection.queue.post(&mut self.supplies, send, None) {
            self.fail_post(link, refusal);
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn reap_and_post_staged(&mut self, link: Link, size: usize) -> bool {
        self.reap();
        self.links[link.0 as usize].can_send(&self.supplies) && self.post_staged(link, size)
    }

    #[inline(always)]
    pub(super) fn send_at_once(
        &mut self,
        link: Link,
        header: &[u8],
        data: &mut Source,
        urgency: Urgency,
    ) -> Sendi {
        let size = frame::size(header.len(), data.len());
        match urgency {
            Urgency::Now if self.send_inline(link, header, data) => Sendi::Sent,
            Urgency::Hold if size <= INLINE => {
                let Some(room) = self.reserve(link, size) else { return Sendi::Busy };
                data.pack(frame::write(room, header));
                Sendi::Sent
            }
            _ => self.send_buffered(link, header, data, urgency),
        }
    }

    #[inline(never)]
    fn send_buffered(
        &mut self,
        link: Link,
        header: &[u8],
        data: &mut Source,
        urgency: Urgency,
    ) -> Sendi {
        let len = data.len().min(self.attributes.eager_limit);
        let Some((descriptor, payload)) = self.allocate(link, header, len) else {
            return Sendi::Busy;
        };
        data.pack(payload);
        if self.links[link.0 as usize].queue.fits_inline(frame::size(header.len(), len)) {
            self.release(link, urgency);
            return Sendi::Sent;
        }
        Sendi::Prepared(descriptor)
    }

    /// The fragment is part of its frame from here on, since `send` must be the next call.
    #[inline]
    pub(super) fn allocate(
        &mut self,
        link: Link,
        header: &[u8],
        len: usize,
    ) -> Option<(Descriptor, &mut [u8])> {
        let room = self.reserve(link, frame::size(header.len(), len))?;
        Some((Descriptor { slot: 0, len, in_place: None }, frame::write(room, header)))
    }

    /// Posts a link's held frames, unless they may wait.
    #[inline]
    pub(super) fn release(&mut self, link: Link, urgency: Urgency) {
        if urgency == Urgency::Now
            && let Err(refusal) = self.links[link.0 as usize].post_held(&mut self.supplies)
        {
            self.fail_post(link, refusal);
        }
    }

    /// Adds `size` bytes to a held frame.
    #[inline(always)]
    fn reserve(&mut self, link: Link, size: usize) -> Option<&mut [u8]> {
        let HeldFrame { buffer, len } = match self.links[link.0 as usize].held.last_mut() {
            Some(frame) if frame.len + size <= self.sizes.frame => {
                self.supplies.counters.coalesced_fragments += 1;
                frame.len += size;
                *frame
            }
            _ => self.start_frame(link, size)?,
        };
        // SAFETY: no request names the buffer of a held frame.
        Some(&mut unsafe { self.supplies.pool.bytes_mut(buffer) }[len - size..len])
    }

    #[inline(never)]
    fn start_frame(&mut self, link: Link, len: usize) -> Option<HeldFrame> {
        if self.links[link.0 as usize].held.len() == CHAIN {
            self.release(link, Urgency::Now);
        }
        if !self.links[link.0 as usize].can_send(&self.supplies)
            || self.supplies.pool.is_exhausted()
        {
            // What is held may be all that there is to wait for.
            self.push_due();
        }
        let connection = &mut self.links[link.0 as usize];
        if !connection.can_send(&self.supplies) {
            return None;
        }
        let frame = HeldFrame { buffer: self.supplies.pool.take()?, len };
        connection.credits.spend();
        connection.queue.reserve(&mut self.supplies);
        connection.held.push(frame);
        connection.make_due(link, &mut self.due);
        Some(frame)
    }

    /// Posts what the due links have waiting. Those that find no room stay due.
    pub(super) fn push_due(&mut self) {
        let mut due = mem::take(&mut self.due);
        due.retain(|&link| {
            let is_settled = self.settle(link).unwrap_or_else(|refusal| {
                self.fail_post(link, refusal);
                true
            });
            self.links[link.0 as usize].is_due = !is_settled;
            !is_settled
        });
        self.due = due;
    }

    /// Posts a link's held frames, its probe and its credit update, and says whether all went.
    fn settle(&mut self, link: Link) -> Result<bool, Refusal> {
        let (connection, supplies) = (&mut self.links[link.0 as usize], &mut self.supplies);
        connection.post_held(supplies)?;
        if connection.state == State::Unproven {
            if !connection.queue.has_room(supplies) {
                return Ok(false);
            }
            connection.probe(supplies, &self.beacon)?;
        }
        if connection.credits.is_update_due() {
            if !connection.queue.has_room(supplies) {
                return Ok(false);
            }
            supplies.counters.credit_updates += 1;
            let immediate = Some(connection.credits.repay());
            let update = Operation::Send { data: Payload::Registered(&[]), immediate };
            connection.queue.post(supplies, update, None)?;
        }
        Ok(true)
    }
}

impl<P: Provider> Connection<P> {
    #[inline(always)]
    fn can_send(&self, supplies: &Supplies<P>) -> bool {
        self.credits.can_send() && self.queue.has_room(supplies)
    }

    fn post_held(&mut self, supplies: &mut Supplies<P>) -> Result<(), Refusal> {
        if self.held.is_empty() {
            return Ok(());
        }
        let posted = self.queue.post_frames(supplies, &self.held, self.credits.repay());
        self.held.clear();
        posted
    }
}
