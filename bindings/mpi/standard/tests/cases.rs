//! Runs the C cases on this library. Cargo builds a library for the workspace's tests only if it has one of its own.

#[path = "../../tests/mpi/cases.rs"]
mod cases;

#[test]
fn the_cases_pass_on_tcp() {
    cases::run("..", "standard", "tcp:lo");
}
