//! Endpoints' addresses, and each BTL's locators and cards.

#![no_main]

use byway_btl::testing::fuzz::{address, sm_cards, tcp_cards, verbs_cards};

libfuzzer_sys::fuzz_target!(|data: &[u8]| byway_fuzz::run(
    &[address, sm_cards, tcp_cards, verbs_cards],
    data
));
