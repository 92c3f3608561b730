//! One-sided access: keys to memory at its owner, and attachments to them at an origin.
//!
//! An origin attaches before its first operation, and the owner checks its key then. So the owner
//! knows who may touch its memory, and a key has ended only when each has detached or been
//! disconnected. The origin checks every operation against the key, so nothing bad ever reaches a
//! device, where it would cost the whole connection.
//!
//! An operation goes in one of three ways: by the origin's CPU if it has the memory mapped, by RDMA
//! if the blocks are long, and otherwise in fragments that the owner's engine applies.

mod access;
mod attachment;
mod claims;
mod control;
mod flush;
pub mod key;
mod memory;
mod owner;
mod postponed;
mod reduce;
pub mod site;
mod target;

pub use access::Route;
pub use attachment::{Attachment, AttachmentId, NOT_THROUGH_NIC};
pub use claims::LockKind;
pub use flush::{Afterwards, Puts};
pub use key::{KeyId, Rights};
pub use memory::{Atomics, Memory};
pub use owner::Windows;
pub use postponed::Postponed;
pub use reduce::{Number, Op, Reduction, ReductionWords};
pub use site::{Place, Site, SiteWords};
pub use target::MAX_FETCHING;
