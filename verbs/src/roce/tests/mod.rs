//! The engine alone, in virtual time.

mod bad_packets;
mod congestion;
mod host;
mod rig;
mod schedule;
mod simulation;
mod wire;
