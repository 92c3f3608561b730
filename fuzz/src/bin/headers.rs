//! The PML's headers, and the frames and rings that carry them.

#![no_main]

use byway_btl::testing::fuzz::{sm_rings, tcp_frames, verbs_frames};
use byway_pml::fuzz::headers;

libfuzzer_sys::fuzz_target!(|data: &[u8]| byway_fuzz::run(
    &[headers, sm_rings, tcp_frames, verbs_frames],
    data
));
