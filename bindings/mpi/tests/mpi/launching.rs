//! Getting installed programs on to the library, and ending their jobs.

use crate::site::{assert_has, rings, run, run_with_prefix};

/// Builds `conda`, `debian` and `standard`, each linked by an `RPATH` to another MPI's library, in which every call fails.
const FOREIGN: &str = r#"
    mkdir other
    for name in $(grep -o 'MPI_[A-Z][a-z_]*(' "$JOB" | sort -u); do echo "int $name) { return 1; }"; done >other.c
    foreign() {
        cc -shared -fPIC other.c -o "other/$2" -Wl,-soname,"$2"
        cc -I"$MPI/include" $3 "$JOB" "other/$2" -Wl,--disable-new-dtags,-rpath,"$PWD/other" -o "$1"
    }
    foreign conda libmpi.so.12
    foreign debian libmpich.so.12
    foreign standard libmpi_abi.so.1 -DMPI_ABI
"#;

#[test]
fn programs_of_either_interface_run_directly_or_from_a_script_wherever_byway_is() {
    let script = r#"
        for program in conda debian standard; do
            byway run --mpi -n 2 -- "./$program"
            byway run --mpi -n 2 -- sh -c '"./$0" | cat' "$program"
        done
        rm -r other
        byway run --mpi -n 2 -- ./debian

        mkdir cargo temporary
        cp "$BUILT/byway" "$BUILT"/deps/libbyway_mpi.so "$BUILT"/deps/libbyway_mpi_abi.so cargo
        for program in conda debian standard; do
            TMPDIR=$PWD/temporary cargo/byway run --mpi -n 2 -- "./$program"
        done
        rmdir temporary"#;
    for prefix in ["byway", "my byway: $LIB"] {
        assert_eq!(run_with_prefix(prefix, &[FOREIGN, script].concat()), rings(10));
    }
}

#[test]
fn a_program_keeps_its_arguments_and_its_own_preloads_when_it_is_started_again() {
    let output = run(r#"
        cat >words.c <<'END'
            #include <mpi.h>
            #include <stdio.h>
            #include <stdlib.h>
            int main(int argc, char **argv) {
                for (int i = 0; i < argc; i++) printf("[%s]", argv[i]);
                puts(getenv("LD_PRELOAD"));
                return MPI_Init(NULL, NULL) || MPI_Finalize();
            }
END
        "$MPI/bin/mpicc_abi" -fsanitize=address words.c -o words
        export ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD=libm.so.6
        byway run --mpi -n 1 -- ./words '' 'a b' '' | sed "s|$MPI||""#);
    assert_eq!(output, "[./words][][a b][]libm.so.6:/lib/libmpi_abi.so.1\n");
}

#[test]
fn a_plug_in_gets_the_library_or_is_told_how_to() {
    let script = r#"
        foreign conda.so libmpi.so.12 '-shared -fPIC'
        foreign standard.so libmpi_abi.so.1 '-shared -fPIC -DMPI_ABI'
        load='import ctypes, sys; ctypes.CDLL(sys.argv[1]).main(1, None); ctypes.CDLL(None).fflush(None)'
        byway run --mpi -n 2 -- python3 -c "$load" ./conda.so
        remedy=$(byway run --mpi -n 1 -- python3 -c "$load" ./standard.so 2>&1 | grep -o 'env LD_PRELOAD=[^`]*')
        byway run --mpi -n 2 -- $remedy python3 -c "$load" ./standard.so"#;
    assert_eq!(run(&[FOREIGN, script].concat()), rings(2));
}

#[test]
fn ranks_share_out_the_cpus_unless_they_are_unbound() {
    let count = |flag| {
        let script = format!("taskset -c 0,1 byway run --mpi {flag} -- nproc");
        run(&script).replace('\n', " ")
    };
    assert_eq!(["-n 2", "-n 2 --unbound", "-n 3"].map(count), ["1 1 ", "2 2 ", "2 2 2 "]);
}

#[test]
fn a_program_for_open_mpi_is_sent_to_the_provider() {
    let output = run(r#"mpicc.openmpi "$JOB" -o job; ! byway run --mpi -n 2 -- ./job 2>&1"#);
    assert_has(&output, &["linked to Open MPI", "byway info --mpi"]);
}

#[test]
fn a_library_that_is_missing_or_cannot_be_preloaded_is_an_error() {
    let output = run_with_prefix(
        "my byway",
        r#"fails 1 byway info --libmpi; rm -r "$MPI"; fails 1 byway run --mpi -n 1 -- true"#,
    );
    assert_has(&output, &["has a space", "libmpi.so.12 is in neither", "make mpi"]);
}

#[test]
fn one_line_puts_another_launchers_ranks_on_the_library_and_an_abort_gives_it_its_status() {
    let script = r#"
        [ "$(byway info --libmpi | wc -l)" = 1 ]
        eval "$(byway info --libmpi)"
        mpirun='mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none'
        for program in conda debian standard; do $mpirun -n 2 "./$program"; done
        fails 42 $mpirun -n 3 ./conda abort 42 >&2"#;
    assert_eq!(run(&[FOREIGN, script].concat()), rings(3));
}

#[test]
fn a_death_fails_what_waits_for_any_source_and_the_survivors_go_on() {
    let output = run(r#"
        "$MPI/bin/mpicc" -Wall -Wextra -Werror "$CRATE/tests/programs/survivors.c" -o survivors
        for BYWAY_BTL in sm tcp:lo; do
            for way in recv probe mprobe iprobe wait testsome waitall isendrecv; do
                fails 1 timeout 60 "$BYWAY/bin/byway" run -n 3 --grace 1000 -- ./survivors $way
            done
        done"#);
    assert_eq!(output.matches("went on").count(), 32, "{output}");
}

#[test]
fn an_abort_a_fatal_error_or_a_death_ends_the_job_with_no_grace() {
    let output = run(r#"
        "$MPI/bin/mpicc" "$JOB" -o job
        job() { byway run -n 3 --grace 1000 -- ./job "$@"; }
        fails 42 job abort 42; echo ---
        fails 1 job abort 256; fails 255 job abort -1; fails 7 ./job abort 7; echo ---
        fails 6 job error; echo ---
        fails 1 job crash"#);
    let [abort, _, error, crash] = Vec::from_iter(output.split("---\n"))[..] else { panic!() };
    assert_has(abort, &["2 heard 1", "rank 2 aborted the job with status 42"]);
    assert!(!abort.contains("rank 0"), "{abort}");
    assert_has(error, &["MPI_Send", "rank 2"]);
    assert_has(crash, &["rank 2 was killed by SIGUSR1"]);
}
