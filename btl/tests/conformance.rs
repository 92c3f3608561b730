//! The conformance suite on `self`, `sm` and the mocks.

use byway_btl::own::Own;
use byway_btl::sm::{DEFAULT_SLOTS, Sm};
use byway_btl::testing::{Bench, Mock, Probe, Quirks};
use byway_btl::{Path, conformance};

fn this_process() -> Path {
    Path::Unix { pid: Some(std::process::id()) }
}

fn sm(slots: u32) -> Bench<Sm> {
    // SAFETY: a bench gives each card to the other end alone.
    let open = || unsafe { Sm::open(slots) }.unwrap();
    Bench::new(open(), open(), this_process())
}

fn mock<const KEY: usize>(quirks: Quirks) -> Bench<Mock<KEY>> {
    Bench::new(Mock::new(quirks.clone()), Mock::new(quirks), this_process())
}

fn slow_to_quiesce() -> Quirks {
    let probe = Probe { quiesce_refusals: 5.into(), ..Probe::default() };
    Quirks { probe: probe.into(), ..Quirks::default() }
}

conformance!(own, Bench::own(Own::default()));
conformance!(shared_memory, sm(DEFAULT_SLOTS));
conformance!(two_slot_rings, sm(2));
conformance!(no_key, mock::<0>(Quirks::default()));
conformance!(key_of_64_bytes, mock::<64>(Quirks { put: false, ..Quirks::default() }));
conformance!(key_of_256_bytes, mock::<256>(Quirks { get: false, ..Quirks::default() }));
conformance!(in_place, mock::<8>(Quirks { in_place: true, ..Quirks::default() }));
conformance!(slow_quiescence, mock::<8>(slow_to_quiesce()));
conformance!(no_rdma, mock::<0>(Quirks { put: false, get: false, ..Quirks::default() }));
