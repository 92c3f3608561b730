//! Runs the C cases with MPICH's interface, and uses an installation as a user does.

#[path = "../../../../tests/mpi/bench.rs"]
mod bench;
mod cases;
mod compiling;
mod gpus;
mod launching;
mod manual;
mod site;

#[test]
fn the_cases_pass_on_shared_memory() {
    cases::run(".", "mpich", "sm");
}
