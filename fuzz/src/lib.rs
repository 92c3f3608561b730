//! What the targets share.

use byway_btl::testing::fuzz::{Harness, Unstructured};

/// Runs the harness that the first byte picks on the rest.
pub fn run(harnesses: &[Harness], data: &[u8]) {
    if let Some((&choice, rest)) = data.split_first() {
        // An input that runs out is no finding.
        let _ = harnesses[usize::from(choice) % harnesses.len()](&mut Unstructured::new(rest));
    }
}
