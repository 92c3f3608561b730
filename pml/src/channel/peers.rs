//! The peers that an endpoint knows. Knowing one costs a slot, and a channel is made on first use.

use std::sync::atomic::{AtomicU32, Ordering};

use byway_btl::PeerIndex;
use byway_btl::control::{Address, Incarnation};
use foldhash::HashMap;

use super::Channel;
use crate::types::{Error, Peer};

/// How a peer can be called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Whereabouts {
    /// It cannot, since it called us and was never added.
    Unknown,
    /// The resolver can fetch its address, by this number.
    Listed(u32),
    At(Address),
}

/// Asks for the address of a listed peer, by its number. It returns at once, and the answer is given
/// to [`Channels::resolved`](super::Channels::resolved) later.
pub type Resolver = Box<dyn FnMut(Peer, u32) + Send>;

/// What is known of a peer whether or not it is connected.
pub struct Known {
    pub incarnation: Incarnation,
    pub whereabouts: Whereabouts,
    /// How the last channel ended. It stands until the peer is added again or calls us.
    pub failure: Option<Box<Error>>,
    /// How the last channel that the peer answered ended. A receive that matches an RTS from that
    /// closed channel fails with this error.
    pub ending: Option<Box<Error>>,
}

struct Slot {
    peer: Peer,
    channel: Option<Box<Channel>>,
    known: Option<Known>,
}

pub struct Peers {
    slots: Vec<Slot>,
    vacant: Vec<PeerIndex>,
    by_incarnation: HashMap<Incarnation, Peer>,
    first_generation: u32,
    pub resolver: Option<Resolver>,
    /// Peers that call us stay known after they have left.
    pub keeps_guests: bool,
}

impl Peers {
    /// A table whose peers are unknown to the process's other tables.
    pub fn new() -> Self {
        // It starts at 1, so that a C program's peer which was left as zero is nobody.
        static TABLES: AtomicU32 = AtomicU32::new(1);
        // Multiples of the golden ratio lie far apart, however many there are.
        let first_generation = TABLES.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9e37_79b9);
        // A simulation must run the same each time.
        let first_generation = if cfg!(test) { 0 } else { first_generation };
        let (slots, vacant, by_incarnation) = Default::default();
        Self {
            slots,
            vacant,
            by_incarnation,
            first_generation,
            resolver: None,
            keeps_guests: false,
        }
    }

    /// The peer of this incarnation, which is made known if it was not. Its failure is forgotten.
    pub fn enrol(&mut self, incarnation: Incarnation, whereabouts: Option<Whereabouts>) -> Peer {
        let peer = *self.by_incarnation.entry(incarnation).or_insert_with(|| {
            let vacant = self.vacant.pop().map(|index| self.slots[index.0 as usize].peer);
            vacant.unwrap_or_else(|| {
                let peer = Peer::new(self.slots.len() as u32, self.first_generation);
                self.slots.push(Slot { peer, channel: None, known: None });
                peer
            })
        });
        let new =
            Known { incarnation, whereabouts: Whereabouts::Unknown, failure: None, ending: None };
        let known = self.slots[peer.index().0 as usize].known.get_or_insert(new);
        (known.whereabouts, known.failure) = (whereabouts.unwrap_or(known.whereabouts), None);
        peer
    }

    /// Frees the slot of a peer that has no channel.
    pub fn forget(&mut self, peer: Peer) {
        let Some(slot) = self.slot(peer) else { return };
        let Some(known) = slot.known.take() else { return };
        slot.peer = peer.successor();
        self.by_incarnation.remove(&known.incarnation);
        self.vacant.push(peer.index());
    }

    pub fn find(&self, incarnation: Incarnation) -> Option<Peer> {
        self.by_incarnation.get(&incarnation).copied()
    }

    pub fn is_guest(&mut self, peer: Peer) -> bool {
        !self.keeps_guests
            && self.known(peer).is_ok_and(|it| it.whereabouts == Whereabouts::Unknown)
    }

    #[inline(always)]
    fn slot(&mut self, peer: Peer) -> Option<&mut Slot> {
        self.slots.get_mut(peer.index().0 as usize).filter(|slot| slot.peer == peer)
    }

    pub fn known(&mut self, peer: Peer) -> Result<&mut Known, Error> {
        self.slot(peer).and_then(|slot| slot.known.as_mut()).ok_or(Error::UnknownPeer(peer))
    }

    #[inline(always)]
    pub fn channel(&mut self, peer: Peer) -> Option<&mut Channel> {
        self.slot(peer)?.channel.as_deref_mut()
    }

    #[inline(always)]
    pub fn channel_at(&mut self, index: PeerIndex) -> Option<&mut Channel> {
        self.slots.get_mut(index.0 as usize)?.channel.as_deref_mut()
    }

    pub fn take(&mut self, peer: Peer) -> Option<Box<Channel>> {
        self.slot(peer)?.channel.take()
    }

    pub fn put(&mut self, channel: Box<Channel>) -> &mut Channel {
        self.slots[channel.peer.index().0 as usize].channel.insert(channel)
    }

    pub fn channels(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.slots.iter_mut().filter_map(|slot| slot.channel.as_deref_mut())
    }

    /// Every peer that has a channel.
    pub fn connected(&self) -> impl Iterator<Item = Peer> {
        self.slots.iter().filter(|slot| slot.channel.is_some()).map(|slot| slot.peer)
    }
}
