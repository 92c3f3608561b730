//! NetPIPE's ranks, when something other than `byway run` starts them.

use crate::bench;
use crate::bench::{CHECKOUT, Output};

const ON_THE_LIBRARY: &str = r#"line=$(byway info --libmpi); eval "$line""#;
const NETPIPE: &str = "NPmpich2 -i -n 5 -u 300000 -o sizes$$";

#[track_caller]
fn assert_passed(output: &Output, rail: &str) {
    output.assert_netpipe_passed(30);
    output.assert_carried(rail, 2, 4 << 20);
}

fn under(launcher: &str) {
    let script = format!("{ON_THE_LIBRARY}; {launcher} -n 2 {NETPIPE}");
    assert_passed(&bench(Some("mpich")).run("sm", &script), "sm");
}

fn under_slurm(interface: &str) {
    under(&format!(
        "'{CHECKOUT}/cli/tests/ecosystem/slurm.sh' srun --overcommit --mpi={interface}"
    ));
}

#[test]
fn mpichs_mpiexec_starts_a_program() {
    under("mpiexec -launcher fork -hosts 127.0.0.1");
}

#[test]
fn slurm_starts_a_program_with_pmi2() {
    under_slurm("pmi2");
}

#[test]
fn slurm_starts_a_program_with_pmix() {
    under_slurm("pmix");
}

#[test]
fn netpipe_finds_every_size_intact_between_guests_over_rxe() {
    let output = bench(None).run_in_guests("rxe", &format!("{ON_THE_LIBRARY}; {NETPIPE}"));
    assert_passed(&output, "verbs:rxe0");
}
