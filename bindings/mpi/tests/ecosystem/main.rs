//! The installed MPI library under what `tools/install-ecosystem` brings: programs that were built
//! for MPICH, its headers, and the launchers that clusters have.

#[path = "../../../../tests/mpi/bench.rs"]
mod bench;
mod interface;
mod launchers;
mod programs;

use bench::{Bench, installed};

/// A bench with the programs of conda's environment of this name, or else with Debian's.
fn bench(environment: Option<&str>) -> Bench {
    let mpi = environment.map_or("/usr".into(), installed);
    Bench::new(installed("byway"), mpi, "export OMP_NUM_THREADS=1")
}
