//! A BTL on the simulated [network](super::network), with attributes that the seed chooses.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use byway_btl::gpu::GpuRef;
use byway_btl::*;
use fastrand::Rng;
use zerocopy::IntoBytes;

use super::gpu::{is_on_gpu, on_host};
use super::network::{Answer, End, Loan, Medium, Network, Packet, SILENCE, Shared, Spot};

type Key = [u8; 8];

/// What all ranks' rails on one network have in common.
#[derive(Clone)]
pub struct Design {
    pub attributes: Attributes,
    medium: Medium,
    works_in_place: bool,
    refuses_some_registrations: bool,
    /// How far it is from the GPUs, if it reaches them.
    gpu_distance: Option<u8>,
    /// Its addresses do not tell which of a peer's rails are on its network.
    pub is_vague: bool,
    /// It reaches only its own endpoint.
    is_own: bool,
}

impl Design {
    pub fn random(rng: &mut Rng, rail: usize) -> Self {
        let (eager_limit, moves) = (MIN_EAGER_LIMIT << rng.u8(..2), rng.u8(..6));
        let mut rdma = Rdma::new(Segment::<Key>::LEN, 16 << 10 << rng.u8(..4));
        rdma.unregistered_limit = 256 << rng.u8(..4);
        (rdma.put, rdma.get, rdma.atomics) = (moves != 0, moves != 1, true);
        rdma.cpu_driven = moves == 2;
        if rdma.cpu_driven && rng.u8(..4) > 0 {
            rdma.unregistered_limit = usize::MAX;
        }
        if rdma.pins() && rng.u8(..3) == 0 {
            rdma.break_even = 16 << 10;
        }
        let mut attributes = Attributes::new("simulated");
        attributes.name = format!("simulated:{rail}");
        attributes.eager_limit = eager_limit;
        attributes.max_fragment = eager_limit << rng.u8(..5);
        attributes.rendezvous_threshold = 3 * eager_limit;
        attributes.latency = Duration::from_micros(rng.u64(1..20));
        attributes.exclusivity = if rng.u8(..4) == 0 { 1 } else { 2 };
        attributes.endurance = if rng.bool() { Duration::MAX } else { Duration::ZERO };
        attributes.rdma = (rng.u8(..4) > 0).then_some(rdma);
        let (delay, depth) = (1 << rng.u8(..4), 2 << rng.u8(..4));
        let drain = [0, 0, 10, 60][rng.usize(..4)];
        let medium = Medium { delay, depth, tells_of_closing: rng.bool(), drain };
        let (works_in_place, refuses_some_registrations) = (rng.bool(), rng.u8(..8) == 0);
        let (gpu_distance, is_vague) = (rng.bool().then(|| rng.u8(..2)), false);
        Self {
            attributes,
            medium,
            works_in_place,
            refuses_some_registrations,
            gpu_distance,
            is_vague,
            is_own: false,
        }
    }

    /// An endpoint's link to itself, over which a collective has a GPU copy.
    pub fn own(rng: &mut Rng) -> Self {
        let mut design = Self { is_own: true, ..Self::random(rng, 0) };
        let Attributes { kind, name, is_network, rdma, .. } = &mut design.attributes;
        (*kind, *name, *is_network) = ("own", "own".into(), false);
        *rdma = rdma.filter(|it| it.cpu_driven);
        rdma.iter_mut().for_each(|it| it.atomics = false);
        design
    }
}

pub struct Rail {
    rank: usize,
    index: usize,
    design: Design,
    network: Shared,
    links: Vec<usize>,
    draining: Vec<usize>,
    staged: (Vec<u8>, Vec<u8>),
    /// Its registrations that are not revoked.
    pub registered: Vec<u32>,
}

impl Rail {
    pub fn new((rank, index): (usize, usize), design: Design, network: Shared) -> Self {
        let (links, draining, staged, registered) = Default::default();
        Self { rank, index, design, network, links, draining, staged, registered }
    }

    /// Whether one of its links would wake a rank that sleeps.
    pub fn has_news(&self) -> bool {
        let network = self.network.get();
        self.links.iter().map(|&link| &network.ends[link]).any(|end| {
            end.was_busy
                || !end.arrived.is_empty()
                || end.fails_at.is_some_and(|at| at <= network.tick)
        })
    }

    fn is_busy(&self, link: Link) -> bool {
        assert!(self.links.contains(&(link.0 as usize)), "a link was used after its end");
        let mut network = self.network.get();
        let is_busy = network.ends[link.0 as usize].queued.len() >= self.design.medium.depth;
        network.ends[link.0 as usize].was_busy |= is_busy;
        is_busy.then(|| network.tally.add("fault: busy link", 1)).is_some()
    }

    fn queue(&self, link: Link, packet: Packet, loan: Loan) {
        self.network.get().ends[link.0 as usize].queued.push_back((packet, loan));
    }

    fn post(&self, link: Link, packet: Packet) -> Attempt {
        Ok((!self.is_busy(link)).then(|| self.queue(link, packet, None)).map(|()| Posted::Pending))
    }

    fn prepare(
        &mut self,
        link: Link,
        header: &[u8],
        data: &mut Source,
        limit: usize,
    ) -> Option<Descriptor> {
        let len = data.len().min(limit);
        if self.design.works_in_place && len > 64 && data.convertor().address().is_some() {
            let (descriptor, _) = self.alloc(link, header, 0)?;
            let in_place = data.take_in_place(len).map(|bytes| bytes.cast());
            return Some(Descriptor { len, in_place, ..descriptor });
        }
        let (descriptor, room) = self.alloc(link, header, len)?;
        data.pack(room);
        Some(descriptor)
    }

    /// Checks the local side of a put or get, and finds the remote one.
    fn locate(&self, local: Local, remote: Remote, allows: fn(Access) -> bool) -> Spot {
        let (rdma, len) = (self.design.attributes.rdma.unwrap(), local.memory.len());
        assert!(len <= rdma.max_transfer);
        match local.registration {
            Some(Registration(key)) => {
                let spot = Spot { key: key as usize, address: local.memory.addr() };
                self.network.get().open(spot, len, allows);
            }
            None => assert!(len <= rdma.unregistered_limit),
        }
        spot_of(remote, len)
    }

    /// The first piece of a list, at the host's address for it if it is a GPU's.
    fn first_of<'a>(&self, list: &List<'a>) -> (Local, Remote<'a>) {
        let (local, remote) = list.sides(&list.pieces[0]);
        assert_eq!(list.gpu.is_some(), is_on_gpu(local.memory.cast()));
        assert!(list.gpu.is_none() || self.design.gpu_distance.is_some());
        (Local::new(on_host(local.memory), local.registration), remote)
    }

    /// Does a put or a get at once, as a CPU would, unless the link is cut.
    fn copy(&self, link: Link, (local, spot): (Local, Spot), is_put: bool) -> Attempt {
        if self.is_busy(link) || !self.network.get().can_copy(link.0 as usize) {
            return Ok(None);
        }
        let allows =
            if is_put { |it: Access| it.remote_write } else { |it: Access| it.remote_read };
        let mut network = self.network.get();
        let remote = network.open(spot, local.memory.len(), allows);
        let (from, to) = if is_put { (local.memory, remote) } else { (remote, local.memory) };
        // SAFETY: the caller lends one side, and the other is registered.
        unsafe { (*to).copy_from_slice(&*from) };
        network.tally.add("protocol: copy by a CPU", 1);
        Ok(Some(Posted::Done))
    }

    /// Joins an end to one on another network. A probe fails only after a long time.
    fn connect_across(&self, near: usize, is_initiator: bool) -> Result<Linked, Error> {
        let mut network = self.network.get();
        if network.rng.u8(..8) == 0 {
            network.tally.add("fault: address did not resolve", 1);
            return Err(Error::TimedOut("nobody answered".into()));
        }
        if !is_initiator {
            return Ok(Linked::Up);
        }
        network.tally.add("fault: probe of another network", 1);
        network.ends[near].fails_at = Some(network.tick + network.rng.u64(..250));
        Ok(Linked::Probing)
    }

    fn is_cpu_driven(&self) -> bool {
        self.design.attributes.rdma.is_some_and(|it| it.cpu_driven)
    }

    /// Hands over the first thing that has arrived, and says whether there may be more.
    fn deliver(&self, network: &mut Network, link: usize, sink: &mut impl Sink) -> bool {
        let End { peer, arrived, landing, .. } = &mut network.ends[link];
        if let Some(Packet::Fragment(header, payload)) = arrived.front()
            && self.design.works_in_place
            && landing.is_none()
            && let Some(place) = sink.landing(*peer, header, payload.len())
        {
            // SAFETY: the sink vouches for room for the whole payload.
            unsafe { place.copy_from(payload.as_ptr(), payload.len() / 2) };
            *landing = Some(place);
            return network.rng.bool();
        }
        match (arrived.pop_front(), landing.take()) {
            (Some(Packet::Fragment(header, payload)), Some(place)) => {
                // SAFETY: as above.
                unsafe { place.copy_from(payload.as_ptr(), payload.len()) };
                sink.landed(*peer, &header, payload.len());
            }
            (Some(Packet::Fragment(header, payload)), None) => {
                sink.fragment(*peer, &header, &payload);
            }
            (Some(Packet::Answer(Answer::Done(token, value))), _) => {
                sink.completed(*peer, token, value);
            }
            (Some(Packet::Answer(Answer::Read(to, bytes, token))), _) => {
                // SAFETY: the memory is lent until the completion.
                unsafe { (*to).copy_from_slice(&bytes) };
                sink.completed(*peer, token, 0);
            }
            (Some(Packet::Answer(Answer::Probed)), _) => sink.link_up(*peer, Link(link as u32)),
            _ => return false,
        }
        true
    }
}

fn spot_of(remote: Remote, len: usize) -> Spot {
    let segment = Segment::<Key>::parse(remote.segment).unwrap();
    let address = segment.locate(remote.offset, len).unwrap() as usize;
    Spot { key: usize::from_le_bytes(segment.key()), address }
}

// SAFETY: closing an end drops its loans and the answers for it, and stops what is on its way there.
unsafe impl Btl for Rail {
    fn attributes(&self) -> &Attributes {
        &self.design.attributes
    }

    fn locator(&self) -> Vec<u8> {
        vec![self.index as u8]
    }

    fn affinity(&self, path: Path, locator: &[u8]) -> Result<u8, Error> {
        let Design { is_vague, is_own, .. } = self.design;
        let may_reach = is_own || is_vague || locator == [self.index as u8];
        (may_reach && is_own == (path == Path::Own)).then_some(0).ok_or(Error::Closed)
    }

    fn offer(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        let mut network = self.network.get();
        let link = network.ends.len();
        network.ends.push(End {
            rank: self.rank,
            rail: self.index,
            peer: contact.peer,
            medium: self.design.medium,
            far: None,
            is_open: true,
            is_patient: false,
            queued: VecDeque::new(),
            flying: VecDeque::new(),
            arrived: VecDeque::new(),
            landing: None,
            fails_at: None,
            quiet_at: None,
            was_busy: false,
        });
        self.links.push(link);
        Ok((Link(link as u32), Card { bytes: link.to_le_bytes().into(), descriptors: Vec::new() }))
    }

    fn connect(&mut self, link: Link, card: Card) -> Result<Linked, Error> {
        let (near, far) = (link.0 as usize, usize::from_le_bytes(card.bytes.try_into().unwrap()));
        if self.network.get().ends[far].rail != self.index {
            return self.connect_across(near, near < far);
        }
        self.network.get().ends[near].far = Some(far);
        // The initiator offers first.
        if near >= far {
            return Ok(Linked::Up);
        }
        self.queue(link, Packet::Probe, None);
        Ok(Linked::Probing)
    }

    fn set_patience(&mut self, link: Link, patience: Duration) {
        self.network.get().ends[link.0 as usize].is_patient =
            patience.min(self.design.attributes.endurance) >= SILENCE;
    }

    fn quiesce(&mut self, link: Link) -> bool {
        let (index, mut network) = (link.0 as usize, self.network.get());
        self.draining.extend(self.links.extract_if(.., |&mut it| it == index));
        let (tick, wait) = (network.tick, network.rng.u64(..=self.design.medium.drain));
        let is_quiet = *network.ends[index].quiet_at.get_or_insert(tick + wait) <= tick;
        network.tally.add("fault: link slow to drain", (!is_quiet).into());
        is_quiet
    }

    fn disconnect(&mut self, link: Link) {
        assert!(self.quiesce(link), "the engine waited for a link to drain");
        let position = self.draining.iter().position(|&it| it == link.0 as usize);
        self.network.get().close(self.draining.remove(position.expect("a link ends once")));
    }

    fn sendi(&mut self, link: Link, header: &[u8], data: &mut Source, urgency: Urgency) -> Sendi {
        match self.prepare(link, header, data, self.design.attributes.eager_limit) {
            None => Sendi::Busy,
            Some(descriptor) if descriptor.len > 64 => Sendi::Prepared(descriptor),
            Some(descriptor) => {
                // SAFETY: the descriptor is the last one made, and is not in place.
                let _done = unsafe { self.send(link, descriptor, Token(0), urgency) };
                Sendi::Sent
            }
        }
    }

    fn alloc(&mut self, link: Link, header: &[u8], len: usize) -> Option<(Descriptor, &mut [u8])> {
        assert!(len <= self.design.attributes.max_fragment);
        if self.is_busy(link) {
            return None;
        }
        self.staged = (header.into(), vec![0; len]);
        Some((Descriptor { slot: 0, len, in_place: None }, &mut self.staged.1))
    }

    fn prepare_src(&mut self, link: Link, header: &[u8], data: &mut Source) -> Option<Descriptor> {
        self.prepare(link, header, data, self.design.attributes.max_fragment)
    }

    unsafe fn send(&mut self, link: Link, what: Descriptor, token: Token, _: Urgency) -> Posted {
        let (header, payload) = std::mem::take(&mut self.staged);
        let loan = what.in_place.map(|at| (std::ptr::slice_from_raw_parts(at, what.len), token));
        self.queue(link, Packet::Fragment(header, payload), loan);
        if loan.is_some() { Posted::Pending } else { Posted::Done }
    }

    unsafe fn register(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        let mut network = self.network.get();
        // The windows are registered before the first tick.
        if self.design.refuses_some_registrations && network.tick > 0 && network.rng.bool() {
            network.tally.add("fault: refused registration", 1);
            return Err(Error::Unsupported("registration"));
        }
        self.registered.push(network.regions.len() as u32);
        assert_eq!(region.gpu.is_some(), is_on_gpu(region.memory.cast()));
        assert!(region.gpu.is_none() || self.design.gpu_distance.is_some());
        network.regions.push(Some((on_host(region.memory), region.access)));
        Ok(Registration(network.regions.len() as u32 - 1))
    }

    /// It is only a hint, so any answer must do.
    fn caching(&self, _: Region<'_>) -> Caching {
        [Caching::Cached, Caching::Willing, Caching::Unwilling][self.network.get().rng.usize(..3)]
    }

    fn segment(&self, Registration(key): Registration, out: &mut Vec<u8>) {
        let (memory, _) = self.network.get().regions[key as usize].unwrap();
        out.extend(Segment::new(memory, u64::from(key).to_le_bytes()).as_bytes());
    }

    fn revoke(&mut self, Registration(key): Registration) {
        self.network.get().regions[key as usize].take().expect("a registration ends once");
        self.registered.retain(|&it| it != key);
    }

    unsafe fn put(&mut self, link: Link, from: Local, to: Remote, token: Token) -> Attempt {
        let spot = self.locate(from, to, |_| true);
        if self.is_cpu_driven() {
            return self.copy(link, (from, spot), true);
        }
        if self.is_busy(link) {
            return Ok(None);
        }
        if from.registration.is_some() {
            self.queue(link, Packet::Write(spot, Vec::new()), Some((from.memory, token)));
            return Ok(Some(Posted::Pending));
        }
        // SAFETY: the caller lends the memory.
        self.queue(link, Packet::Write(spot, unsafe { &*from.memory }.into()), None);
        Ok(Some(Posted::Done))
    }

    unsafe fn get(&mut self, link: Link, to: Local, from: Remote, token: Token) -> Attempt {
        let spot = self.locate(to, from, |it| it.local_write);
        if self.is_cpu_driven() {
            return self.copy(link, (to, spot), false);
        }
        self.post(link, Packet::Read(spot, to.memory, token))
    }

    fn gpu_distance(&mut self, _: GpuRef) -> Result<u8, Error> {
        self.design.gpu_distance.ok_or(Error::Unsupported("GPU memory"))
    }

    unsafe fn put_list(&mut self, link: Link, list: List, token: Token) -> ListAttempt {
        let (from, to) = self.first_of(&list);
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.put(link, from, to, token) }?.map(|posted| (1, posted)))
    }

    unsafe fn get_list(&mut self, link: Link, list: List, token: Token) -> ListAttempt {
        let (to, from) = self.first_of(&list);
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.get(link, to, from, token) }?.map(|posted| (1, posted)))
    }

    unsafe fn atomic(&mut self, link: Link, op: Atomic, at: Remote, token: Token) -> Attempt {
        self.post(link, Packet::Atomic(spot_of(at, 8), op, token))
    }

    fn flush(&mut self, link: Link, token: Token) -> Attempt {
        self.post(link, Packet::Flush(token))
    }

    fn poll(&mut self, _: Instant, sink: &mut impl Sink) {
        let mut network = self.network.get();
        for &link in &self.links {
            network.ends[link].was_busy = false;
            while self.deliver(&mut network, link, sink) {}
            let end = &network.ends[link];
            if end.fails_at.is_some_and(|tick| tick <= network.tick) {
                sink.link_down(end.peer, Link(link as u32), Error::Closed);
            }
        }
    }

    fn arm(&mut self) -> Armed {
        Armed::Until(None)
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        let mut network = self.network.get();
        self.links.iter().chain(&self.draining).for_each(|&link| network.close(link));
        self.registered.iter().for_each(|&key| network.regions[key as usize] = None);
    }
}
