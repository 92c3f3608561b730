//! An endpoint's rails, and which of them are worth polling.
//!
//! A rail with no link is never polled. A spinning waiter polls only the *near* rails, those not
//! much slower than the quickest in use, so that a system call on one does not delay another. A
//! rail that only stands by is polled now and then.

use std::time::Duration;

use byway_btl::{
    Attributes, Btl, Card, Error, Link, MIN_EAGER_LIMIT, Posted, Sendi, Source, Token, Urgency,
};

use super::{Lane, MAX_RAILS, RailIndex, Registry, Standing, Terms};
use crate::RailCounters;

/// A rail is near if its latency is within this factor of the best.
const NEAR: u32 = 8;

pub struct Rail<B> {
    pub btl: B,
    pub counters: RailCounters,
    /// Its links that are active, and those that stand by or are on trial.
    links: usize,
    standbys: usize,
}

impl<B: Btl> Rail<B> {
    /// Sends one fragment with as much of `data` as fits, and moves `data` past that. `None` means
    /// busy. The second value says that the BTL took the bytes with no descriptor.
    ///
    /// # Safety
    /// If the send is pending, the data must stay readable until `token` completes.
    pub unsafe fn send(
        &mut self,
        lane: &Lane,
        header: &[u8],
        data: &mut Source,
        token: Token,
        urgency: Urgency,
    ) -> Option<(Posted, bool)> {
        let len = data.len();
        let descriptor = if len > lane.eager_limit {
            self.btl.prepare_src(lane.link, header, data)?
        } else {
            match self.btl.sendi(lane.link, header, data, urgency) {
                Sendi::Sent => {
                    self.count(header.len(), len);
                    return Some((Posted::Done, true));
                }
                Sendi::Prepared(descriptor) => descriptor,
                Sendi::Busy => return None,
            }
        };
        self.count(header.len(), descriptor.len);
        // SAFETY: the descriptor was just made, and the caller keeps the data.
        Some((unsafe { self.btl.send(lane.link, descriptor, token, urgency) }, false))
    }

    /// Sends one fragment, and keeps no hold on its short payload. `None` means busy.
    pub fn send_copy(
        &mut self,
        link: Link,
        header: &[u8],
        payload: &[u8],
        urgency: Urgency,
    ) -> Option<()> {
        // `sendi` might prepare a payload in place, so it is tried only when there is none.
        let mut nothing = Source::EMPTY;
        let descriptor = if payload.is_empty() {
            match self.btl.sendi(link, header, &mut nothing, urgency) {
                Sendi::Sent => None,
                Sendi::Prepared(descriptor) => Some(descriptor),
                Sendi::Busy => return None,
            }
        } else {
            let (descriptor, room) = self.btl.alloc(link, header, payload.len())?;
            room.copy_from_slice(payload);
            Some(descriptor)
        };
        if let Some(descriptor) = descriptor {
            // SAFETY: the descriptor was just made, and none of our memory is in it.
            let _done = unsafe { self.btl.send(link, descriptor, Token(0), urgency) };
        }
        self.count(header.len(), payload.len());
        Some(())
    }

    #[inline(always)]
    pub fn count(&mut self, header: usize, payload: usize) {
        self.counters.header_bytes += header as u64;
        self.counters.fragments += 1;
        self.counters.fragment_bytes += payload as u64;
    }
}

pub struct Rails<B> {
    pub all: Vec<Rail<B>>,
    /// The rails that have links, quickest first.
    linked: Vec<RailIndex>,
    /// How many of those are near.
    near: usize,
    /// The rails whose links all stand by.
    standing_by: Vec<RailIndex>,
    pub registry: Registry,
    /// The bytes that are pinned for single operations.
    pub pinned: usize,
}

impl<B: Btl> Rails<B> {
    pub fn new(btls: Vec<B>) -> Result<Self, crate::Error> {
        if btls.len() > MAX_RAILS {
            return Err(crate::Error::Misuse("an endpoint can have at most 32 transports"));
        }
        if btls.iter().any(|btl| btl.attributes().eager_limit < MIN_EAGER_LIMIT) {
            return Err(crate::Error::Misuse(
                "a transport's eager limit is below the least allowed",
            ));
        }
        let rail = |btl: B| {
            let counters =
                RailCounters { name: btl.attributes().name.clone(), ..Default::default() };
            Rail { btl, counters, links: 0, standbys: 0 }
        };
        let (all, registry) = (btls.into_iter().map(rail).collect(), Registry::default());
        Ok(Self { all, linked: Vec::new(), near: 0, standing_by: Vec::new(), registry, pinned: 0 })
    }

    /// Every rail's index and BTL.
    pub fn btls(&self) -> impl Iterator<Item = (RailIndex, &B)> {
        (0..).map(RailIndex).zip(self.all.iter().map(|rail| &rail.btl))
    }

    pub fn attributes(&self, rail: RailIndex) -> &Attributes {
        self[rail].btl.attributes()
    }

    /// Calls `visit` on every rail that has a link.
    #[inline(always)]
    pub fn each_linked(&mut self, mut visit: impl FnMut(RailIndex, &mut B)) {
        for &rail in &self.linked {
            visit(rail, &mut self.all[rail.0 as usize].btl);
        }
    }

    /// Calls `visit` on every near rail.
    #[inline(always)]
    pub fn each_near(&mut self, mut visit: impl FnMut(RailIndex, &mut B)) {
        for &rail in self.linked.iter().take(self.near) {
            visit(rail, &mut self.all[rail.0 as usize].btl);
        }
    }

    /// Calls `visit` on every rail that only stands by.
    pub fn each_standby(&mut self, mut visit: impl FnMut(RailIndex, &mut B)) {
        for &rail in &self.standing_by {
            visit(rail, &mut self.all[rail.0 as usize].btl);
        }
    }

    /// Gives a lane that has no link this end of a new one.
    pub fn offer(&mut self, lane: &mut Lane, terms: Terms, new: Standing) -> Result<Card, Error> {
        let btl = &mut self[lane.rail].btl;
        let (link, card) = btl.offer(terms.contact)?;
        btl.set_patience(link, terms.patience);
        lane.link = link;
        self.set_standing(lane, new);
        Ok(card)
    }

    /// Ends a lane's link if it has one, and takes it to its next even epoch.
    pub fn disconnect(&mut self, lane: &mut Lane) {
        if lane.standing != Standing::Lost {
            self[lane.rail].btl.disconnect(lane.link);
            self.set_standing(lane, Standing::Lost);
        }
        lane.epoch = (lane.epoch | 1).wrapping_add(1);
    }

    pub fn set_standing(&mut self, lane: &mut Lane, new: Standing) {
        let (old, rail) = (std::mem::replace(&mut lane.standing, new), &mut self[lane.rail]);
        if old != new {
            for (standing, change) in [(old, -1), (new, 1)] {
                let count = match standing {
                    Standing::Active => &mut rail.links,
                    Standing::Standby | Standing::Trial => &mut rail.standbys,
                    Standing::Lost => continue,
                };
                *count = count.wrapping_add_signed(change);
            }
            lane.rdma = rail.btl.attributes().rdma.filter(|_| new == Standing::Active);
            self.rank();
        }
    }

    fn rank(&mut self) {
        let all = &self.all;
        let latency = |rail: &RailIndex| all[rail.0 as usize].btl.attributes().latency;
        let those = |wanted: fn(&Rail<B>) -> bool| {
            (0..).zip(all).filter(|(_, it)| wanted(it)).map(|(i, _)| RailIndex(i)).collect()
        };
        self.linked = those(|rail| rail.links > 0);
        self.standing_by = those(|rail| rail.links == 0 && rail.standbys > 0);
        self.linked.sort_by_key(latency);
        // The endpoint's link to itself is quick, but says nothing of where its traffic is.
        let is_outward =
            |rail: &&RailIndex| !super::wireup::reaches_self(&all[rail.0 as usize].btl);
        let best = self.linked.iter().find(is_outward).map_or(Duration::MAX, latency);
        self.near = self.linked.partition_point(|rail| latency(rail) <= best.saturating_mul(NEAR));
    }
}

impl<B> std::ops::Index<RailIndex> for Rails<B> {
    type Output = Rail<B>;

    #[inline(always)]
    fn index(&self, rail: RailIndex) -> &Rail<B> {
        &self.all[rail.0 as usize]
    }
}

impl<B> std::ops::IndexMut<RailIndex> for Rails<B> {
    #[inline(always)]
    fn index_mut(&mut self, rail: RailIndex) -> &mut Rail<B> {
        &mut self.all[rail.0 as usize]
    }
}
