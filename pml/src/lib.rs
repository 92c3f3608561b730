//! Byway's point-to-point messaging layer.
//!
//! A [`Worker`] is an endpoint: an engine, a lock and a progress thread. Entering it gives a [`Core`],
//! whose calls start operations and never wait. The worker has the one loop that does wait. The engine
//! knows its transports only through the BTL contract.
//!
//! **This crate is for Byway's own front ends, and may change in any release.** A program uses `byway`,
//! which re-exports the types that it needs.
//!
//! Each module is a layer, and imports only from those before it in this list.
//!
//! | Module | Job |
//! |---|---|
//! | `types` | Names, envelopes and errors |
//! | `wire` | The formats of headers and keys |
//! | `op` | Operations, and how they complete |
//! | `mem` | Registrations, reused vectors and reductions |
//! | `gpu` | Waiting for kernels, and copies through pinned memory |
//! | `channel` | Ordered, reliable delivery over any rails |
//! | `bulk` | Long transfers: striping, staging and retrying |
//! | `tag` | Tagged messages |
//! | `rma` | One-sided access |
//! | `coll` | Collectives |
//! | `engine` | Routing, progress and teardown |
//! | `worker` | Locking and waiting |

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("Byway's wire format is that of a 64-bit little-endian host");

mod bulk;
mod channel;
mod clock;
mod coll;
mod engine;
#[cfg(any(test, feature = "testing"))]
pub mod fuzz;
mod gpu;
mod mem;
mod op;
mod rma;
#[cfg(test)]
mod simulation;
#[cfg(any(test, feature = "testing"))]
pub mod switchboard;
mod sync;
mod tag;
mod types;
mod unwind;
mod wire;
mod worker;

pub use channel::{CREDIT_RANGE, Settings};
pub use coll::{Buffers, Collective, CollectiveKind, Group, Parts, Rank, digest, job_group};
pub use engine::Core;
pub use half::{bf16, f16};
pub use mem::{
    Combination, Combiner, CustomReductions, ElementType, Locatable, Located, Number, Op, Reduction,
};
pub use op::{BySlot, Loan, Started};
pub use rma::{
    Access, Action, Arena, ArenaName, Atomics, AttachmentId, Direction, LockKind, Memory,
    PageIndex, PagedAccess, Pages, Paging, Signal,
};
pub use tag::{Mode, UnexpectedMessage};
pub use types::{
    Activity, Bucket, Context, Counters, EndpointName, Envelope, Error, Event, Histogram, KeyId,
    LaneTelemetry, MAX_OUTSTANDING, MAX_RAILS, NO_PEER, OpId, Pattern, Peer, PeerTelemetry,
    Protocols, Queues, RailChoice, RailCounters, RailState, Result, Rights, Status, Tag, Telemetry,
    TransferTimes, WindowBytes,
};
pub use wire::Place;
pub use worker::{BiasedLock, Entered, Watch, Worker, WorkerRef, wait_on_workers};
