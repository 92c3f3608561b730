//! One seed's run: its ranks, its faults, and who is to blame for an error.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use byway_btl::Armed;
use fastrand::Rng;

use super::buffer::{GRAVEYARD, Graveyard};
use super::collectives::Teams;
use super::messages::Stream;
use super::network::{End, FOR_GOOD, MAX_RAILS, SILENCE, Shared};
use super::pages::Mover;
use super::rail::{Design, Rail};
use super::windows::{Client, Memories, Owner};
use super::{NOW, Tally};
use crate::channel::{Bounds, Lane, Vitals};
use crate::engine::Engine;
use crate::op::Deferred;
use crate::switchboard::Switchboard;
use crate::{Core, Error, OpId, Peer};

pub const MAX_RANKS: usize = 33;
/// The most ranks in a run in which every pair has traffic of every sort.
pub const MAX_BUSY_RANKS: usize = 4;
/// One seed in this many has collectives alone. Those seeds take each number of ranks in turn.
const COLLECTIVES_ALONE: u64 = 16;
/// Many times what the slowest run takes.
const MAX_TICKS: u64 = 200_000;
const TICK: Duration = Duration::from_millis(1);
/// Small enough to be reached.
const BOUNDS: Bounds = Bounds { per_peer: 96 << 10, total: 128 << 10, floor: 16 << 10 };
/// A peer's copies can pass their bound by the longest fragment, and by some acknowledgements.
const SLACK: usize = 136 << 10;

/// What the model's operations work on.
pub struct World {
    pub rng: Rng,
    pub network: Shared,
    switchboard: Switchboard,
    /// A dead rank has none.
    pub engines: Vec<Option<Engine<Rail>>>,
    /// The tick until which each rank does nothing.
    paused_until: Vec<u64>,
    /// The ranks that poll no more until there is news, or until this time if there is one.
    asleep: Vec<Option<Option<Instant>>>,
    closings: Vec<Option<OpId>>,
    rails: usize,
    /// For each pair, the lower rank first, a bit for each rail that has been cut for good.
    /// There is nothing for a pair that has had no cut at all.
    cuts: Vec<Vec<Option<u8>>>,
}

/// Every engine adds the ranks in order.
pub fn peer(rank: usize) -> Peer {
    Peer::new(rank as u32, 0)
}

/// The host of each rank. Hosts are even or uneven, and their ranks are together or interleaved.
fn random_hosts(rng: &mut Rng, ranks: usize) -> Vec<usize> {
    let (count, is_even) = (rng.usize(1..=ranks).min(1 << rng.u8(1..6)), rng.u8(..3) == 0);
    let host = |rank| if is_even { rank % count } else { rng.usize(..count) };
    let mut hosts = Vec::from_iter((0..ranks).map(host));
    if rng.bool() {
        hosts.sort();
    }
    hosts
}

impl World {
    pub fn count(&mut self, what: impl Into<Cow<'static, str>>) {
        self.network.get().tally.add(what, 1);
    }

    pub fn tick(&self) -> u64 {
        self.network.get().tick
    }

    /// A living rank's engine, for a look that gives it no work.
    pub fn engine(&mut self, rank: usize) -> &mut Engine<Rail> {
        self.engines[rank].as_mut().expect("the rank is alive")
    }

    /// Enters a living rank's engine, which ends its sleep.
    pub fn core(&mut self, rank: usize) -> Core<'_, Rail> {
        self.asleep[rank] = None;
        self.engine(rank).core()
    }

    /// Wakes the tasks, and drops the buffers, that a rank's engine has let go of.
    pub fn run_deferred(&mut self, rank: usize) {
        let ops = self.engine(rank).ops();
        if ops.deferred_count() > 0 {
            ops.take_deferred().into_iter().for_each(Deferred::run);
        }
    }

    pub fn is_paused(&self, rank: usize) -> bool {
        self.paused_until[rank] > self.tick()
    }

    pub fn is_closing(&self, rank: usize) -> bool {
        self.closings[rank].is_some()
    }

    pub fn has_cut(&self, a: usize, b: usize) -> bool {
        self.cuts[a.min(b)][a.max(b)].is_some()
    }

    /// Whether two ranks have a reason to lose each other.
    pub fn may_be_parted(&self, a: usize, b: usize) -> bool {
        self.engines[a].is_none()
            || self.engines[b].is_none()
            || self.cuts[a.min(b)][a.max(b)].unwrap_or(0).count_ones() as usize >= self.rails
    }

    /// Checks that an operation of `rank` had a reason to fail, and that its error names `other`.
    pub fn excuse(&mut self, rank: usize, other: usize, error: Error) {
        let (Error::PeerLost { peer: named, .. }
        | Error::Unreachable { peer: named, .. }
        | Error::PeerLeft(named)) = error
        else {
            panic!("rank {rank}: {error}")
        };
        assert!(named == peer(other) && self.may_be_parted(rank, other), "rank {rank}: {error}");
        self.count(match self.engines[other] {
            None => "recovery: failed with a dead peer",
            Some(_) => "recovery: failed with the last rail",
        });
    }

    /// What each rank still waits for.
    fn describe(&mut self) -> String {
        let mut text = String::new();
        for (rank, engine) in self.engines.iter_mut().enumerate() {
            let Some(ops) = engine.as_mut().map(Engine::ops) else { continue };
            for it in ops.active(|_| true).into_iter().map(|id| &ops[id]) {
                let waits = (it.continuation(), it.awaits(), it.references());
                text += &format!(
                    "\nrank {rank}: {waits:?}, {:?}, {:?}, {:?}",
                    it.loan(),
                    it.status(),
                    it.error()
                );
            }
        }
        text
    }

    fn vitals(&mut self, rank: usize, other: usize) -> Option<Vitals> {
        self.engines[rank].as_mut()?.parts().0.channels.vitals(peer(other))
    }

    /// The sender, receiver and rail of a packet that is on its way.
    fn busy_link(&mut self) -> Option<(usize, usize, usize)> {
        let network = self.network.get();
        let open = network.ends.iter().filter(|end| end.is_open && end.peer.0 as usize != end.rank);
        let packets = Vec::from_iter(open.flat_map(|end| end.flying.iter().map(move |_| end)));
        self.rng.choice(packets).map(|end| (end.rank, end.peer.0 as usize, end.rail))
    }

    /// Cuts a rail between two ranks: for good, or for a while, which excuses no error.
    fn cut(&mut self, a: usize, b: usize, rail: usize) {
        let states = [(a, b), (b, a)]
            .map(|(rank, other)| self.vitals(rank, other).map(|it| (it.is_open, it.is_recovering)));
        let mut network = self.network.get();
        match states {
            [None, None] => network.tally.add("fault: cut before the wire-up", 1),
            [Some((true, near)), Some((true, far))] => {
                network.tally.add("fault: cut during a failover", (near || far).into());
            }
            _ => network.tally.add("fault: cut during the wire-up", 1),
        }
        network
            .tally
            .add("fault: cut during a goodbye", (self.is_closing(a) || self.is_closing(b)).into());

        let is_for_good = self.rng.u8(..3) == 0;
        let until = if is_for_good { FOR_GOOD } else { network.tick + self.rng.u64(1..40) };
        *self.cuts[a.min(b)][a.max(b)].get_or_insert(0) |= u8::from(is_for_good) << rail;
        network.cuts[a][b][rail] = until;
        match self.rng.u8(..4) {
            0 => network.tally.add("fault: cut one way", 1),
            _ => network.cuts[b][a][rail] = until,
        }
        let is_it = |end: &End| (end.rank, end.rail, end.peer.0) == (a, rail, b as u32);
        let may_fail =
            |end: &End| end.is_open && end.far.is_some() && (is_for_good || !end.is_patient);
        match network.ends.iter().position(|end| is_it(end) && may_fail(end)) {
            Some(end) if self.rng.bool() => {
                network.tally.add("fault: cut that is reported", 1);
                network.doom(end);
            }
            _ => network.tally.add("fault: cut that is silent", 1),
        }
    }

    /// Reroutes the control channel of each connection that is open at both ends.
    fn reroute(&mut self) {
        let ranks = self.engines.len();
        for (a, b) in (0..ranks).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let mut is_open = |rank, other| self.vitals(rank, other).is_some_and(|it| it.is_open);
            if is_open(a, b) && is_open(b, a) {
                let lost = self.switchboard.reroute(a, b);
                self.network.get().tally.add("fault: control message lost", lost as u64);
            }
        }
    }

    fn kill(&mut self, rank: usize) {
        let Some(mut engine) = self.engines[rank].take() else { return };
        let (counters, mut network) = (engine.core().counters(), self.network.get());
        let protocols = counters.protocols;
        for (what, count) in [
            ("protocol: GPU memory by RDMA", protocols.gpu_rdma),
            ("protocol: GPU memory staged", protocols.gpu_staged),
            ("protocol: eager", protocols.eager),
            ("protocol: inline", protocols.inline),
            ("protocol: pages copied by their owner", protocols.window_delegated),
            ("protocol: pipelined", protocols.pipelined),
            ("protocol: rendezvous by get", protocols.rendezvous_get),
            ("protocol: rendezvous by put", protocols.rendezvous_put),
            ("protocol: rendezvous for want of credit", protocols.short_of_credit),
            ("protocol: reordered", protocols.reordered),
            ("protocol: unexpected", protocols.unexpected),
            ("protocol: window by RDMA", protocols.window_rdma),
            ("protocol: window in fragments", protocols.window_emulated),
            ("recovery: duplicate dropped", protocols.duplicates),
            ("recovery: failover", counters.rails.iter().map(|rail| rail.failovers).sum()),
            ("recovery: fragment resent", protocols.resent),
            ("recovery: transfer redone", protocols.redone),
        ] {
            network.tally.add(what, count);
        }
        // Dropping the engine uses the network.
        drop(network);
    }
}

pub struct Run<'a> {
    world: World,
    streams: Vec<Stream>,
    owners: Vec<Owner<'a>>,
    clients: Vec<Client>,
    movers: Vec<Mover>,
    teams: Teams,
    /// Whether the ranks sleep when they can, and so rely on their timers.
    is_sleepy: bool,
    /// Whether the odd ranks have their two rails the other way round.
    is_miswired: bool,
    /// The last that was seen of each rank's channel to each other.
    vitals: Vec<Vec<Vitals>>,
    /// The faults still to come, and the tick of the next.
    faults: (u8, u64),
    last_cut: (usize, usize),
}

impl<'a> Run<'a> {
    pub fn new(seed: u64, memories: &'a Memories) -> Self {
        let mut rng = Rng::with_seed(seed);
        NOW.set(Some(Instant::now()));
        super::gpu::begin_run(&mut rng);
        let is_busy = !seed.is_multiple_of(COLLECTIVES_ALONE);
        let ranks = match is_busy {
            true => [2, 2, 3, MAX_BUSY_RANKS][rng.usize(..4)],
            false => (seed / COLLECTIVES_ALONE) as usize % MAX_RANKS + 1,
        };
        let (network, mut delays) = (Shared::new(rng.fork(), ranks), rng.fork());
        let mut hosts = random_hosts(&mut rng, ranks);
        let switchboard = Switchboard::new(&hosts, move || delays.u64(..4));
        let rails = [1, 2, 2, 2, MAX_RAILS, MAX_RAILS][rng.usize(..6)];
        let mut designs = Vec::from_iter((0..rails).map(|rail| Design::random(&mut rng, rail)));
        let is_vague = rng.u8(..4) == 0;
        designs.iter_mut().for_each(|design| design.is_vague = is_vague);
        // Such a rail still reaches every rank, so that any two can lose each other in the same ways.
        designs[0].attributes.shares_memory = rng.u8(..4) > 0;
        if !designs[0].attributes.shares_memory {
            hosts = (0..ranks).collect();
        }
        // With more rails, two that are cut during a wire-up could not be told apart.
        let is_miswired = is_vague && rails == 2 && rng.bool();
        let open = |rank| {
            let rail = |(index, design)| Rail::new((rank, index), design, network.clone());
            let credit = [0, 16 << 10, 1 << 20, 1 << 20][rng.usize(..4)];
            let mut btls = Vec::from_iter(designs.iter().cloned().enumerate().map(rail));
            if is_miswired && rank % 2 == 1 {
                btls.reverse();
            }
            btls.push(rail((0, Design::own(&mut rng))));
            let mut engine = switchboard.open(rank, btls, credit, SILENCE).unwrap().0;
            engine.parts().0.channels.bound_copies(BOUNDS);
            if rng.u8(..4) == 0 {
                engine.share();
            }
            for other in 0..ranks {
                assert_eq!(engine.core().add_peer(&switchboard.address(other)), peer(other));
            }
            engine
        };
        let mut engines = Vec::from_iter((0..ranks).map(open));
        let busy = if is_busy { ranks } else { 0 };
        let owners =
            engines[..busy].iter_mut().enumerate().map(|it| Owner::new(memories, it)).collect();

        let pairs = (0..busy).flat_map(|a| (0..busy).map(move |b| (a, b))).filter(|(a, b)| a != b);
        let streams = pairs.clone().map(|pair| Stream::new(&mut rng, pair, ranks)).collect();
        let clients = pairs.clone().map(|pair| Client::new(&mut rng, pair, ranks)).collect();
        let movers = pairs.map(|pair| Mover::new(&mut rng, pair, ranks)).collect();
        let most_faults = if ranks > 1 { 2 * ranks.min(MAX_BUSY_RANKS) as u8 } else { 0 };
        let faults = (rng.u8(..=most_faults), rng.u64(..if is_busy { 150 } else { 600 }));
        let calls = if is_busy { rng.usize(..16).saturating_sub(10) } else { rng.usize(1..12) };
        let (teams, is_sleepy) = (Teams::new(&mut rng, &mut engines, &hosts, calls), rng.bool());
        let world = World {
            rng,
            network,
            switchboard,
            engines: engines.into_iter().map(Some).collect(),
            paused_until: vec![0; ranks],
            asleep: vec![None; ranks],
            closings: vec![None; ranks],
            rails,
            cuts: vec![vec![None; ranks]; ranks],
        };
        Self {
            world,
            streams,
            owners,
            clients,
            movers,
            teams,
            is_sleepy,
            is_miswired,
            vitals: vec![vec![Vitals::default(); ranks]; ranks],
            faults,
            last_cut: (0, 1),
        }
    }

    /// Runs until every rank has closed or died.
    pub fn finish(mut self) -> Tally {
        let mut tick = 0;
        while self.world.engines.iter().flatten().any(|it| !it.is_finished()) {
            tick += 1;
            assert!(tick < MAX_TICKS, "it stalled, with {}", self.world.describe());
            NOW.set(NOW.get().map(|now| now + TICK));
            self.world.network.get().step();
            self.world.switchboard.tick();
            if self.faults.0 > 0 && self.faults.1 <= tick {
                self.strike(tick);
            }
            if self.world.rng.u8(..) == 0 {
                self.world.reroute();
            }
            for rank in 0..self.world.engines.len() {
                if !self.world.is_paused(rank) && self.world.rng.u8(..4) > 0 {
                    self.turn(rank);
                }
            }
        }
        self.clients.iter().for_each(|client| client.check(&mut self.owners[client.target]));
        self.movers.iter().for_each(|mover| mover.check(&mut self.owners[mover.target]));
        self.streams.iter().for_each(|stream| stream.check(&self.world));
        self.check_credit();
        (0..self.world.engines.len()).for_each(|rank| self.check_closed(rank));
        (0..self.world.engines.len()).for_each(|rank| self.world.kill(rank));
        drop((self.streams, self.clients, self.movers, self.teams));
        GRAVEYARD.with_borrow_mut(Graveyard::clear);
        let mut network = self.world.network.get();
        network.tally.add("ticks", tick);
        std::mem::take(&mut network.tally)
    }

    /// Checks that each message took the credit at its receiver that its sender had spent on it.
    fn check_credit(&mut self) {
        // The notices of a failed collective may cross a goodbye.
        let ranks = if self.teams.are_unbroken() { self.world.engines.len() } else { 0 };
        for (a, b) in (0..ranks).flat_map(|a| (0..ranks).map(move |b| (a, b))) {
            if a != b && !self.world.may_be_parted(a, b) {
                assert_eq!(self.vitals[a][b].spent, self.vitals[b][a].taken, "credit was lost");
                self.world.count("verified: credit");
            }
        }
    }

    /// Checks that a rank's close has succeeded or has an excuse, and has left nothing behind.
    fn check_closed(&mut self, rank: usize) {
        let world = &mut self.world;
        let (Some(_), Some(closing)) = (&world.engines[rank], world.closings[rank]) else { return };
        if let Err(error) = world.core(rank).take(closing).expect("closing has an outcome") {
            let other = error.gone_peer().expect("only a peer fails a close").index().0 as usize;
            world.excuse(rank, other, error);
        }
        let engine = world.engine(rank);
        let (base, rails) = engine.parts();
        // Staging memory stays registered until the engine is dropped.
        assert!(rails.btls().all(|(_, rail)| rail.registered.len() <= base.registry.residents()));
        assert_eq!(engine.leftovers(), [0; _], "rank {rank} leaked");
    }

    fn strike(&mut self, tick: u64) {
        let World { rng, engines, rails, .. } = &mut self.world;
        let is_soon = rng.u8(..3) == 0;
        self.faults = (self.faults.0 - 1, tick + rng.u64(..if is_soon { 20 } else { 100 }));
        let (rank, rail) = (rng.usize(..engines.len()), rng.usize(..*rails));
        match rng.u8(..13) {
            0 => {
                self.world.count("fault: death");
                self.world.kill(rank);
            }
            1 | 12 => {
                self.world.paused_until[rank] = tick + rng.u64(..200);
                self.world.count("fault: paused rank");
            }
            2..4 => self.world.cut(self.last_cut.0, self.last_cut.1, rail),
            kind => {
                let anywhere = (rank, (rank + rng.usize(1..engines.len())) % engines.len(), rail);
                let (a, b, rail) = self.world.busy_link().filter(|_| kind > 4).unwrap_or(anywhere);
                self.last_cut = (a, b);
                self.world.cut(a, b, rail);
            }
        }
    }

    /// Lets a rank poll, and do its part of the traffic.
    fn turn(&mut self, rank: usize) {
        if self.world.engines[rank].is_none() {
            return;
        }
        self.poll(rank);
        let (world, mut is_done) = (&mut self.world, true);
        for stream in &mut self.streams {
            is_done &= stream.advance(world, rank);
        }
        for client in &mut self.clients {
            is_done &= client.advance(world, &mut self.owners, rank);
        }
        for mover in &mut self.movers {
            is_done &= mover.advance(world, &mut self.owners[mover.target], rank);
        }
        is_done &= self.teams.advance(world, rank);
        is_done &= self.owners.get_mut(rank).is_none_or(|it| it.advance(world, rank));
        self.watch_channels(rank);
        let world = &mut self.world;
        if is_done && !world.is_closing(rank) {
            world.closings[rank] = Some(world.core(rank).close());
        }
        world.run_deferred(rank);
        GRAVEYARD.with_borrow_mut(|it| it.check_newest(&world.network.get()));
    }

    /// Polls a rank's engine, unless it is asleep and nothing would wake it.
    fn poll(&mut self, rank: usize) {
        let world = &mut self.world;
        if world.switchboard.has_event(rank) {
            world.engine(rank).serve_control();
        } else if let Some(until) = world.asleep[rank]
            && !world.engine(rank).parts().1.btls().any(|(_, rail)| rail.has_news())
        {
            if until.is_none_or(|until| Some(until) > NOW.get()) {
                return;
            }
            world.count("recovery: woken by a timer");
        }
        if !self.is_sleepy {
            return world.engine(rank).progress();
        }
        world.asleep[rank] = match world.engine(rank).arm() {
            Armed::Until(until) => Some(until),
            Armed::Busy => None,
        };
    }

    fn watch_channels(&mut self, rank: usize) {
        let ranks = self.world.engines.len();
        let (base, rails) = self.world.engines[rank].as_mut().expect("the rank is alive").parts();
        let most = ((ranks - 1) * BOUNDS.per_peer).min(BOUNDS.total + (ranks - 1) * BOUNDS.floor);
        let (copies, _) = base.channels.leftovers();
        assert!(copies <= most + (ranks - 1) * SLACK, "the copies passed their bound");
        let tally = &mut self.world.network.get().tally;
        tally.add("recovery: rails paused for a GPU", rails.is_paused().into());
        for other in 0..ranks {
            let Some(vitals) = base.channels.vitals(peer(other)) else { continue };
            self.vitals[rank][other] = vitals;
            let Some(channel) = base.channels.get(peer(other)).filter(|it| it.has_failover())
            else {
                continue;
            };
            if vitals.is_full {
                tally.add("recovery: copies at their bound", 1);
            }
            let lanes = channel.lanes();
            let is_crossed = self.is_miswired && (rank + other) % 2 == 1;
            let is_right = |lane: &Lane| (lane.rail() != lane.remote_rail()) == is_crossed;
            assert!(lanes.len() == self.world.rails && lanes.iter().all(is_right), "{lanes:?}");
            if is_crossed {
                tally.add("verified: miswired pair", 1);
            }
            let is_back = |&lane: &usize| lanes[lane].is_active() && lanes[lane].epoch() > 1;
            if (0..lanes.len()).filter(is_back).any(|lane| channel.depth(lane) > 0) {
                tally.add("recovery: rail came back and carried", 1);
            }
            if !lanes.iter().any(Lane::is_living) {
                tally.add("recovery: waiting with no rail", 1);
            }
            let class = |lane: &Lane| rails.attributes(lane.rail()).exclusivity;
            if !lanes[0].is_living() && class(channel.first_lane()) < class(&lanes[0]) {
                tally.add("recovery: standby took over", 1);
            }
        }
    }
}
