//! The CPUs that ranks run on.

use std::io;

use rustix::thread::{CpuSet, sched_getaffinity};

/// Those that this thread may use.
pub fn allowed() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

pub fn set_of(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    set
}

/// The lowest CPU of the same core, if the system tells.
fn core_of(cpu: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    std::fs::read_to_string(path).ok()?.trim().split([',', '-']).next()?.parse().ok()
}

/// An equal share of the allowed CPUs for each rank, in whole cores where they go round. There are none if the ranks
/// outnumber the CPUs.
pub fn shares(ranks: usize) -> io::Result<Vec<CpuSet>> {
    let mut cpus = allowed()?;
    cpus.sort_by_cached_key(|&cpu| core_of(cpu).unwrap_or(cpu));
    Ok(divide(&cpus, ranks).map(set_of).collect())
}

fn divide(cpus: &[usize], ranks: usize) -> impl Iterator<Item = &[usize]> {
    let start = move |rank| rank * cpus.len() / ranks;
    let served = if ranks <= cpus.len() { ranks } else { 0 };
    (0..served).map(move |rank| &cpus[start(rank)..start(rank + 1)])
}

#[test]
fn every_cpu_goes_to_one_rank_unless_there_are_too_few() {
    let cpus = [0, 4, 1, 5, 2];
    assert_eq!(Vec::from_iter(divide(&cpus, 1)), [&cpus]);
    assert_eq!(Vec::from_iter(divide(&cpus, 2)), [&cpus[..2], &cpus[2..]]);
    assert_eq!(Vec::from_iter(divide(&cpus, 5)), Vec::from_iter(cpus.chunks(1)));
    assert_eq!(divide(&cpus, 6).count(), 0);
}
