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

impl Store {
    /// Takes back the vector of a long copy, and gives its capacity.
    #[cold]
    fn recycle(&mut self, bytes: Vec<u8>) -> usize {
        let capacity = bytes.capacity();
        self.pool.recycle(bytes);
        capacity
    }
}

/// The longest fragment that is kept in the queue itself. It makes an entry one cache line.
const SHORT: usize = 54;

/// In place of a lane: the link that carried the fragment is lost.
const STRANDED: u8 = u8::MAX;

/// A header and then its payload.
enum Bytes {
    Short(u8, [u8; SHORT]),
    Long(Vec<u8>),
}

impl Bytes {
    /// Becomes a copy in a vector from the pool, and gives that vector's capacity.
    #[inline(never)]
    fn make_long(&mut self, pool: &mut Pool, header: &[u8], payload: Source) -> usize {
        let bytes = pool.pack(header, payload);
        let capacity = bytes.capacity();
        *self = Self::Long(bytes);
        capacity
    }
}

pub struct Kept {
    bytes: Bytes,
    header_len: u8,
    /// The lane that carried it last, or [`STRANDED`].
    pub lane: u8,
}

impl Kept {
    pub fn header_and_payload(&self) -> (&[u8], &[u8]) {
        let bytes = match &self.bytes {
            Bytes::Short(len, bytes) => &bytes[..usize::from(*len)],
            Bytes::Long(bytes) => bytes,
        };
        bytes.split_at(self.header_len.into())
    }
}

pub struct RetransmitQueue {
    kept: VecDeque<Kept>,
    /// The sequence number of the oldest.
    first: u32,
    size: usize,
    /// How many of the oldest must be acknowledged before we ask again.
    asked: usize,
    /// How many of the oldest are known not to be stranded.
    searched: usize,
}

impl RetransmitQueue {
    pub fn starting_at(first: u32) -> Self {
        Self { kept: VecDeque::new(), first, size: 0, asked: 0, searched: 0 }
    }

    #[inline]
    pub fn has_room(&self, store: &Store) -> bool {
        let Bounds { per_peer, total, floor } = store.bounds;
        self.size < floor || (self.size < per_peer && store.used < total)
    }

    /// Acknowledgements must get past the bound, or two full ends would wait for each other. An
    /// honest peer's own bound keeps them far below this.
    pub fn has_room_for_ack(&self, store: &Store) -> bool {
        self.size < 2 * store.bounds.per_peer.max(1 << 20)
    }

    /// Whether to ask for an acknowledgement. That starts early, so that a stream never stops.
    #[inline]
    pub fn should_ask(&self, store: &Store) -> bool {
        self.asked == 0 && 2 * self.size >= store.bounds.floor
    }

    /// Notes that the newest fragment asked for an acknowledgement.
    pub fn mark_asked(&mut self) {
        self.asked = self.kept.len();
    }

    /// Copies the fragment that has just left on `lane`.
    #[inline(never)]
    pub fn keep(&mut self, store: &mut Store, lane: usize, header: &[u8], mut payload: Source) {
        let (len, header_len, lane) = (payload.len(), header.len() as u8, lane as u8);
        let (whole, mut size) = (header.len() + len, size_of::<Kept>());
        let bytes = Bytes::Short(whole as u8, [0; SHORT]);
        match &mut self.kept.push_back_mut(Kept { bytes, header_len, lane }).bytes {
            Bytes::Short(_, room) if whole <= SHORT => {
                let (front, rest) = room.split_at_mut(header.len());
                front.copy_from_slice(header);
                payload.pack(&mut rest[..len]);
            }
            bytes => size += bytes.make_long(&mut store.pool, header, payload),
        }
        self.size += size;
        store.used += size;
    }

    /// Frees what comes before `acknowledged`, which may be old news.
    #[inline]
    pub fn trim(&mut self, store: &mut Store, acknowledged: u32) {
        if let count @ 1.. = acknowledged.wrapping_sub(self.first).cast_signed() {
            self.free(store, self.kept.len().min(count as usize));
        }
    }

    pub fn clear(&mut self, store: &mut Store) {
        self.free(store, self.kept.len());
    }

    #[inline]
    fn free(&mut self, store: &mut Store, count: usize) {
        let mut size = count * size_of::<Kept>();
        for _ in 0..count {
            if let Some(Kept { bytes: Bytes::Long(bytes), .. }) = self.kept.pop_front() {
                size += store.recycle(bytes);
            }
        }
        self.size -= size;
        store.used -= size;
        self.first = self.first.wrapping_add(count as u32);
        self.asked = self.asked.saturating_sub(count);
        self.searched = self.searched.saturating_sub(count);
    }

    pub fn shrink(&mut self) {
        self.kept.shrink_to_fit();
    }

    /// The sequence number of the oldest copy, if there is any.
    pub fn oldest(&self) -> Option<u32> {
        self.kept.front().map(|_| self.first)
    }

    /// Marks what `lane` has carried as needing to be sent again.
    pub fn strand(&mut self, lane: usize) {
        let carried = self.kept.iter_mut().filter(|kept| usize::from(kept.lane) == lane);
        carried.for_each(|kept| kept.lane = STRANDED);
        self.searched = 0;
    }

    /// The oldest stranded copy.
    pub fn next_stranded(&mut self) -> Option<&mut Kept> {
        let is_on_its_way = |kept: &&Kept| kept.lane != STRANDED;
        self.searched += self.kept.range(self.searched..).take_while(is_on_its_way).count();
        self.kept.get_mut(self.searched)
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
            assert_eq!(copies.next_stranded().unwrap().header_and_payload(), fragment);
            let (used, next) = (store.used, copies.first.wrapping_add(1));
            copies.trim(&mut store, next.wrapping_sub(5));
            assert_eq!(store.used, used, "old news freed a copy");
            copies.trim(&mut store, next);
            assert!(used - store.used >= fragment.0.len() + fragment.1.len());
        }
        assert_eq!((store.used, copies.size), (0, 0));
    }
}
