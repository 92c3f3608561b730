//! What a BTL declares about itself. The PML bases every choice on this alone.

use std::time::Duration;

/// The longest header that a fragment may have.
pub const MAX_HEADER: usize = 128;

/// The smallest eager limit that a BTL may declare: room for a segment from each of several rails.
pub const MIN_EAGER_LIMIT: usize = 2048;

/// A BTL's limits and costs. Sizes count payload bytes; a header comes on top.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attributes {
    /// The protocol, such as `verbs`. Only rails of one kind are linked to each other.
    pub kind: &'static str,
    /// This rail as a user would ask for it, such as `verbs:mlx5_0`.
    pub name: String,
    /// The most that the first fragment of a message carries.
    pub eager_limit: usize,
    /// The most that any fragment carries. At least the eager limit.
    pub max_fragment: usize,
    /// The longest message that is faster sent unasked, in several fragments, than by rendezvous.
    pub rendezvous_threshold: usize,
    /// The rough one-way time of a small fragment. The quickest rail carries eager traffic.
    pub latency: Duration,
    /// The rough bytes per second, which breaks ties in latency.
    pub bandwidth: u64,
    /// A peer's traffic takes only the most exclusive rails that reach it.
    pub exclusivity: u8,
    /// Its links can fail while both ends live. Less exclusive networks then stand by for it.
    pub is_network: bool,
    /// It reaches every endpoint of this host that has it, and its fragments lie in memory that both ends map.
    /// Collectives then work within each host first, in segments that suit the caches, and combine values where they lie.
    pub shares_memory: bool,
    /// The most [patience](crate::Btl::set_patience) that a link can have, or zero if links fail
    /// while the peer's process is stopped. If it is short of the silence timeout, the PML keeps
    /// copies of what it sends, and replaces a link that fails.
    pub endurance: Duration,
    /// One-sided access, if the BTL has any.
    pub rdma: Option<Rdma>,
}

impl Attributes {
    /// Those of a slow network with the least fragment and no RDMA. Set what is better.
    pub fn new(kind: &'static str) -> Self {
        Self {
            kind,
            name: kind.into(),
            eager_limit: MIN_EAGER_LIMIT,
            max_fragment: MIN_EAGER_LIMIT,
            rendezvous_threshold: 64 << 10,
            latency: Duration::from_micros(100),
            bandwidth: 100_000_000,
            exclusivity: 0,
            is_network: true,
            shares_memory: false,
            endurance: Duration::MAX,
            rdma: None,
        }
    }
}

/// A BTL's one-sided capabilities. What it lacks, the PML emulates over fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rdma {
    /// The length of the BTL's segment struct.
    pub segment_len: usize,
    /// The most that one put or get moves.
    pub max_transfer: usize,
    /// The most that one put or get moves from or to local memory that is not registered.
    pub unregistered_limit: usize,
    /// The length from which registering a buffer for one transfer is quicker than copying it. It is 0
    /// unless the link is so fast that either would hold it up.
    pub break_even: usize,
    /// It can write a peer's memory.
    pub put: bool,
    /// It can read a peer's memory.
    pub get: bool,
    /// It has 64-bit fetch-and-add and compare-and-swap.
    pub atomics: bool,
    /// It can map a peer's shareable memory into this process.
    pub map: bool,
    /// The caller's CPU does the moving, so a transfer is fastest if both ends take a part.
    pub cpu_driven: bool,
}

impl Rdma {
    /// No capability yet, for a BTL that needs all memory registered. Set what it has.
    pub fn new(segment_len: usize, max_transfer: usize) -> Self {
        Self {
            segment_len,
            max_transfer,
            unregistered_limit: 0,
            break_even: 0,
            put: false,
            get: false,
            atomics: false,
            map: false,
            cpu_driven: false,
        }
    }

    /// Whether a registration pins pages, and so takes time and has a limit.
    pub fn pins(&self) -> bool {
        self.unregistered_limit < usize::MAX
    }
}
