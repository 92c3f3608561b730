//! Packed keys, segments and sites.

#![no_main]

use byway_pml::fuzz::keys;

libfuzzer_sys::fuzz_target!(|data: &[u8]| byway_fuzz::run(&[keys], data));
