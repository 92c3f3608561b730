//! The lengths at which algorithms change. Every member must choose alike, so none depends on what only
//! one of them knows. The simulator has less of each, so that short buffers reach every algorithm.

const fn length(real: usize, simulated: usize) -> usize {
    if cfg!(test) { simulated } else { real }
}

/// Up to this length a reduction goes whole, since the number of steps matters more than the bytes.
pub const SHORT_REDUCTION: usize = length(8 << 10, 64);
/// The same for a broadcast, and for all the parts of a gather or a scatter. It is no less than the last.
pub const SHORT_MOVE: usize = length(64 << 10, 256);
/// From this length a block takes so long that a ring's many steps cost nothing more.
pub const RING_BLOCK: usize = length(32 << 10, 48);
/// Up to this length of a part, an alltoall is quicker in few messages than in few bytes.
pub const BRUCK_BLOCK: usize = length(256, 16);
/// With fewer members than this, Bruck's alltoall saves no messages worth its copies.
pub const BRUCK_MEMBERS: usize = 8;
/// The members that one exchanges with at once, when it has a message for each.
pub const BATCH: usize = length(16, 3);

/// A segment on one host has this much for each member. It is sent unasked, and stays in a core's cache.
pub const HOST_BLOCK: usize = length(128 << 10, 96);
/// A segment has this much for each host that it crosses to, which fills a fast link.
pub const NETWORK_BLOCK: usize = length(512 << 10, 512);
/// The longest segment, which bounds a call's scratch memory.
pub const MAX_SEGMENT: usize = length(4 << 20, 4096);
/// The segments of a call that are under way at once.
pub const STRANDS: usize = 4;
/// The calls on a group that are under way at once. Later ones wait their turn.
pub const CALLS: u64 = length(16, 3) as u64;
