//! The registration cache, on a fake device. It needs userfaultfd and io_uring.

mod bounds;
mod memory;
mod pinning;
mod process;
mod remaps;
mod rig;
mod rights;
mod threads;

use memory::alone;
use pinning::Pinning;

#[test]
fn each_change_is_noticed() {
    alone(120, || remaps::each_change_is_noticed(&Pinning::new()));
}

#[test]
fn a_segment_attached_over_a_buffer_is_noticed() {
    alone(120, || remaps::a_segment_attached_over_a_buffer_is_noticed(&Pinning::new()));
}

#[test]
fn pages_that_stay_are_still_hit() {
    alone(120, || remaps::pages_that_stay_are_still_hit(&Pinning::new()));
}

#[test]
fn racing_remaps_deliver_no_stale_byte() {
    alone(300, || remaps::race(&Pinning::new(), 50_000));
}

#[test]
#[ignore = "takes minutes"]
fn a_million_racing_remaps_deliver_no_stale_byte() {
    alone(3600, || remaps::race(&Pinning::new(), 1_000_000));
}
