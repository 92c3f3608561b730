//! Windows.
//!
//! Each rank's part is a window of the core's, with one key. The ranks gather the ids of those keys, and each attaches
//! to another only when it first opens an [epoch](epochs) there. The core then checks, orders and carries every access.

mod access;
mod epochs;
mod exposure;
pub mod memory;
mod reductions;
mod regions;
mod target;
mod win;

pub use self::access::{Pending, Remote, let_run};
pub use self::exposure::{Exposure, Flavor};
pub use self::reductions::Update;
pub use self::win::Win;
