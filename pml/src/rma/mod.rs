//! One-sided access: keys to memory at its [`Owner`], and attachments to them at an [`Origin`].
//!
//! An origin attaches before its first operation, and the owner checks its key then. So the owner
//! knows who may touch its memory, and a key has ended only when each has detached or been
//! disconnected. The origin checks every operation against the key, so nothing bad ever reaches a
//! device, where it would cost the whole connection.
//!
//! An operation goes in one of three ways: by the origin's CPU if it has the memory mapped, by RDMA
//! if the blocks are long, and otherwise in fragments that the owner's engine applies.

mod arena;
mod memory;
mod mutex;
mod origin;
mod owner;
mod pages;

pub use crate::bulk::Direction;
pub use arena::{Arena, ArenaName};
pub use memory::{Atomics, Memory};
pub use origin::{Access, Action, AttachmentId, Origin, PagedAccess, Signal};
pub use owner::{LockKind, Owner};
pub use pages::{PageIndex, Pages, Paging};

/// What an accumulate, an atomic or a signal gets if its window or any of its buffers is a GPU's.
const NOT_ON_GPU: crate::types::Error =
    crate::types::Error::Misuse("accumulates, atomics and signals do not work on GPU memory");

/// The batches of pages that an origin may have under way with one owner.
const MAX_BATCHES: usize = 16;
/// The most bytes in one. The simulator has fewer, so that its transfers have many.
const LONGEST_BATCH: usize = if cfg!(test) { 64 << 10 } else { 1 << 20 };

/// The bytes of accumulates that an origin may have sent, and not yet heard to be applied. The owner
/// may have to store them while the window's mutex is held, and likewise the old values that they
/// fetch. The simulator has less, so that it often runs out.
pub const ACCUMULATE_CREDIT: usize = if cfg!(test) { 8 << 10 } else { 2 << 20 };

/// What an accumulate of `len` bytes takes of that credit.
fn accumulate_cost(len: usize) -> usize {
    len.next_multiple_of(crate::bulk::ACCUMULATE_UNIT)
}
