//! The engine alone, in virtual time.

#![cfg_attr(not(test), allow(dead_code, reason = "`fuzz/` needs only a part of the rig"))]

#[cfg(test)]
mod bad_packets;
#[cfg(test)]
mod congestion;
pub mod fuzz;
#[cfg(test)]
mod host;
#[cfg(test)]
mod recovery;
mod rig;
#[cfg(test)]
mod schedule;
#[cfg(test)]
mod simulation;
mod target;
#[cfg(test)]
mod wire;
