//! Frames at the RoCE engine.

#![no_main]

use byway_verbs::roce::fuzz::packets;

libfuzzer_sys::fuzz_target!(|data: &[u8]| byway_fuzz::run(&[packets], data));
