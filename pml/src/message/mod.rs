//! Tagged messages.
//!
//! | Protocol | When | How |
//! |---|---|---|
//! | Inline | The BTL's `sendi` takes it | One fragment, and no request |
//! | Eager | Up to the rendezvous threshold, or twice that if scattered, with credit | One fragment or several, sent unasked |
//! | Rendezvous | Otherwise, or if synchronous | A header; the matching receive then gets the data, has it put, or has it pipelined |

mod back_pressure;
mod calls;
mod departed;
mod dropped;
mod race;
mod receive;
mod rendezvous;
mod send;

pub use back_pressure::Hold;
pub use calls::Line;
pub use race::Race;
pub use receive::{Arrival, Assembly};
pub use rendezvous::Rendezvous;
pub use send::Mode;
