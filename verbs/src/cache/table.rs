//! The registrations that count against one locked-memory limit, by address and by last use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::admission::Candidates;
use super::tenant::{Request, Tenant, includes, overlap, pages};
use super::{Pieces, Region};
use crate::Access;

/// A card's table of regions is finite too.
const MAX_ENTRIES: usize = 4096;

/// Entries of a class are shorter than 2 to its power, which bounds how far below an address one
/// that reaches it can start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    class: u32,
    start: usize,
    serial: u64,
}

struct Entry {
    tenant: u64,
    bytes: Range<usize>,
    access: Access,
    pieces: Pieces,
    region: Region,
    used: u64,
    /// Its place in [`Table::by_age`]. A hit leaves that for an eviction to correct.
    filed: u64,
}

#[derive(Default)]
pub(super) struct Table {
    entries: BTreeMap<Key, Entry>,
    by_age: BTreeMap<u64, Key>,
    /// A bit for each class that has had an entry.
    classes: u64,
    pinned: usize,
    /// Ticks at each use.
    clock: u64,
    candidates: Candidates,
}

impl Table {
    /// Whether it has an entry that would serve.
    pub fn covers(&self, request: &Request<'_>) -> bool {
        self.covering(request).any(|(_, entry)| suits(entry.access, request.access))
    }

    /// An entry that would serve, with its region and its pieces.
    pub fn find(&self, request: &Request<'_>) -> Option<(Key, Region, Pieces)> {
        let (key, entry) =
            self.covering(request).find(|(_, entry)| suits(entry.access, request.access))?;
        Some((key, Arc::clone(&entry.region), Arc::clone(&entry.pieces)))
    }

    /// Notes a use of an entry, and says whether it is still there.
    pub fn touch(&mut self, key: Key) -> bool {
        self.clock += 1;
        self.entries.get_mut(&key).map(|entry| entry.used = self.clock).is_some()
    }

    /// Whether there is room for the memory, or it has earned another entry's place.
    pub fn admits(&mut self, request: &Request<'_>) -> bool {
        // It can expect to take the place of the entries within it.
        let freed: usize = self.within(request).map(|(_, entry)| pages(&entry.bytes).len()).sum();
        let fits = self.pinned - freed + request.pages().len() <= request.tenant.limit;
        if fits && (freed > 0 || self.entries.len() < MAX_ENTRIES) {
            return true;
        }
        let Some(victim) = self.oldest_idle() else { return false };
        let name = (request.tenant.id, request.bytes.start);
        self.candidates.outbids(name, self.entries[&victim].used, self.clock)
    }

    /// Evicts until the memory fits, and says whether it does.
    pub fn make_room(&mut self, request: &Request<'_>, retired: &mut Vec<Region>) -> bool {
        // A new registration may gain the right to write, so it replaces those that differ by that.
        self.supersede(&Request { access: request.widest(), ..request.clone() }, retired);
        while !self.has_room(request) && self.evict(retired) {}
        self.has_room(request)
    }

    /// Adds an entry, unless other threads have taken the room.
    pub fn insert(
        &mut self,
        request: &Request<'_>,
        pieces: Pieces,
        region: Region,
        retired: &mut Vec<Region>,
    ) {
        self.supersede(request, retired);
        if !self.has_room(request) {
            return;
        }
        self.clock += 1;
        let (now, pages) = (self.clock, request.pages());
        let key = Key { class: pages.len().ilog2() + 1, start: pages.start, serial: now };
        let (tenant, bytes, access) = (request.tenant.id, request.bytes.clone(), request.access);
        self.candidates.forget((tenant, bytes.start));
        let entry = Entry { tenant, bytes, access, pieces, region, used: now, filed: now };
        self.entries.insert(key, entry);
        self.by_age.insert(now, key);
        self.classes |= 1 << key.class;
        self.pinned += pages.len();
    }

    /// Retires every entry that has any of these pages.
    pub fn invalidate(&mut self, pages: &Range<usize>, retired: &mut Vec<Region>) {
        let keys = self.overlapping(pages).map(|(key, _)| key).collect();
        self.retire(keys, retired);
    }

    /// Retires the idle entry that was used longest ago, and says whether there was one.
    pub fn evict(&mut self, retired: &mut Vec<Region>) -> bool {
        self.oldest_idle().map(|key| self.retire(vec![key], retired)).is_some()
    }

    /// Retires a domain's entries, and says whether the table is then empty.
    pub fn dismiss(&mut self, tenant: &Tenant, retired: &mut Vec<Region>) -> bool {
        let own = self.entries.iter().filter(|(_, entry)| entry.tenant == tenant.id);
        self.retire(own.map(|(&key, _)| key).collect(), retired);
        self.entries.is_empty()
    }

    /// Retires the entries that would serve nothing which this registration does not.
    fn supersede(&mut self, request: &Request<'_>, retired: &mut Vec<Region>) {
        let needless = self.within(request).filter(|(_, it)| suits(request.access, it.access));
        self.retire(needless.map(|(key, _)| key).collect(), retired);
    }

    fn retire(&mut self, keys: Vec<Key>, retired: &mut Vec<Region>) {
        for entry in keys.iter().filter_map(|key| self.entries.remove(key)) {
            self.by_age.remove(&entry.filed);
            self.pinned -= pages(&entry.bytes).len();
            retired.push(entry.region);
        }
    }

    fn has_room(&self, request: &Request<'_>) -> bool {
        self.entries.len() < MAX_ENTRIES
            && self.pinned + request.pages().len() <= request.tenant.limit
    }

    fn oldest_idle(&mut self) -> Option<Key> {
        let mut from = 0;
        loop {
            let (&filed, &key) = self.by_age.range(from..).next()?;
            let entry = self.entries.get_mut(&key)?;
            if entry.used != filed {
                entry.filed = entry.used;
                self.by_age.remove(&filed);
                self.by_age.insert(entry.used, key);
            } else if Arc::strong_count(&entry.region) == 1 {
                return Some(key);
            }
            from = filed + 1;
        }
    }

    fn covering(&self, request: &Request<'_>) -> impl Iterator<Item = (Key, &Entry)> {
        let first = request.bytes.start..request.bytes.start + 1;
        self.overlapping(&first).filter(|(_, entry)| {
            entry.tenant == request.tenant.id && includes(&entry.bytes, &request.bytes)
        })
    }

    fn within(&self, request: &Request<'_>) -> impl Iterator<Item = (Key, &Entry)> {
        self.overlapping(&request.bytes).filter(|(_, entry)| {
            entry.tenant == request.tenant.id && includes(&request.bytes, &entry.bytes)
        })
    }

    /// The entries whose pages have any of these bytes.
    fn overlapping<'a>(
        &'a self,
        bytes: &Range<usize>,
    ) -> impl Iterator<Item = (Key, &'a Entry)> + use<'a> {
        let Range { start, end } = *bytes;
        let (lowest, highest) = (self.classes.trailing_zeros(), self.classes.leading_zeros());
        let classes = (lowest..u64::BITS - highest).filter(|class| self.classes >> class & 1 == 1);
        let near = classes.flat_map(move |class| {
            let key = |start| Key { class, start, serial: 0 };
            self.entries.range(key(start.saturating_sub(1 << class))..key(end.max(start)))
        });
        near.map(|(&key, entry)| (key, entry))
            .filter(move |(_, entry)| overlap(&pages(&entry.bytes), &(start..end)))
    }
}

/// Whether a registration that `has` these rights will do for a lease that `wants` those.
fn suits(has: Access, wants: Access) -> bool {
    // A device that may write faults pages in for writing, and they may be read-only by now.
    let exact = match has.contains(Access::ON_DEMAND) {
        true => Access::RELAXED_ORDERING | Access::LOCAL_WRITE,
        false => Access::RELAXED_ORDERING,
    };
    has.contains(wants) && has & exact == wants & exact
}
