//! The library as its users see it: every test but the adapters' goes through the public API.
//!
//! The `rig` runs a test on every BTL, bounds it in time, and gives it a process of its own if it
//! measures or restricts one. Each other module is a subject.

#[macro_use]
mod rig;

mod active;
mod adapters;
mod awaiting;
mod bad_input;
mod collectives;
mod copies;
mod deadlines;
mod deaths;
mod dropped;
mod failover;
mod flood;
mod forks;
mod futures;
mod huge;
mod layouts;
mod matching;
mod memory;
mod neighbours;
mod outages;
mod pages;
mod pairing;
mod peaks;
mod protocols;
mod rails;
mod registration;
mod requests;
mod sandbox;
mod services;
mod shutdown;
mod stalled_rails;
mod stalls;
mod stops;
mod strangers;
mod truncation;
mod undelivered;
mod waiting;
mod windows;
