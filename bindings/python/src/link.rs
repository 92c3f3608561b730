//! The endpoint behind every Python object that came from it, and its names for peers.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use byway::{Error, Rank, SharedEndpoint, Transports};
use byway_process::Origin;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::error::{misuse, out_of_range, translate};

pub type Core<'a> = byway_pml::Core<'a, Transports>;

/// An endpoint, which stays open while anything has a link to it.
pub struct Link {
    pub endpoint: SharedEndpoint,
    /// The ranks of its job, if it has joined one.
    pub world: Option<byway::Group>,
    /// Read while a use of its windows starts, which closing one of them waits for.
    pub starting: RwLock<()>,
    /// No other endpoint of this process has the same.
    serial: u64,
    origin: Origin,
}

impl Link {
    pub fn new(endpoint: byway::Endpoint, world: Option<byway::Group>) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let (serial, origin) = (SERIALS.fetch_add(1, Ordering::Relaxed), Origin::here());
        Arc::new(Self {
            endpoint: endpoint.share(),
            world,
            starting: RwLock::new(()),
            serial,
            origin,
        })
    }

    #[inline(always)]
    pub fn worker(&self) -> &byway_pml::Worker<Transports> {
        // SAFETY: only an operation's request takes its outcome or ends it, and Python has no fences.
        unsafe { self.endpoint.worker() }
    }

    /// Fails in a forked child, which may find a lock held by a thread that it does not have.
    pub fn check_origin(&self) -> PyResult<()> {
        if self.origin.is_here() { Ok(()) } else { Err(translate(Error::Forked)) }
    }

    /// The peer that a `Peer` or a rank stands for.
    #[inline]
    pub fn peer_of(&self, peer: &Bound<'_, PyAny>) -> PyResult<byway::Peer> {
        if let Ok(peer) = peer.cast_exact::<Peer>() {
            let &Peer { peer, endpoint } = peer.get();
            let is_ours = endpoint == self.serial;
            return is_ours.then_some(peer).ok_or_else(|| misuse("the peer is another endpoint's"));
        }
        match (&self.world, peer.extract::<i64>()) {
            (Some(world), Ok(rank)) => world.peer(rank_of(rank)?).map_err(translate),
            _ => Err(PyTypeError::new_err(format!(
                "expected a Peer from add_peer or connect, or a rank of a Job, and not `{}`",
                peer.get_type().name()?
            ))),
        }
    }

    pub fn peer(&self, peer: byway::Peer) -> Peer {
        Peer { peer, endpoint: self.serial }
    }

    #[inline]
    pub fn status(&self, status: byway::Status) -> Status {
        let byway::Status { source, tag, len, data, .. } = status;
        Status { source: self.peer(source), tag: tag.0, nbytes: len, user_data: data }
    }

    pub fn event(&self, event: byway::Event) -> Event {
        let (kind, peer, error, missed) = match event {
            byway::Event::Joined(peer) => ("joined", Some(peer), None, 0),
            byway::Event::Left(peer, why) => ("left", Some(peer), Some(self.raise(why)), 0),
            byway::Event::Discarded(peer) => ("discarded", Some(peer), None, 0),
            byway::Event::Missed(count) => ("missed", None, None, count),
            _ => ("missed", None, None, 1),
        };
        let error = error.map(|error| Python::attach(|py| error.into_value(py).into_any()));
        Event { kind, peer: peer.map(|peer| self.peer(peer)), error, missed }
    }

    /// The exception for an error, with the peer or the message that it concerns.
    #[cold]
    pub fn raise(&self, error: Error) -> PyErr {
        let exception = translate(error.clone());
        let described = Python::attach(|py| match (error.gone_peer(), error) {
            (Some(peer), _) | (_, Error::InDoubt(peer) | Error::Uncertain(peer)) => {
                exception.value(py).setattr("peer", self.peer(peer))
            }
            (_, Error::Truncated { status, .. }) => {
                exception.value(py).setattr("status", self.status(status))
            }
            _ => Ok(()),
        });
        described.err().unwrap_or(exception)
    }
}

#[inline]
pub fn rank_of(rank: i64) -> PyResult<Rank> {
    u32::try_from(rank).map(Rank).map_err(|_| out_of_range(format!("there is no rank {rank}")))
}

/// An endpoint's name for another. It can be compared and hashed, and means nothing to any other endpoint.
#[pyclass(frozen, eq, hash, module = "byway")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub struct Peer {
    peer: byway::Peer,
    endpoint: u64,
}

#[pymethods]
impl Peer {
    fn __repr__(&self) -> String {
        format!("<byway {}>", self.peer)
    }
}

/// What a message says besides its bytes.
#[pyclass(frozen, get_all, module = "byway")]
pub struct Status {
    /// Its sender.
    source: Peer,
    /// Its tag.
    tag: u64,
    /// Its length in bytes.
    nbytes: usize,
    /// The 64 bits that the sender added, if any.
    user_data: Option<u64>,
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        format!("<byway.Status: {} bytes from {}, tag {}>", self.nbytes, self.source.peer, self.tag)
    }
}

/// A change in who is connected.
#[pyclass(frozen, get_all, module = "byway")]
pub struct Event {
    /// "joined", "left", "discarded" (the unread messages of a client that left) or "missed".
    kind: &'static str,
    /// Whom it concerns.
    peer: Option<Peer>,
    /// Why the peer left.
    error: Option<Py<PyAny>>,
    /// How many events went unread for too long, and were dropped.
    missed: u64,
}

#[pymethods]
impl Event {
    fn __repr__(&self) -> String {
        let subject = self.peer.map_or(self.missed.to_string(), |it| it.peer.to_string());
        format!("<byway.Event: {subject} {}>", self.kind)
    }
}
