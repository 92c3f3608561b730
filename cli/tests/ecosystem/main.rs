//! `byway check` under the launchers that clusters have, which `tools/install-ecosystem` brings, and
//! on their switches.

mod dpdk;

use std::path::Path;
use std::process::Command;

const BYWAY: &str = env!("CARGO_BIN_EXE_byway");

/// Runs a script in an empty folder, and says whether it succeeded and what it printed.
fn sh(script: &str) -> (bool, String) {
    let ecosystem = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("ecosystem");
    assert!(ecosystem.exists(), "run `make test-ecosystem`");
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("timeout");
    command.args(["--kill-after", "10", "120", "sh", "-c", &format!("exec {script} 2>&1")]);
    command.env_clear().env("PATH", "/usr/bin:/usr/sbin").current_dir(&folder);
    command.env("BYWAY", BYWAY).env("ECOSYSTEM", ecosystem).env("HOME", folder.path());
    command.env("SLURM", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ecosystem/slurm.sh"));
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stdout).into())
}

macro_rules! under {
    ($($name:ident: $launcher:literal,)*) => {$(
        mod $name {
            use super::sh;

            #[test]
            fn check_passes() {
                let (passed, output) = sh(concat!($launcher, r#" -n 3 "$BYWAY" check --seconds 1"#));
                assert!(passed && output.contains("3 ranks over sm"), "{output}");
            }

            #[test]
            fn a_rank_that_never_arrives_is_reported_in_time() {
                let (passed, output) = sh(concat!(
                    $launcher,
                    r#" -n 2 sh -c '[ "${PMI_RANK:-$PMIX_RANK}" = 0 ] || exec sleep 8
                        BYWAY_JOIN_TIMEOUT=1s "$BYWAY" check'"#
                ));
                assert!(!passed && output.contains("not every rank arrived within 1s"), "{output}");
            }
        }
    )*};
}

under! {
    mpich: r#""$ECOSYSTEM/mpich/bin/mpiexec" -launcher fork -hosts 127.0.0.1"#,
    open_mpi: r#""$ECOSYSTEM/openmpi/bin/mpirun" --allow-run-as-root --oversubscribe --bind-to none"#,
    slurm_pmi2: r#""$SLURM" srun --overcommit --mpi=pmi2"#,
    slurm_pmix: r#""$SLURM" srun --overcommit --mpi=pmix"#,
}

#[test]
fn srun_with_no_way_to_meet_is_told_its_options() {
    let (passed, output) = sh(r#""$SLURM" srun --overcommit --mpi=none -n 2 "$BYWAY" check"#);
    assert!(!passed && output.contains("--mpi=pmi2 or --mpi=pmix"), "{output}");
}

#[test]
fn pmix_is_found_beside_the_stale_variables_of_an_outer_pmi_step() {
    let (passed, output) =
        sh(r#""$ECOSYSTEM/openmpi/bin/mpirun" --allow-run-as-root --oversubscribe \
        --bind-to none -n 2 env PMI_FD=77 PMI_RANK=0 PMI_SIZE=1 "$BYWAY" check --seconds 1"#);
    assert!(passed && output.contains("2 ranks over sm"), "{output}");
}

#[test]
fn the_manuals_job_script_validates_its_nodes() {
    let (passed, output) = sh(concat!(
        r#"env PATH="${BYWAY%/*}:$PATH" "$SLURM" sh -c 'sbatch --wait --output log --overcommit "#,
        r#"--nodes 1 --ntasks-per-node 2 "$0"; status=$?; cat log; exit $status' "#,
        concat!('"', env!("CARGO_MANIFEST_DIR"), r#"/../examples/check.sbatch""#),
    ));
    assert!(passed && output.contains("2 ranks over sm"), "{output}");
}
