//! What every layer of Byway needs in order to live in a process that is not its own: one that may
//! fork or exit at any moment, and whose memory other threads, processes and devices write.
//!
//! **This crate is Byway's inside, and may change in any release.**

mod lifetime;
pub mod racy;

pub use lifetime::{Origin, Resident, Uninherited, enrol};
