//! Runs the cases for GPU memory on the stand-in for CUDA's driver.

use crate::site::run;

#[test]
fn every_case_passes_on_each_transport() {
    let output = run(r#"
        "$CRATE/../../testbed/cuda/build" driver
        "$MPI/bin/mpicc" -Wall -Wextra -Werror "$CRATE/tests/programs/gpus.c" "$CRATE/tests/cases/rig.c" -o cases
        ./cases --list >list
        for transport in sm tcp:lo; do
            while read -r ranks _ name; do
                LD_LIBRARY_PATH=$PWD/driver BYWAY_BTL=$transport byway run -n "$ranks" -- ./cases "$name" </dev/null
                echo passed
            done <list
        done"#);
    assert_eq!(
        output.lines().count(),
        2 * include_str!("../programs/gpus.c").matches("\nCASE(").count()
    );
}
