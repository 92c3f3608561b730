//! Collectives, and the groups that they run on.

mod basics;
mod forms;
mod groups;
mod ids;
mod mistakes;
mod reductions;
mod survivors;

use byway::{Collective, Endpoint, Group, Op, Result};

/// Elements of 4 bytes that make several segments, and end in the middle of one.
const LONG: usize = 600_011;

fn sum(endpoint: &Endpoint, group: &Group, value: u64) -> Result<u64> {
    let mut total = [value];
    endpoint
        .collective(group, &Collective::allreduce(Op::<u64>::Sum), &mut total)
        .map(|()| total[0])
}
