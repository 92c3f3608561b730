//! Two hosts with modelled cards, and traffic from the first to the second.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byway::{Config, Endpoint, Peer, PortOptions, Request, Scope, Tag, Transport};
use byway_btl::verbs::Verbs;
use byway_verbs::fake::{Clocks, Fabric, Model};

/// A card's link, in bytes a nanosecond. Its PCIe slot is faster.
pub const LINK: f64 = 50.0;

const TAG: Tag = Tag(1);
const SENDER: usize = 0;
const RECEIVER: usize = 1;
/// The messages that a stream keeps under way.
const DEPTH: usize = 16;
/// The uses that a buffer has had before it is timed, and the messages that are timed.
const WARM_UP: usize = 8;
const TIMED: usize = 128;
/// A model that stops making progress ends after this much real time.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The nanoseconds that Byway's own code is taken to spend on a message, at its two ends.
fn software(len: usize, lanes: usize) -> [f64; 2] {
    /// Each lane asks the kernel whether the registration that it has kept is still good.
    const LOOKUP: f64 = 200.0;
    if len <= 8 { [45.0, 55.0] } else { [500.0 + LOOKUP * lanes as f64; 2] }
}

/// Card number `n`, on a network that other rails do not reach. All cards share one IP subnet.
pub fn card(n: u8, rail: u8) -> Model {
    let mut model = Model::roce(n);
    model.info.ports[0].speed = Some(LINK as u64 * 8_000_000_000);
    (model.info.pins_pages, model.network) = (true, rail);
    model
}

/// How long messages are moved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    Default,
    /// Always in fragments.
    Copy,
    /// Always by RDMA.
    Register,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Buffers {
    Reused,
    Fresh,
}

pub struct Hosts {
    ends: [(Endpoint, Peer); 2],
    fabric: Fabric,
    /// The host of each card.
    owners: Vec<usize>,
    /// The pairs of cards that are linked.
    pub lanes: usize,
}

impl Hosts {
    /// Connects two hosts that have this many cards each. TCP stands by, as it does by default.
    pub fn new(cards: u8, policy: Policy) -> Result<Self> {
        let fabric = Fabric::new((0..2 * cards).map(|n| card(n, n % cards)));
        let open = |host: u8| {
            let mut config = Config::default();
            config.transports.extend((host * cards..).take(cards.into()).map(|n| {
                let (fabric, name) = (fabric.clone(), format!("fake{n}"));
                Transport::external("a modelled card", move || {
                    let mut rail = Verbs::open(&fabric, Some(&name), &PortOptions::default())?;
                    match policy {
                        Policy::Default => {}
                        Policy::Copy => rail.attributes_mut().rdma = None,
                        Policy::Register => {
                            rail.attributes_mut().rdma.iter_mut().for_each(|it| it.break_even = 0);
                        }
                    }
                    Ok(Box::new(rail))
                })
            }));
            config.transports.push(Transport::Tcp(Some("lo".into())));
            Endpoint::open(&config)
        };
        let (near, far) = (open(0)?, open(1)?);
        let (to_far, to_near) = (near.add_peer(&far.address()), far.add_peer(&near.address()));
        let lanes = near.transports_to(to_far)?.len().min(far.transports_to(to_near)?.len());
        let owners = (0..2 * cards).map(|n| usize::from(n / cards)).collect();
        Ok(Self { ends: [(near, to_far), (far, to_near)], fabric, owners, lanes })
    }

    /// The first host's, and the second's.
    pub fn endpoints(&self) -> [&Endpoint; 2] {
        self.ends.each_ref().map(|(endpoint, _)| endpoint)
    }

    /// Has the cards run in virtual time, for as long as the clocks last.
    pub fn start_clocks(&self) -> Clocks {
        self.fabric.start_clocks(&self.owners)
    }

    /// The bytes a nanosecond of a stream of messages of `len` bytes.
    pub fn stream(&self, len: usize, buffers: Buffers) -> Result<f64> {
        let messages = self.run(len, buffers, DEPTH)?;
        // The stream runs dry at its end, so that is left out.
        let ([_, first], [_, last]) = (messages[0], messages[TIMED - DEPTH]);
        Ok(((TIMED - DEPTH) * len) as f64 / (last - first))
    }

    /// The mean nanoseconds from the start of a send until its receive has ended, on an idle link.
    pub fn lone(&self, len: usize, buffers: Buffers) -> Result<f64> {
        let messages = self.run(len, buffers, 1)?;
        Ok(messages.iter().map(|[start, end]| end - start).sum::<f64>() / TIMED as f64)
    }

    /// Keeps `depth` messages under way, and gives the times at which each began and ended.
    fn run(&self, len: usize, buffers: Buffers, depth: usize) -> Result<Vec<[f64; 2]>> {
        let warm_up = depth * if buffers == Buffers::Reused { WARM_UP } else { 2 };
        let count = warm_up + TIMED;
        let distinct = if buffers == Buffers::Reused { depth } else { count };
        let mut sources = vec![vec![0; len]; distinct];
        sources.iter_mut().for_each(|source| fastrand::fill(source));
        let messages: Vec<&[u8]> = sources.iter().map(|it| &it[..]).cycle().take(count).collect();
        let inboxes = (0..distinct).map(|_| vec![0; len]).collect();
        let times =
            self.ends[SENDER].0.scope(|it| Ok(self.drive(it, &messages, inboxes, depth)))?;
        Ok(times?.split_off(warm_up))
    }

    /// Has whichever host is behind take one step, until every message is over at both ends.
    fn drive<'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        messages: &[&'scope [u8]],
        mut inboxes: VecDeque<Vec<u8>>,
        depth: usize,
    ) -> Result<Vec<[f64; 2]>> {
        let [(near, to_far), (far, to_near)] = &self.ends;
        let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
        let (mut times, mut received, count) = (Vec::new(), 0, messages.len());
        let (costs, deadline) =
            (software(messages[0].len(), self.lanes), Instant::now() + PATIENCE);
        // It is dropped first, so that the requests can end in real time after an error.
        let clocks = self.start_clocks();
        while received < count || !sends.is_empty() {
            ensure!(Instant::now() < deadline, "the model has stopped making progress");
            let (host, posted) = (clocks.behind(), received + receives.len());
            if host == SENDER && sends.len() < depth && times.len() < posted {
                let message = messages[times.len()];
                times.push([clocks.now(host), 0.0]);
                clocks.spend(host, costs[host]);
                sends.push_back(scope.send((*to_far, TAG), message)?);
            } else if host == RECEIVER && receives.len() < depth && posted < count {
                let inbox = inboxes.pop_front().context("there are too few buffers")?;
                receives.push_back(far.start_recv((*to_near, TAG), inbox));
            } else if host == SENDER
                && let Some(send) = take_if_over(near, &mut sends)
            {
                send.outcome().transpose()?;
            } else if host == RECEIVER
                && let Some(receive) = take_if_over(far, &mut receives)
            {
                let (outcome, mut inbox) = receive.finish();
                ensure!(outcome.is_ok() && inbox == messages[received], "bad message: {outcome:?}");
                clocks.spend(host, costs[host]);
                times[received][1] = clocks.now(host);
                received += 1;
                inbox.fill(0);
                inboxes.push_back(inbox);
            } else {
                // A host that has nothing to poll for must not hold the other up.
                clocks.spend(host, 1.0);
            }
        }
        Ok(times)
    }
}

/// Makes progress once, and takes the oldest request if that is over.
fn take_if_over<'a, B>(
    endpoint: &Endpoint,
    requests: &mut VecDeque<Request<'a, B>>,
) -> Option<Request<'a, B>> {
    requests.pop_front_if(|request| endpoint.test(request).is_some())
}
