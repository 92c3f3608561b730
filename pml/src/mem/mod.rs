//! Memory: registering it with the rails, reusing it, and combining numbers in it.
//!
//! Registration is a BTL's own business, so whoever calls this layer lends it the BTLs.

mod combine;
mod element;
mod handle;
mod kernels;
mod number;
mod pool;
mod recurrence;
mod reduce;
mod registry;

pub use combine::Combiner;
pub use element::{ElementType, Locatable, Located};
pub use handle::MemoryHandle;
pub use kernels::Combination;
pub use number::{Number, Op};
pub use pool::Pool;
pub use reduce::{CustomReductions, Reduction};
pub use registry::{CHUNK, Registry, warn_of_staging};
