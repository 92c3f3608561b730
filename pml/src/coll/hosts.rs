//! Which members of a group share a host's memory, as they learn in the group's introduction.

use byway_btl::Btl;
use foldhash::HashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::channel::{Channels, Rails};

/// What a member says of itself.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Seat {
    /// Members with the same reach each other through shared memory.
    host: u64,
    /// Its RDMA cards.
    rails: u64,
}

impl Seat {
    pub fn of<B: Btl>(channels: &Channels, rails: &Rails<B>) -> Self {
        let all = || rails.btls().map(|(_, btl)| btl.attributes());
        let alone = zerocopy::transmute!(channels.address().incarnation());
        Self {
            host: if all().any(|it| it.shares_memory) { channels.host() } else { alone },
            rails: all().filter(|it| it.is_network && it.rdma.is_some()).count() as u64,
        }
    }
}

#[derive(Default)]
pub enum Hosts {
    /// Each member has its own, or nothing is known yet.
    #[default]
    Apart,
    One,
    Several(Box<Map>),
}

/// The members of each host, where there are several hosts and some have several members.
pub struct Map {
    /// The ranks, host by host. The hosts are in the order of their first ranks.
    ranks: Vec<u32>,
    /// Where each host's ranks start, and where the last one's end.
    starts: Vec<u32>,
    host_of: Vec<u32>,
    /// How many members of a host take turns to lead it.
    pub leaders: usize,
    /// Each host has a range of ranks, so to combine within hosts first keeps their order.
    pub is_in_order: bool,
}

impl Hosts {
    pub fn new(seats: &[Seat]) -> Self {
        let mut numbers = HashMap::default();
        let host_of = Vec::from_iter(seats.iter().map(|seat| {
            let next = numbers.len() as u32;
            *numbers.entry(seat.host).or_insert(next)
        }));
        match numbers.len() {
            1 => return Self::One,
            count if count == seats.len() => return Self::Apart,
            _ => {}
        }
        let mut ranks = Vec::from_iter(0..seats.len() as u32);
        ranks.sort_by_key(|&rank| host_of[rank as usize]);
        let start = |host| ranks.partition_point(|&rank| host_of[rank as usize] < host) as u32;
        let starts = (0..=numbers.len() as u32).map(start).collect();
        let leaders = seats.iter().map(|seat| seat.rails as usize).min().unwrap_or(1).max(1);
        Self::Several(
            Map { is_in_order: ranks.is_sorted(), ranks, starts, host_of, leaders }.into(),
        )
    }

    /// The map by which a call goes within hosts and then across them, unless it treats all members alike.
    pub fn map(&self, is_ordered: bool) -> Option<&Map> {
        match self {
            Self::Several(map) if map.is_in_order || !is_ordered => Some(map),
            _ => None,
        }
    }
}

impl Map {
    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank] as usize
    }

    /// The ranks on a host, in order.
    pub fn ranks_on(&self, host: usize) -> &[u32] {
        &self.ranks[self.starts[host] as usize..self.starts[host + 1] as usize]
    }
}
