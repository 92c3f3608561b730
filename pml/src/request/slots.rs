//! The table of requests grows one slot at a time, and shrinks after a peak.
//!
//! A request cannot move, since peers name it by its slot. So the table first stops giving out its
//! upper slots, and frees them once the requests in them have ended.

use byway_btl::Convertor;

use super::{Awaits, Request, RequestId, Requests};
use crate::envelope::Until;
use crate::{Context, Peer, Status};

/// Ends the list of vacant slots.
pub const END: u32 = u32::MAX;
/// The `next_vacant` of a vacant slot that is not on that list.
const SET_ASIDE: u32 = u32::MAX - 1;
/// A table of this many slots is not worth shrinking.
const SMALL: usize = 4096;

impl Requests {
    /// Puts a slot that is below the limit at the head of the list.
    #[cold]
    pub(super) fn find_vacancy(&mut self) {
        while self.vacant >= self.limit && self.vacant != END {
            self.set_aside_first();
        }
        while self.vacant == END {
            if self.limit as usize == self.slots.len() {
                self.add_slot();
            }
            self.limit += 1;
            self.relist(self.limit - 1);
        }
    }

    fn set_aside_first(&mut self) {
        let first = &mut self.slots[self.vacant as usize];
        self.vacant = std::mem::replace(&mut first.next_vacant, SET_ASIDE);
    }

    fn relist(&mut self, index: u32) {
        let next = &mut self.slots[index as usize].next_vacant;
        if *next == SET_ASIDE {
            *next = std::mem::replace(&mut self.vacant, index);
        }
    }

    fn add_slot(&mut self) {
        assert!(self.limit < SET_ASIDE, "memory runs out first");
        self.slots.push(Request {
            id: RequestId { index: self.limit, generation: self.first_generation },
            is_pending: false,
            context: Context::USER,
            until: Until::Sent,
            holds: 0,
            awaits: Awaits::Nothing,
            buffer: Convertor::EMPTY,
            status: Status::plain(Peer::ANY, 0),
            extras: Box::default(),
            next_vacant: SET_ASIDE,
            has_failed: false,
            is_queued: false,
            is_watched: false,
        });
    }

    /// Whether [`shrink`](Self::shrink) is likely to help, judged by a sample of the slots.
    pub fn is_oversized(&self) -> bool {
        let sample = || self.slots.iter().step_by(self.slots.len() / 16);
        self.slots.len() > SMALL
            && sample().filter(|slot| slot.is_pending).count() <= 2
            && (self.limit as usize > SMALL || self.slots.last().is_some_and(|it| !it.is_pending))
    }

    /// Frees the vacant slots at the top, and keeps new requests near the bottom.
    pub fn shrink(&mut self) {
        while self.vacant != END {
            self.set_aside_first();
        }
        while let Some(slot) = self.slots.pop_if(|slot| slot.next_vacant == SET_ASIDE) {
            self.first_generation = self.first_generation.max(slot.id.generation);
        }
        self.slots.shrink_to_fit();
        self.retiring.shrink_to_fit();
        self.finished.shrink_to_fit();
        // The list is empty, so each new request raises this as far as it must.
        self.limit = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(requests: &mut Requests) -> RequestId {
        requests.start(Peer::ANY, Convertor::EMPTY).0
    }

    fn end(requests: &mut Requests, id: RequestId) {
        requests.complete(id);
        assert!(requests.take(id).is_some());
    }

    #[test]
    fn a_request_that_is_started_over_and_over_does_not_pin_the_top_of_the_table() {
        let mut requests = Requests::default();
        let peak = Vec::from_iter((0..10 * SMALL).map(|_| start(&mut requests)));
        assert!(!requests.is_oversized());
        peak.iter().for_each(|&id| end(&mut requests, id));
        let mut steady = start(&mut requests);
        for _ in 0..2 {
            assert!(requests.is_oversized());
            requests.shrink();
            assert!(!requests.is_oversized() && requests.is_pending(steady));
            end(&mut requests, steady);
            steady = start(&mut requests);
        }
        assert_eq!(requests.slots.len(), 1);

        (0..10 * SMALL).for_each(|_| _ = start(&mut requests));
        assert!(peak.iter().all(|&id| !requests.exists(id)), "an old id came back to life");
    }
}
