//! The networks that tests run on: each BTL, and the variants of it that take other paths.

use std::ops::Deref;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::sync::Mutex;
use std::thread;

use byway::{Config, Endpoint, Group, PortOptions, Rank, SharedEndpoint, Transport};
use byway_btl::own::Own;
use byway_btl::sm::{DEFAULT_SLOTS, Sm};
use byway_btl::tcp::Tcp;
use byway_btl::testing::{Mock, Quirks};
use byway_btl::verbs::Verbs;
use byway_btl::{Attributes, Btl, DynBtl};
use byway_verbs::fake::{Fabric, Model};
use byway_verbs::roce::{Progress, Roce};

use super::{Side, config, loopback};

type Rails = Vec<Box<dyn DynBtl>>;

/// A mock rail whose keys have `KEY` bytes.
pub fn mock<const KEY: usize>(quirks: &Quirks) -> Box<dyn DynBtl> {
    Box::new(Mock::<KEY>::new(quirks.clone()))
}

/// A verbs rail on a fabric's `n`th device.
pub fn verbs(fabric: &Fabric, n: u8) -> Box<dyn DynBtl> {
    Box::new(Verbs::open(fabric, Some(&format!("fake{n}")), &PortOptions::default()).unwrap())
}

/// Opens an endpoint on what `config` lists, and then on some rails that are open already.
pub fn open_on(config: &Config, rails: Rails) -> Endpoint {
    let mut config = config.clone();
    config.transports.extend(rails.into_iter().map(|rail| {
        let rail = Mutex::new(Some(rail));
        Transport::external("a test's rail", move || Ok(rail.lock().unwrap().take().unwrap()))
    }));
    Endpoint::open(&config).unwrap()
}

/// A way to open endpoints that reach each other.
pub struct Network {
    pub config: Config,
    /// What its first rail declares.
    pub attributes: Attributes,
    /// The `n`th endpoint's rails, beyond those in `config`.
    rails: Box<dyn Fn(u8) -> Rails>,
}

impl Network {
    /// The most endpoints that one network has.
    pub const CAPACITY: u8 = 9;

    pub fn of(rails: impl Fn(u8) -> Rails + 'static) -> Self {
        let attributes = rails(0)[0].attributes().clone();
        Self { config: config(&[]), attributes, rails: Box::new(rails) }
    }

    fn built_in(transports: &[Transport], sample: impl Btl) -> Self {
        let attributes = Btl::attributes(&sample).clone();
        Self { config: config(transports), attributes, rails: Box::new(|_| Vec::new()) }
    }

    pub fn own() -> Self {
        Self::built_in(&[Transport::Sm], Own::default())
    }

    pub fn sm() -> Self {
        // SAFETY: it makes no card.
        Self::built_in(&[Transport::Sm], unsafe { Sm::open(DEFAULT_SLOTS) }.unwrap())
    }

    pub fn two_slot_rings() -> Self {
        let mut network = Self::sm();
        network.config.sm_slots = 2;
        network
    }

    pub fn tcp() -> Self {
        Self::built_in(&[loopback()], Tcp::open(Some("lo")).unwrap())
    }

    /// Byway's own RoCE engine.
    pub fn udp() -> Self {
        let roce = Roce::open(&"udp/lo".parse().unwrap(), Progress::Caller).unwrap();
        let sample = Verbs::open(&roce, None, &PortOptions::default()).unwrap();
        Self::built_in(&[Transport::Verbs(Some("udp/lo".into()))], sample)
    }

    pub fn fabric(model: impl Fn(u8) -> Model) -> Self {
        let fabric = Fabric::new((0..Self::CAPACITY).map(model));
        Self::of(move |n| vec![verbs(&fabric, n)])
    }

    pub fn roce() -> Self {
        Self::fabric(Model::roce)
    }

    pub fn meagre() -> Self {
        Self::fabric(Model::meagre)
    }

    pub fn mock<const KEY: usize>(quirks: Quirks) -> Self {
        Self::of(move |_| vec![mock::<KEY>(&quirks)])
    }

    pub fn key_0() -> Self {
        Self::mock::<0>(Quirks::default())
    }

    pub fn key_64() -> Self {
        Self::mock::<64>(Quirks::default())
    }

    pub fn key_256() -> Self {
        Self::mock::<256>(Quirks::default())
    }

    pub fn in_place() -> Self {
        Self::mock::<8>(Quirks { in_place: true, ..Quirks::default() })
    }

    pub fn put_only() -> Self {
        Self::mock::<8>(Quirks { get: false, ..Quirks::default() })
    }

    pub fn get_only() -> Self {
        Self::mock::<8>(Quirks { put: false, ..Quirks::default() })
    }

    pub fn no_rdma() -> Self {
        Self::mock::<0>(Quirks { put: false, get: false, ..Quirks::default() })
    }

    /// A length for each protocol: one tiny fragment, a full one, several, and a rendezvous.
    pub fn lengths(&self) -> [usize; 4] {
        [8, self.attributes.eager_limit, self.attributes.rendezvous_threshold, self.long()]
    }

    /// A length that takes a rendezvous, and ends in the middle of a fragment.
    pub fn long(&self) -> usize {
        3 * self.attributes.rendezvous_threshold + 5
    }

    /// The lengths on and beside every threshold.
    pub fn edges(&self) -> Vec<usize> {
        let Attributes { eager_limit, max_fragment, rendezvous_threshold, rdma, .. } =
            self.attributes;
        let mut limits = vec![1, eager_limit, max_fragment, rendezvous_threshold];
        limits.push(eager_limit + max_fragment);
        limits.extend(rdma.iter().flat_map(|rdma| [rdma.unregistered_limit, rdma.max_transfer]));
        limits.retain(|&limit| limit <= 4 << 20);
        limits.sort();
        limits.dedup();
        limits.into_iter().flat_map(|limit| limit - 1..=limit + 1).collect()
    }

    /// Opens the `n`th endpoint.
    pub fn open(&self, n: u8) -> Endpoint {
        open_on(&self.config, (self.rails)(n))
    }

    /// Two connected sides for one thread to drive; a progress thread serves whichever is not waiting. On
    /// `self` they are one endpoint.
    pub fn pair(&self) -> [Side; 2] {
        let near = Rc::new(self.open(0));
        let far = if self.attributes.kind == "self" { near.clone() } else { self.open(1).into() };
        let sides =
            [Side::facing(near.clone(), &far.address()), Side::facing(far, &near.address())];
        for side in &sides {
            assert!(side.transports_to(side.peer).unwrap()[0].starts_with(self.attributes.kind));
        }
        sides
    }

    /// Runs `work` on two sides at once, each in its thread. One of them is told that it leads.
    pub fn duet(&self, work: impl Fn(&Side, bool) + Sync) {
        let ends = [self.open(0), self.open(1)];
        let addresses = ends.each_ref().map(Endpoint::address);
        in_threads(ends, |n, end| work(&Side::facing(end, &addresses[1 - n]), n == 0));
    }

    /// Runs `work` on each member of a group at once.
    pub fn job(&self, size: u8, work: impl Fn(&Endpoint, &Group) + Sync) {
        let ends: Vec<Endpoint> = (0..size).map(|n| self.open(n)).collect();
        Self::job_of(ends, work);
    }

    /// As [`job`](Self::job), for endpoints that need not be alike.
    pub fn job_of(ends: Vec<Endpoint>, work: impl Fn(&Endpoint, &Group) + Sync) {
        Self::job_as(ends, Box::new, |end, group| work(end, group));
    }

    /// As [`job`](Self::job), on endpoints that are shared.
    pub fn shared_job(&self, size: u8, work: impl Fn(&SharedEndpoint, &Group) + Sync) {
        Self::job_as((0..size).map(|n| self.open(n)).collect(), Endpoint::share, work);
    }

    fn job_as<E: Deref<Target = Endpoint>>(
        ends: Vec<Endpoint>,
        wrap: fn(Endpoint) -> E,
        work: impl Fn(&E, &Group) + Sync,
    ) {
        let addresses: Vec<_> = ends.iter().map(Endpoint::address).collect();
        in_threads(ends, |rank, end| {
            let members = addresses.iter().map(|address| end.add_peer(address)).collect();
            let (group, end) = (Group::new(0, members, Rank(rank as u32)).unwrap(), wrap(end));
            work(&end, &group);
            end.barrier(&group).unwrap();
        });
    }
}

/// A thread that fails drops its endpoint, so the others fail too instead of hanging.
pub fn in_threads(ends: impl IntoIterator<Item = Endpoint>, work: impl Fn(usize, Endpoint) + Sync) {
    thread::scope(|scope| {
        let work = &work;
        let spawn = |(n, end)| scope.spawn(move || work(n, end));
        for thread in ends.into_iter().enumerate().map(spawn).collect::<Vec<_>>() {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
    });
}
