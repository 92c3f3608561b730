//! The engine: all of an endpoint's state, and the loop that moves it on.
//!
//! A BTL's poll borrows the BTL, so what arrives can only change [`State`]. Whatever must then be
//! sent, registered or torn down is noted as a *chore*, and done as soon as the poll returns.

pub(crate) mod closing;
mod lifecycle;
mod retire;
mod shrink;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use byway_btl::control::{
    Address, ConnectionManager, Incarnation, Listen, Reach, SILENCE_RANGE, Secret,
};
use byway_btl::{Armed, Btl, Link};
use slab::Slab;

pub use self::closing::Undelivered;
pub use self::lifecycle::Event;
use self::shrink::Lull;
use crate::bml::{Control, Rail, RailIndex, Rails, Store};
use crate::clock::now;
use crate::collective::Groups;
use crate::dispatch::Dispatch;
use crate::error::Violation;
use crate::inbound::Inbound;
use crate::matching::{Posted, Unexpected};
use crate::message::Line;
use crate::peer::Peers;
use crate::pool::Pool;
use crate::request::Requests;
use crate::transfer::Transfer;
use crate::unwind::without_unwinding;
use crate::window::{Attachment, Postponed, Windows};
use crate::{
    Arrival, CREDIT_RANGE, Counters, Error, KeyId, Peer, Protocols, RailCounters, RequestId,
    Result, Status,
};

/// The polls of the near rails between two of everything.
const SPINS_PER_ROUND: u32 = 128;
/// How often a busy engine does what is not urgent.
const TICK: Duration = Duration::from_millis(10);

/// What an engine needs to know besides its BTLs.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// What peers must know to connect.
    pub secret: Secret,
    /// Who it is, if its peers know that in advance. It must never have been used.
    pub incarnation: Option<Incarnation>,
    /// The bytes of eager messages that each peer may have stored here; see [`CREDIT_RANGE`].
    pub credit: u32,
    /// The bytes of unread messages that are kept for guests who have left.
    pub departed_limit: usize,
    /// How long a connection may take to make.
    pub connect_timeout: Duration,
    /// How long a peer's host may be silent: from 4 seconds to a day.
    pub silence_timeout: Duration,
}

/// Something that the sink saw, and cannot deal with itself.
pub enum Incident {
    Violation(Peer, Violation),
    /// A link came up, or went down for this reason.
    Link(Peer, RailIndex, Link, Option<byway_btl::Error>),
    /// The epochs of the peer's lanes have moved on.
    Epochs(Peer),
    /// A revoked key may have lost its last user.
    KeyIdle(KeyId),
    /// A peer's request for a lock is to be answered.
    Answer(Peer, RequestId),
}

/// Everything but the BTLs and the control channels.
#[derive(Default)]
pub struct State {
    pub peers: Peers,
    pub requests: Requests,
    pub posted: Posted,
    pub unexpected: Unexpected<Arrival>,
    /// At least the cost of the unexpected messages from peers that are forgotten.
    pub abandoned: usize,
    pub calls: Vec<Line>,
    pub transfers: Slab<Transfer>,
    pub windows: Windows,
    pub postponed: Postponed,
    pub attachments: Slab<Attachment>,
    pub pool: Pool,
    pub store: Store,
    /// The bytes that injected sends and short puts have had to copy, and still keep.
    pub copied: usize,
    pub protocols: Protocols,
    /// The connections that have something to send.
    pub agenda: Vec<Peer>,
    pub incidents: Vec<Incident>,
    /// Changes whenever anything happens that someone might be waiting for.
    pub activity: u64,
}

/// An endpoint's state. No method blocks.
pub struct Engine<B> {
    // The rails are dropped first: they may still refer to memory that `state` owns.
    pub(crate) rails: Rails<B>,
    pub(crate) state: State,
    /// A non-blocking send has been made since the last wait or test.
    pub(crate) is_bursting: bool,
    /// A mapped window has been put to since the last flush.
    pub(crate) has_unfenced_stores: bool,
    /// Why a peer went away with puts unflushed, until a flush of all peers has reported it.
    pub(crate) lost_puts: Option<Error>,
    pub(crate) groups: Groups,
    /// How many connections have broken.
    pub(crate) losses: u64,
    spins: u32,
    pub(crate) now: Instant,
    next_tick: Instant,
    /// When some connection next has a link to try.
    next_review: Option<Instant>,
    lull: Lull,
    /// Set by each full poll. The helper thread clears it, to learn whether anyone polls.
    pub(crate) attended: Arc<AtomicBool>,
    pub(crate) switchboard: Box<dyn Control>,
    settings: Settings,
    epochs: u32,
    events: VecDeque<Event>,
    keeps_guests: bool,
    pub(crate) is_closing: bool,
}

impl<B: Btl> Engine<B> {
    /// Makes an engine that listens on its own host.
    ///
    /// # Safety
    /// Its peers trust it as they do an endpoint. So it must leave their windows alone whenever they
    /// have been promised that, as between the fences of a group.
    pub unsafe fn new(btls: Vec<B>, settings: Settings) -> Result<Self> {
        let Settings { secret, incarnation, connect_timeout, silence_timeout, .. } = settings;
        if !SILENCE_RANGE.contains(&silence_timeout) {
            return Err(Error::Misuse("the silence timeout must be from 4 seconds to a day"));
        }
        let switchboard =
            ConnectionManager::open(incarnation, secret, connect_timeout, silence_timeout)?;
        let mut engine = Self::with_control(btls, settings, Box::new(switchboard))?;
        engine.state.peers = Peers::distinct();
        Ok(engine)
    }

    pub(crate) fn with_control(
        btls: Vec<B>,
        settings: Settings,
        switchboard: Box<dyn Control>,
    ) -> Result<Self> {
        if !CREDIT_RANGE.contains(&settings.credit) {
            return Err(Error::Misuse("the credit for a peer can be at most 32 MiB"));
        }
        Ok(Self {
            rails: Rails::new(btls)?,
            state: State::default(),
            is_bursting: false,
            has_unfenced_stores: false,
            lost_puts: None,
            groups: Groups::default(),
            losses: 0,
            spins: 0,
            now: now(),
            next_tick: now(),
            next_review: None,
            lull: Lull::default(),
            attended: Arc::default(),
            switchboard,
            settings,
            epochs: 0,
            events: VecDeque::new(),
            keeps_guests: false,
            is_closing: false,
        })
    }

    /// Lets other hosts connect too, which changes the address.
    pub fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<()> {
        Ok(self.switchboard.listen(listen, reach)?)
    }

    /// What the engine was made with.
    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// The endpoint's address.
    pub fn address(&self) -> Address {
        self.switchboard.address()
    }

    /// What the endpoint has done so far.
    pub fn counters(&self) -> Counters {
        let snapshot = |rail: &Rail<B>| {
            let transport = rail.btl.counters().into_iter().map(|(name, n)| (name.into(), n));
            RailCounters { transport: transport.collect(), ..rail.counters.clone() }
        };
        Counters {
            protocols: self.state.protocols,
            rails: self.rails.all.iter().map(snapshot).collect(),
        }
    }

    /// A number that changes whenever something happens.
    #[inline]
    pub fn activity(&self) -> u64 {
        self.state.activity
    }

    /// Polls every rail once, and does what follows from that.
    #[inline(never)]
    pub fn progress(&mut self) {
        self.attended.store(true, Ordering::Relaxed);
        self.is_bursting = false;
        self.now = now();
        let (state, now) = (&mut self.state, self.now);
        let poll = |rail, btl: &mut B| btl.poll(now, &mut Inbound { state, rail });
        without_unwinding(|| self.rails.each_linked(poll));
        if self.state.postponed.retry_at.is_some_and(|at| at <= now) {
            self.state.resume_postponed(now);
        }
        if now >= self.next_tick {
            self.tick();
        }
        self.do_chores();
    }

    #[cold]
    fn tick(&mut self) {
        self.next_tick = self.now + TICK;
        self.shrink_after_a_peak();
        // The rails that stand by may bring word that the others have failed.
        let (state, now) = (&mut self.state, self.now);
        let poll = |rail, btl: &mut B| btl.poll(now, &mut Inbound { state, rail });
        without_unwinding(|| self.rails.each_standby(poll));
        if self.next_review.take_if(|at| *at <= now).is_some() {
            without_unwinding(|| self.review_connections());
        }
    }

    /// One turn of a busy wait: a poll of the near rails. Now and then it is a whole
    /// [`progress`](Self::progress) instead, and returns true.
    #[inline(always)]
    pub fn spin(&mut self) -> bool {
        self.spins += 1;
        if self.spins == SPINS_PER_ROUND {
            self.spins = 0;
            self.progress();
            return true;
        }
        let (state, now) = (&mut self.state, self.now);
        without_unwinding(
            #[inline(always)]
            || {
                self.rails.each_near(
                    #[inline(always)]
                    |rail, btl| btl.poll(now, &mut Inbound { state, rail }),
                )
            },
        );
        if state.agenda.len() | state.requests.retiring.len() | state.incidents.len() != 0 {
            self.do_chores();
        }
        false
    }

    /// Hands over whatever the BTLs hold back for coalescing.
    #[inline(always)]
    pub fn end_burst(&mut self) {
        if std::mem::take(&mut self.is_bursting) {
            without_unwinding(|| self.rails.each_linked(|_, btl| btl.push()));
        }
    }

    #[inline(never)]
    pub(crate) fn do_chores(&mut self) {
        without_unwinding(|| {
            self.do_one_round_of_chores();
            while !self.state.incidents.is_empty() {
                self.do_one_round_of_chores();
            }
        });
    }

    #[inline(always)]
    fn do_one_round_of_chores(&mut self) {
        self.deal_with_incidents();
        self.retire();
        // Each connection gets one turn, those that retiring adds included. The blocked ones stay.
        let (mut next, mut kept) = (0, 0);
        while let Some(&peer) = self.state.agenda.get(next) {
            next += 1;
            if self.dispatch(peer) {
                self.state.agenda[kept] = peer;
                kept += 1;
            }
            self.retire();
        }
        self.state.agenda.truncate(kept);
    }

    /// Sends what a connection can, and says whether it has more.
    fn dispatch(&mut self, peer: Peer) -> bool {
        if self.state.peers.connection(peer).is_none() {
            return false;
        }
        let Some(mut connection) = self.state.peers.take(peer.index()) else { return false };
        let has_more = Dispatch::new(&mut self.rails, &mut self.state, &mut connection).run();
        connection.is_scheduled = has_more;
        if self.state.peers.put(connection).is_over() {
            self.disconnect(peer, Error::PeerLeft(peer));
            return false;
        }
        has_more
    }

    /// Prepares to sleep until one of the [`signals`](Self::signals) is readable.
    pub(crate) fn arm(&mut self) -> Armed {
        let before = self.activity();
        self.next_tick = self.now;
        self.progress();
        let timers = [self.state.postponed.retry_at, self.lull.end(), self.next_review];
        let retry_at = timers.into_iter().flatten().min();
        let mut armed =
            if self.activity() == before { Armed::Until(retry_at) } else { Armed::Busy };
        // A rail with no link has a descriptor too, which only arming or polling it will clear.
        for (rail, Rail { btl, .. }) in (0..).map(RailIndex).zip(&mut self.rails.all) {
            let Armed::Until(earliest) = armed else { break };
            armed = without_unwinding(|| match btl.arm() {
                Armed::Until(timer) => Armed::Until(timer.into_iter().chain(earliest).min()),
                Armed::Busy => {
                    btl.poll(self.now, &mut Inbound { state: &mut self.state, rail });
                    Armed::Busy
                }
            });
        }
        armed
    }

    /// The rails' descriptors.
    pub(crate) fn signals(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rails.btls().filter_map(|(_, btl)| btl.signal())
    }

    /// Readable when there is work for [`serve_control`](Self::serve_control).
    pub(crate) fn control_signal(&self) -> BorrowedFd<'_> {
        self.switchboard.signal()
    }

    /// Whether the request's outcome has yet to be taken.
    #[inline(always)]
    pub fn has_request(&self, id: RequestId) -> bool {
        self.state.requests.exists(id)
    }

    /// Whether the request is still under way.
    #[inline(always)]
    pub fn is_pending(&self, id: RequestId) -> bool {
        self.state.requests.is_pending(id)
    }

    /// The request's outcome if it is complete, after which the id is void and the buffer free.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Result<Status>> {
        self.state.requests.take(id)
    }

    /// [Takes](Self::take) the first of `ids` that have succeeded, and says how many that was.
    #[inline(always)]
    pub fn take_successes(&mut self, ids: &[RequestId]) -> usize {
        self.state.requests.take_successes(ids)
    }

    /// Has [`next_finished`](Self::next_finished) give the request's outcome, and nothing else.
    #[inline(always)]
    pub fn queue_outcome(&mut self, id: RequestId) {
        self.state.requests.queue(id);
    }

    /// Whether there is a queued outcome.
    #[inline(always)]
    pub fn has_finished(&self) -> bool {
        !self.state.requests.finished.is_empty()
    }

    /// [Takes](Self::take) the oldest queued outcome.
    #[inline(always)]
    pub fn next_finished(&mut self) -> Option<(RequestId, Result<Status>)> {
        let id = self.state.requests.finished.pop_front()?;
        Some((id, self.take(id)?))
    }

    /// The same, but quicker, and only if that outcome is a success.
    #[inline(always)]
    pub fn next_success(&mut self) -> Option<(RequestId, Status)> {
        self.state.requests.take_success()
    }

    /// Has `waker` woken when a pending request completes.
    pub(crate) fn watch(&mut self, id: RequestId, waker: Waker) {
        self.state.requests.watch(id, waker);
    }
}
