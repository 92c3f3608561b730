//! The control channel: its handshake, and the wire-up that follows.

#![no_main]

use byway_btl::testing::fuzz::handshake;
use byway_pml::fuzz::wireup;

libfuzzer_sys::fuzz_target!(|data: &[u8]| byway_fuzz::run(&[handshake, wireup], data));
