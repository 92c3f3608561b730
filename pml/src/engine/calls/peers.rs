//! Peers, connections and closing.

use byway_btl::Btl;
use byway_btl::control::{Address, Incarnation, Listen, Reach};

use super::Core;
use crate::channel::{Resolver, Settings};
use crate::engine::waits::Wait;
use crate::engine::{Layers, Phase};
use crate::op::Started;
use crate::types::{Counters, Error, Event, OpId, Peer, Queues, RailChoice, Result, Telemetry};

impl<B: Btl> Core<'_, B> {
    /// What the endpoint was opened with.
    pub fn settings(&self) -> Settings {
        self.0.layers.base.channels.settings()
    }

    /// The endpoint's address.
    pub fn address(&self) -> Address {
        self.0.layers.base.channels.address()
    }

    /// Lets other hosts connect too, which changes the address.
    pub fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<()> {
        self.0.layers.base.channels.listen(listen, reach)
    }

    /// What the endpoint has done so far.
    pub fn counters(&mut self) -> Counters {
        let Layers { base, origin, .. } = &mut self.0.layers;
        origin.count_mapped(base, None);
        Counters { protocols: base.counters, rails: base.channels.rail_counters(&self.0.rails) }
    }

    /// The same, and much more, by peer too.
    pub fn telemetry(&mut self) -> Telemetry {
        let (counters, Layers { base, transfers, messages, .. }) =
            (self.counters(), &mut self.0.layers);
        let unread = messages.unread();
        let mut telemetry = base.channels.telemetry(&self.0.rails, counters, |peer| Queues {
            transfers: transfers.queued(peer) as u64,
            unexpected: unread.get(&peer).copied().unwrap_or(0),
            ..Queues::default()
        });
        // Peers that have gone may have left some.
        telemetry.totals.queues.unexpected = unread.values().sum();
        telemetry
    }

    /// An error as a line of the log, which names its peer's host and process.
    pub(crate) fn explain(&mut self, error: &Error) -> String {
        self.0.layers.base.channels.explain(error)
    }

    /// Makes a peer known, or finds it if it is. An earlier failure to reach it is forgotten.
    pub fn add_peer(&mut self, address: &Address) -> Peer {
        self.0.layers.base.channels.add_peer(address)
    }

    pub(crate) fn add_listed(
        &mut self,
        list: impl Iterator<Item = Incarnation>,
        resolver: Resolver,
    ) -> Vec<Peer> {
        self.0.layers.base.channels.add_listed(list, resolver)
    }

    pub(crate) fn resolved(&mut self, peer: Peer, answer: Result<Address, String>) {
        self.0.layers.base.channels.resolved(peer, answer);
        self.0.catch_up();
    }

    /// Treats a peer that calls as one that is yet to be added: it stays known when it has left, so
    /// that a receive from it can still find its messages.
    pub fn keep_guests(&mut self) {
        self.0.layers.base.channels.keep_guests();
    }

    /// Refuses every new call. The peers that are connected stay so.
    pub fn stop_accepting(&mut self) {
        self.0.layers.base.channels.refuse_calls();
    }

    /// The oldest unread event. Once the endpoint is closed and there is none, that is an error.
    pub fn next_event(&mut self) -> Option<Result<Event>> {
        self.0.layers.base.channels.next_event().map(Ok).or_else(|| self.nothing_yet())
    }

    /// Whether a peer is connected. If not, this starts a connection, or says why none can be made.
    pub fn is_connected(&mut self, peer: Peer) -> Result<bool> {
        self.start(|it, _| it.base.channels.connect(peer).map(|channel| channel.is_open()))
    }

    /// How many connections have broken, or could not be made.
    #[inline(always)]
    pub fn losses(&self) -> u64 {
        self.0.layers.base.channels.losses()
    }

    /// Why a peer is gone, if it is one of the [losses](Self::losses). The user is taken to have been told.
    pub fn loss_of(&mut self, peer: Peer) -> Option<Error> {
        let channels = &mut self.0.layers.base.channels;
        let loss = channels.failure_of(peer).ok()?.filter(|it| it.is_loss())?.clone();
        Some(channels.reported(loss))
    }

    /// Starts to wait until a peer is connected.
    pub fn connect(&mut self, peer: Peer) -> Result<Started> {
        Ok(if self.0.layers.base.channels.connect(peer)?.is_open() {
            Started::Done
        } else {
            Started::Pending(self.0.start_wait(Wait::Open(peer)))
        })
    }

    /// The names of the rails that serve a peer, quickest first.
    pub fn rails_to(&mut self, peer: Peer) -> Vec<String> {
        self.0.layers.base.channels.rails_to(&self.0.rails, peer)
    }

    /// What each rail does for a peer, and why. There is nothing unless the peer is connected.
    pub fn rail_choices(&mut self, peer: Peer) -> Vec<RailChoice> {
        let channel = self.0.layers.base.channels.get(peer).filter(|it| it.is_open());
        channel.map_or(Vec::new(), |channel| channel.choices(&self.0.rails))
    }

    /// Starts to deliver what was sent to a peer, disconnect it, and forget it. The peer is removed
    /// even if that takes longer than the close timeout, or the connection breaks.
    pub fn remove_peer(&mut self, peer: Peer) -> Result<Started> {
        if let Err(unknown) = self.0.layers.base.channels.incarnation_of(peer) {
            return self.0.remove(peer).and(Err(unknown));
        }
        let deadline = self.0.say_goodbye(peer);
        Ok(Started::Pending(self.0.start_wait(Wait::Removal(peer, deadline))))
    }

    /// Forgets a peer at once, with whatever is on its way to it and its unread messages.
    pub fn cut_off(&mut self, peer: Peer) {
        // The caller has chosen the loss.
        let _ = self.0.remove(peer);
        self.0.layers.messages.discard_messages_of(&mut self.0.layers.base, peer);
        self.0.catch_up();
    }

    /// Makes closing wait until no link could touch any buffer or window, however long a peer is stopped.
    /// It is for memory that the endpoint cannot keep alive itself.
    pub fn note_foreign_memory(&mut self) {
        self.0.has_foreign_memory = true;
    }

    pub(crate) fn has_foreign_memory(&self) -> bool {
        self.0.has_foreign_memory
    }

    /// Starts to remove every peer, after which every operation has ended and every call fails with
    /// [`Error::Closed`]. If the endpoint is closing already, this only waits for that.
    pub fn close(&mut self) -> OpId {
        if !self.0.is_open() {
            return self.0.start_wait(Wait::Closed);
        }
        self.0.phase = Phase::Closing;
        self.0.layers.base.channels.refuse_all();
        let peers = self.0.layers.base.channels.connected();
        let deadline = peers.iter().filter_map(|&peer| self.0.say_goodbye(peer)).min();
        self.0.start_wait(Wait::Goodbyes(peers, deadline))
    }

    /// Fails once the endpoint has begun to close.
    pub(super) fn check_open(&self) -> Result<()> {
        self.0.is_open().then_some(()).ok_or(Error::Closed)
    }

    /// Whether a send that nobody waits for is still under way.
    pub(crate) fn has_unattended_sends(&mut self) -> bool {
        self.0.layers.messages.has_unattended_sends()
    }

    /// Starts a round trip behind whatever a peer may not have yet, for each such peer.
    pub(crate) fn confirm_deliveries(&mut self) -> OpId {
        let Layers { base, transfers, origin, .. } = &mut self.0.layers;
        for peer in base.channels.connected() {
            if base.channels.get(peer).is_some_and(|it| !it.are_messages_acknowledged()) {
                transfers.demand_round_trip(peer);
            }
        }
        origin.flush_all((base, transfers))
    }
}
