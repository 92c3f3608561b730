//! The peers that an endpoint knows. Knowing one costs a slot; a connection is made on first use.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};

use byway_btl::PeerIndex;
use byway_btl::control::{Address, Incarnation};
use foldhash::HashMap;

use crate::Error;
use crate::connection::Connection;
use crate::unwind::without_unwinding;

/// An endpoint's name for a peer. It means nothing to any other endpoint, and is never reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(u64);

impl Peer {
    /// In a pattern, any source. No slot has this index.
    pub(crate) const ANY: Self = Self(u64::MAX);

    /// What a forked child gets in place of a peer. No endpoint knows it.
    #[doc(hidden)]
    pub const NOBODY: Self = Self(u32::MAX as u64);

    /// A slot's index in the low half, and in the high half a number that counts its tenants.
    pub(crate) const fn new(index: u32, generation: u32) -> Self {
        Self((generation as u64) << 32 | index as u64)
    }

    #[inline(always)]
    pub(crate) fn index(self) -> PeerIndex {
        PeerIndex(self.0 as u32)
    }

    #[inline(always)]
    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Peer {
    /// In a job, the number is the peer's rank.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.index().0)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({}, generation {})", self.index().0, self.0 >> 32)
    }
}

/// How a peer can be called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Whereabouts {
    /// It cannot: it is a guest, which called us and was never added.
    Unknown,
    /// The directory has its address, under this number.
    Listed(u32),
    At(Address),
}

/// Gives the address with a number, or says why it cannot. It may take a moment.
pub type Directory = Box<dyn FnMut(u32) -> Result<Address, String> + Send>;

/// What is known of a peer whether or not it is connected.
pub struct Known {
    pub incarnation: Incarnation,
    pub whereabouts: Whereabouts,
    /// How the last connection ended. It stands until the peer is added again or calls us.
    pub failure: Option<Box<Error>>,
    /// How the last connection that it answered ended. That stands for its announcements, whose
    /// data no later connection can bring.
    pub ending: Option<Box<Error>>,
    /// How a connection ended with puts unflushed, until a flush has reported it.
    pub lost_puts: Option<Box<Error>>,
}

struct Slot {
    peer: Peer,
    connection: Option<Box<Connection>>,
    known: Option<Known>,
}

#[derive(Default)]
pub struct Peers {
    slots: Vec<Slot>,
    vacant: Vec<PeerIndex>,
    by_incarnation: HashMap<Incarnation, Peer>,
    pub directory: Option<Directory>,
    first_generation: u32,
}

impl Peers {
    /// A table whose peers are unknown to the process's other tables.
    pub fn distinct() -> Self {
        static TABLES: AtomicU32 = AtomicU32::new(0);
        // Multiples of the golden ratio lie far apart, however many there are.
        let first_generation = TABLES.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9e37_79b9);
        Self { first_generation, ..Self::default() }
    }

    /// The peer of this incarnation, which is made known if it was not.
    pub fn enrol(&mut self, incarnation: Incarnation) -> (Peer, &mut Known) {
        let peer = *self.by_incarnation.entry(incarnation).or_insert_with(|| {
            let vacant = self.vacant.pop().map(|index| self.slots[index.0 as usize].peer);
            vacant.unwrap_or_else(|| {
                let peer = Peer::new(self.slots.len() as u32, self.first_generation);
                self.slots.push(Slot { peer, connection: None, known: None });
                peer
            })
        });
        let known = &mut self.slots[peer.index().0 as usize].known;
        (
            peer,
            known.get_or_insert(Known {
                incarnation,
                whereabouts: Whereabouts::Unknown,
                failure: None,
                ending: None,
                lost_puts: None,
            }),
        )
    }

    /// Frees the slot of a peer that has no connection.
    pub fn forget(&mut self, peer: Peer) {
        let Some(slot) = self.slot(peer) else { return };
        let Some(known) = slot.known.take() else { return };
        slot.peer = Peer(peer.0.wrapping_add(1 << 32));
        self.by_incarnation.remove(&known.incarnation);
        self.vacant.push(peer.index());
    }

    pub fn find(&self, incarnation: Incarnation) -> Option<Peer> {
        self.by_incarnation.get(&incarnation).copied()
    }

    #[inline(always)]
    fn slot(&mut self, peer: Peer) -> Option<&mut Slot> {
        self.slots.get_mut(peer.index().0 as usize).filter(|slot| slot.peer == peer)
    }

    pub fn known(&mut self, peer: Peer) -> Result<&mut Known, Error> {
        self.slot(peer).and_then(|slot| slot.known.as_mut()).ok_or(Error::UnknownPeer(peer))
    }

    /// The address to call a peer at, which the first call fetches if it is listed.
    pub fn address(&mut self, peer: Peer) -> Result<Address, Error> {
        let Known { incarnation, whereabouts, .. } = *self.known(peer)?;
        let address = match (whereabouts, &mut self.directory) {
            (Whereabouts::At(address), _) => return Ok(address),
            (Whereabouts::Listed(number), Some(directory)) => {
                without_unwinding(|| directory(number))
            }
            _ => return Err(Error::UnknownPeer(peer)),
        };
        let address = address.and_then(|address| match address.incarnation() == incarnation {
            true => Ok(address),
            false => Err("the address that is listed for it is another's".into()),
        });
        let address = address.map_err(|cause| Error::Unreachable { peer, cause: cause.into() })?;
        self.known(peer)?.whereabouts = Whereabouts::At(address);
        Ok(address)
    }

    #[inline(always)]
    pub fn connection(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.slot(peer)?.connection.as_deref_mut()
    }

    #[inline(always)]
    pub fn connection_at(&mut self, index: PeerIndex) -> Option<&mut Connection> {
        self.slots.get_mut(index.0 as usize)?.connection.as_deref_mut()
    }

    /// Lifts a connection out, so that it can be worked on beside the rest of the engine.
    pub fn take(&mut self, index: PeerIndex) -> Option<Box<Connection>> {
        self.slots.get_mut(index.0 as usize)?.connection.take()
    }

    /// Puts a connection in its peer's slot.
    pub fn put(&mut self, connection: Box<Connection>) -> &mut Connection {
        self.slots[connection.peer.index().0 as usize].connection.insert(connection)
    }

    pub fn connections(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.iter_mut().filter_map(|slot| slot.connection.as_deref_mut())
    }

    /// Every peer that has a connection.
    pub fn connected(&self) -> impl Iterator<Item = Peer> {
        self.slots.iter().filter(|slot| slot.connection.is_some()).map(|slot| slot.peer)
    }
}
