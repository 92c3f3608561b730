//! PMI-1 lines, at a rank and at `byway run`.

#![no_main]

#[path = "../../../cli/src/run/fuzz.rs"]
mod fuzz;
#[expect(dead_code, reason = "only `byway run` sees ranks end")]
#[path = "../../../cli/src/run/pmi.rs"]
mod pmi;

libfuzzer_sys::fuzz_target!(|data: &[u8]| byway_fuzz::run(
    &[byway::pmi_client, fuzz::pmi_server],
    data
));
