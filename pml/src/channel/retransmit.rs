//! Copies of the fragments that a peer has not acknowledged, kept so that a lane can be lost.
//!
//! They lie in the order of their sequence numbers, with none missing. A channel that reaches
//! its bound stops sending until an acknowledgement frees some.

use std::collections::VecDeque;

use byway_btl::Source;

use crate::mem::Pool;

/// The memory that copies may take, in bytes. Each bound can be passed by one fragment.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// For one peer.
    pub per_peer: usize,
    /// For all together.
    pub total: usize,
    /// What a peer may have even when the total is reached, so that others cannot stop it.
    pub floor: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { per_peer: 16 << 20, total: 128 << 20, floor: 256 << 10 }
    }
}

/// What the copies of all channels share.
#[derive(Default)]
pub struct Store {
    pub bounds: Bounds,
    pub used: usize,
    pool: Pool,
}

/// The longest fragment that is kept in the queue itself. It makes an entry one cache line.
pub const SHORT: usize = 61;
/// In place of a length: the fragment is among the long ones.
const LONG: u8 = u8::MAX;
/// The short copies that the fast path can make between two looks at the bounds, in a ping-pong.
const BATCH: usize = 64;

/// In place of a lane: the link that carried the fragment is lost.
const STRANDED: u8 = u8::MAX;

#[derive(Clone, Copy)]
#[repr(C)]
struct Kept {
    /// A header and then its payload.
    bytes: [u8; SHORT],
    len: u8,
    header_len: u8,
    /// The lane that carried it last, or [`STRANDED`].
    lane: u8,
}

const BLANK: Kept = Kept { bytes: [0; SHORT], len: 0, header_len: 0, lane: 0 };

pub struct RetransmitQueue {
    /// A power of two of slots, or none. A copy lies at the low bits of its sequence number, and is
    /// written in place, which a `VecDeque` cannot do.
    ring: Box<[Kept]>,
    count: usize,
    /// While there are fewer copies than this, the fast path may add a short one. It is 0 while
    /// anything must go first.
    express: usize,
    /// The sequence number of the oldest.
    first: u32,
    /// The long fragments, each with its sequence number, and the memory that they take.
    long: VecDeque<(u32, Vec<u8>)>,
    long_size: usize,
    /// How many of the oldest must be acknowledged before we ask again.
    asked: usize,
    /// How many of the oldest are known not to be stranded.
    searched: usize,
}

impl RetransmitQueue {
    pub fn starting_at(first: u32) -> Self {
        let (ring, long) = Default::default();
        Self { ring, count: 0, express: 0, first, long, long_size: 0, asked: 0, searched: 0 }
    }

    /// The slot of the copy that has `older` ones before it.
    #[inline(always)]
    fn slot(&mut self, older: usize) -> &mut Kept {
        &mut self.ring[(self.first as usize + older) & (self.ring.len() - 1)]
    }

    /// Moves the copies to a ring that has room for `count`.
    #[cold]
    fn resize(&mut self, count: usize) {
        let slots = if count == 0 { 0 } else { count.next_power_of_two() };
        let mut ring = vec![BLANK; slots].into_boxed_slice();
        for older in 0..self.count {
            ring[(self.first as usize + older) % slots] = *self.slot(older);
        }
        self.ring = ring;
    }

    #[inline]
    fn size(&self) -> usize {
        self.count * size_of::<Kept>() + self.long_size
    }

    #[inline]
    pub fn has_room(&self, store: &Store) -> bool {
        let Bounds { per_peer, total, floor } = store.bounds;
        self.size() < floor || (self.size() < per_peer && store.used < total)
    }

    /// Acknowledgements must get past the bound, or two full ends would wait for each other. An
    /// honest peer's own bound keeps them far below this.
    pub fn has_room_for_ack(&self, store: &Store) -> bool {
        self.size() < 2 * store.bounds.per_peer.max(1 << 20)
    }

    /// Whether to ask for an acknowledgement. That starts early, so that a stream never stops.
    #[inline]
    pub fn should_ask(&self, store: &Store) -> bool {
        self.asked == 0 && 2 * self.size() >= store.bounds.floor
    }

    /// Notes that the newest fragment asked for an acknowledgement.
    pub fn mark_asked(&mut self) {
        self.asked = self.count;
    }

    /// Lets the fast path make short copies, until a bound or an acknowledgement needs a thought.
    pub fn open_express(&mut self, store: &Store) {
        let room = store.bounds.floor / if self.asked == 0 { 2 } else { 1 };
        if self.ring.len() < BATCH {
            self.resize(BATCH);
        }
        let most = room.saturating_sub(self.long_size) / size_of::<Kept>();
        self.express = most.min(self.ring.len());
    }

    pub fn close_express(&mut self) {
        self.express = 0;
    }

    /// Copies a fragment that is about to leave on `lane`, if the fast path may. If the fragment
    /// does not leave after all, the copy must be [taken back](Self::take_back).
    #[inline(always)]
    pub fn try_keep(
        &mut self,
        store: &mut Store,
        lane: usize,
        header: &[u8],
        payload: Source,
    ) -> bool {
        if payload.len() > SHORT - header.len() || self.count >= self.express {
            return false;
        }
        self.keep_short(store, lane, header, payload);
        true
    }

    #[cold]
    pub fn take_back(&mut self, store: &mut Store) {
        self.count -= 1;
        store.used -= size_of::<Kept>();
    }

    #[inline(always)]
    fn keep_short(&mut self, store: &mut Store, lane: usize, header: &[u8], mut payload: Source) {
        let len = header.len() + payload.len();
        let room = &mut self.push(store, lane, header, len as u8)[..len];
        let (front, rest) = room.split_at_mut(header.len());
        front.copy_from_slice(header);
        payload.pack(rest);
    }

    /// Takes the next slot, which must be free, and gives its room for a short fragment.
    #[inline(always)]
    fn push(&mut self, store: &mut Store, lane: usize, header: &[u8], len: u8) -> &mut [u8; SHORT] {
        store.used += size_of::<Kept>();
        self.count += 1;
        let kept = self.slot(self.count - 1);
        (kept.len, kept.header_len, kept.lane) = (len, header.len() as u8, lane as u8);
        &mut kept.bytes
    }

    /// Copies the fragment that has just left on `lane`.
    #[inline(never)]
    pub fn keep(&mut self, store: &mut Store, lane: usize, header: &[u8], payload: Source) {
        if self.count == self.ring.len() {
            self.resize(self.count + 1);
        }
        if header.len() + payload.len() <= SHORT {
            return self.keep_short(store, lane, header, payload);
        }
        let bytes = store.pool.pack(header, payload);
        self.long_size += bytes.capacity();
        store.used += bytes.capacity();
        self.long.push_back((self.first.wrapping_add(self.count as u32), bytes));
        self.push(store, lane, header, LONG);
        self.close_express();
    }

    /// Frees what comes before `acknowledged`, which may be old news.
    #[inline]
    pub fn trim(&mut self, store: &mut Store, acknowledged: u32) {
        if let count @ 1.. = acknowledged.wrapping_sub(self.first).cast_signed() {
            self.free(store, self.count.min(count as usize));
        }
    }

    pub fn clear(&mut self, store: &mut Store) {
        self.free(store, self.count);
    }

    fn free(&mut self, store: &mut Store, count: usize) {
        let (before, first) = (self.size(), self.first);
        self.count -= count;
        while let Some((_, bytes)) =
            self.long.pop_front_if(|(number, _)| (number.wrapping_sub(first) as usize) < count)
        {
            self.long_size -= bytes.capacity();
            store.pool.recycle(bytes);
        }
        store.used -= before - self.size();
        self.first = first.wrapping_add(count as u32);
        self.asked = self.asked.saturating_sub(count);
        self.searched = self.searched.saturating_sub(count);
    }

    pub fn shrink(&mut self) {
        self.close_express();
        self.resize(self.count);
        self.long.shrink_to_fit();
    }

    /// The sequence number of the oldest copy, if there is any.
    pub fn oldest(&self) -> Option<u32> {
        (self.count > 0).then_some(self.first)
    }

    /// Marks what `lane` has carried as needing to be sent again.
    pub fn strand(&mut self, lane: usize) {
        let carried = self.ring.iter_mut().filter(|kept| usize::from(kept.lane) == lane);
        carried.for_each(|kept| kept.lane = STRANDED);
        self.searched = 0;
    }

    /// The header and payload of the oldest stranded copy, and the place for the lane that takes it.
    pub fn next_stranded(&mut self) -> Option<([&[u8]; 2], &mut u8)> {
        let stranded = (self.searched..self.count).find(|&at| self.slot(at).lane == STRANDED);
        self.searched = stranded.unwrap_or(self.count);
        let index = (self.first as usize + stranded?) % self.ring.len();
        let Kept { bytes, len, header_len, lane } = &mut self.ring[index];
        let is_earlier =
            |(number, _): &(u32, _)| (number.wrapping_sub(self.first) as usize) < self.searched;
        let whole = match *len {
            LONG => &self.long[self.long.partition_point(is_earlier)].1,
            len => &bytes[..usize::from(len)],
        };
        Some((whole.split_at(usize::from(*header_len)).into(), lane))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_of_every_length_come_back_whole_and_are_accounted_for() {
        let (mut store, mut copies) =
            (Store::default(), RetransmitQueue::starting_at(u32::MAX - 9));
        let bytes: Vec<u8> = (0..=255).collect();
        let fragments: Vec<_> = [1, 24, SHORT, SHORT + 1, 128]
            .into_iter()
            .flat_map(|header| (0..=128).map(move |payload| (header, payload)))
            .map(|(header, payload)| (&bytes[..header], &bytes[128..][..payload]))
            .collect();
        for &(header, payload) in &fragments {
            copies.keep(&mut store, 0, header, payload.into());
        }
        copies.strand(0);
        for fragment in fragments {
            assert_eq!(copies.next_stranded().unwrap().0, [fragment.0, fragment.1]);
            let (used, next) = (store.used, copies.first.wrapping_add(1));
            copies.trim(&mut store, next.wrapping_sub(5));
            assert_eq!(store.used, used, "old news freed a copy");
            copies.trim(&mut store, next);
            assert!(used - store.used >= fragment.0.len() + fragment.1.len());
        }
        assert_eq!((store.used, copies.size()), (0, 0));
    }

    #[test]
    fn the_fast_path_copies_until_it_is_time_to_ask() {
        let (mut store, mut copies) = (Store::default(), RetransmitQueue::starting_at(0));
        let keep = |copies: &mut RetransmitQueue, store: &mut Store| {
            copies.try_keep(store, 0, &[1; 24], "8 bytes!".into())
        };
        assert!(!keep(&mut copies, &mut store), "it starts closed");
        while !copies.should_ask(&store) {
            copies.keep(&mut store, 0, &[1; 24], "8 bytes!".into());
            copies.open_express(&store);
            while keep(&mut copies, &mut store) {}
        }
        assert_eq!(store.used, store.bounds.floor / 2);
        copies.take_back(&mut store);
        assert!(!copies.should_ask(&store) && store.used == copies.size());
    }
}
