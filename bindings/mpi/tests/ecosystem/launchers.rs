//! Ranks that something other than `byway run` starts, and their abort.

use crate::bench;
use crate::bench::{CHECKOUT, Output, TESTS};

const ON_THE_LIBRARY: &str = r#"line=$(byway info --libmpi); eval "$line""#;
const NETPIPE: &str = "NPmpich2 -i -n 5 -u 300000 -o sizes$$";

#[track_caller]
fn assert_passed(output: &Output, rail: &str) {
    output.assert_netpipe_passed(30);
    assert!(output.bytes_on(rail) > 8 << 20, "{}", output.0);
}

/// Runs NetPIPE, and then a job whose abort must give the launcher this exit status.
fn under(launcher: &str, status: u8) {
    let script = format!("{ON_THE_LIBRARY}; {launcher} -n 2 {NETPIPE}");
    assert_passed(&bench(Some("mpich")).run("sm", &script), "sm");
    let script = format!(
        r#""$BYWAY/lib/byway/mpi/bin/mpicc" '{TESTS}/programs/job.c' -o job
        {launcher} -n 3 ./job abort 42 || echo "status $?.""#
    );
    let Output(text) = bench(Some("mpich")).run("sm", &script);
    assert!(text.contains(&format!("status {status}.")) && text.contains("MPI_Abort"), "{text}");
}

fn under_slurm(interface: &str, status: u8) {
    let slurm = format!("'{CHECKOUT}/cli/tests/ecosystem/slurm.sh'");
    under(&format!("{slurm} srun --overcommit --mpi={interface}"), status);
}

#[test]
fn mpichs_mpiexec_starts_and_aborts_a_program() {
    under("mpiexec -launcher fork -hosts 127.0.0.1", 42);
}

#[test]
fn slurm_starts_and_aborts_a_program_with_pmi2() {
    under_slurm("pmi2", 137);
}

#[test]
fn slurm_starts_and_aborts_a_program_with_pmix() {
    under_slurm("pmix", 42);
}

#[test]
fn netpipe_finds_every_size_intact_between_guests_over_rxe() {
    let output = bench(None).run_in_guests("rxe", &format!("{ON_THE_LIBRARY}; {NETPIPE}"));
    assert_passed(&output, "verbs:rxe0");
}
