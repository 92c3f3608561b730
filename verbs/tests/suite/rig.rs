//! Two connected ends, sized to fit even the smallest device.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use byway_verbs::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub const DEPTH: u32 = 8;
pub const MEMORY: usize = 64 << 10;
pub const SIGNALLED: SendFlags = SendFlags::SIGNALLED;
pub const UNSIGNALLED: SendFlags = SendFlags::empty();

/// Long enough for an emulated guest on a busy host.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The devices that the two ends are on, which may be the same.
pub type Devices<A, B = A> = (Device<A>, Device<B>);

/// A queue pair with a completion queue and a region that allows everything.
pub struct End<P: Provider> {
    pub domain: ProtectionDomain<P>,
    pub cq: CompletionQueue<P>,
    pub qp: QueuePair<P>,
    pub memory: MemoryRegion<P>,
}

/// Two ends that are not yet connected.
pub fn ends<A: Provider, B: Provider>(devices: &Devices<A, B>) -> (End<A>, End<B>) {
    (End::new(&devices.0), End::new(&devices.1))
}

pub fn pair<A: Provider, B: Provider>(devices: &Devices<A, B>) -> (End<A>, End<B>) {
    let (mut a, mut b) = ends(devices);
    connect(&mut a.qp, &mut b.qp);
    (a, b)
}

pub fn connect(a: &mut QueuePair<impl Provider>, b: &mut QueuePair<impl Provider>) {
    a.connect(&b.address()).unwrap();
    b.connect(&a.address()).unwrap();
}

pub fn queue_pair<P: Provider>(
    domain: &ProtectionDomain<P>,
    cq: &CompletionQueue<P>,
    shared: Option<&SharedReceiveQueue<P>>,
) -> QueuePair<P> {
    let entries = domain.device().limits().send_entries.min(3);
    let config = QueuePairConfig::new(
        cq,
        SendCapacity { depth: DEPTH, entries, inline: 64 },
        shared.map_or(Receives::Own(ReceiveCapacity { depth: DEPTH, entries }), Receives::Shared),
    );
    QueuePair::new(domain, &config).unwrap()
}

impl<P: Provider> End<P> {
    pub fn new(device: &Device<P>) -> Self {
        Self::with_completions(device, 256)
    }

    pub fn with_completions(device: &Device<P>, depth: u32) -> Self {
        let domain = ProtectionDomain::new(device).unwrap();
        let cq = CompletionQueue::new(device, depth).unwrap();
        let qp = queue_pair(&domain, &cq, None);
        let memory = MemoryRegion::new(&domain, MEMORY, Access::all()).unwrap();
        Self { domain, cq, qp, memory }
    }

    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        self.memory.sge(offset, len).unwrap()
    }

    /// Stores `bytes` at `offset`, and names them.
    pub fn stage(&self, offset: usize, bytes: &[u8]) -> Sge {
        self.memory.write(offset, bytes).unwrap();
        self.sge(offset, bytes.len())
    }

    pub fn at(&self, offset: usize) -> RemoteAddress {
        self.memory.remote(offset).unwrap()
    }

    pub fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(offset, &mut bytes).unwrap();
        bytes
    }

    pub fn receive(&mut self, id: u64, offset: usize, len: usize) {
        let buffer = self.sge(offset, len);
        // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
        unsafe { self.qp.post_receives([(id, [buffer])]) }.unwrap();
    }

    /// Posts one signalled request and waits for it.
    pub fn run(&mut self, operation: Operation<'_, '_>) -> Completion {
        self.qp.post(99, SIGNALLED, operation).unwrap();
        let completion = self.next();
        assert_eq!((completion.id(), completion.qp()), (99, self.qp.number()));
        completion
    }

    pub fn try_next(&mut self) -> Option<Completion> {
        let mut batch = [Completion::default()];
        (self.cq.poll(&mut batch).unwrap() == 1).then_some(batch[0])
    }

    pub fn next(&mut self) -> Completion {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(completion) = self.try_next() {
                return completion;
            }
            assert!(Instant::now() < deadline, "no completion came");
            std::thread::yield_now();
        }
    }

    /// The id and status of the next completion.
    pub fn outcome(&mut self) -> (u64, Status) {
        let completion = self.next();
        (completion.id(), completion.status())
    }
}

pub fn send(list: &[Sge]) -> Operation<'_, 'static> {
    Operation::Send { data: Payload::Registered(list), immediate: None }
}

pub fn write(list: &[Sge], to: RemoteAddress) -> Operation<'_, 'static> {
    Operation::Write { data: Payload::Registered(list), to, immediate: None }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

pub fn readable(fd: impl AsFd, within: Duration) -> bool {
    let timeout = Timespec::try_from(within).unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

#[track_caller]
pub fn assert_says<T: std::fmt::Debug>(result: Result<T>, phrases: &[&str]) {
    let message = result.unwrap_err().to_string();
    for phrase in phrases {
        assert!(message.contains(phrase), "{message:?} lacks {phrase:?}");
    }
}
