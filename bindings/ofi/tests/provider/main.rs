//! The provider under Debian's libfabric and Open MPI.

#[path = "../rig/mod.rs"]
mod rig;

use std::fs;

use rig::ON_THE_PROVIDER;
use rig::bench::{Bench, Output};

const MPIRUN: &str = "mpirun --oversubscribe --bind-to none -n";

/// A bench that has this build of Byway installed.
fn bench() -> Bench {
    let bench = Bench::new("byway", "/usr", ON_THE_PROVIDER);
    let test = std::env::current_exe().unwrap();
    let built = [
        (test.with_file_name("../byway"), "byway/bin/byway"),
        (test.with_file_name("libbyway_provider.so"), "byway/lib/byway/libbyway-fi.so"),
    ];
    for (file, place) in built {
        let place = bench.folder.path().join(place);
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        fs::hard_link(file, place).expect("run `cargo build --workspace` first");
    }
    bench
}

#[test]
fn the_api_keeps_to_the_manual_over_shared_memory() {
    bench().check_api("sm");
}

#[test]
fn the_api_keeps_to_the_manual_over_tcp() {
    bench().check_api("tcp:lo");
}

#[test]
fn a_misspelt_setting_stops_an_mpi_program_and_is_named() {
    let bench = bench();
    bench.build_traffic();
    let Output(text) = bench.run("sm", &format!("! BYWAY_BLT=sm {MPIRUN} 2 ./traffic"));
    assert!(text.contains("did you mean BYWAY_BTL?") && !text.contains("content"), "{text}");
}

#[test]
fn an_mpi_program_runs_on_the_transport_that_is_chosen() {
    let bench = bench();
    bench.build_traffic();
    for (transport, ranks) in [("sm", 3), ("tcp:lo", 2)] {
        let output = bench.run(transport, &format!("{MPIRUN} {ranks} ./traffic"));
        output.assert_traffic(transport, ranks);
    }
}

#[test]
fn netpipe_finds_every_size_intact() {
    let output = bench().run("sm", &format!("{MPIRUN} 2 NPopenmpi -i -n 20 -u 2000000 -o sizes"));
    output.assert_netpipe_passed(31);
    output.assert_carried("sm", 2, 100 << 20);
}

/// HPL's input, which has one value a line: a matrix of 600 in blocks of 60, on a grid of `rows`
/// by 2, and one usual choice of each algorithm. Then no further sizes for PTRANS.
fn hpcc_input(rows: usize) -> String {
    let values =
        format!("- - - 8 1 600 1 60 0 1 {rows} 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8");
    format!("{values} - 0 0 0 0 ").replace(' ', "\n")
}

#[test]
fn hpc_challenge_succeeds_on_two_and_four_ranks() {
    for rows in [1, 2] {
        let bench = bench();
        fs::write(bench.folder.path().join("hpccinf.txt"), hpcc_input(rows)).unwrap();
        let output = bench.run("sm", &format!("{MPIRUN} {} hpcc; cat hpccoutf.txt", 2 * rows));
        let wanted =
            ["\nSuccess=1\n", "\nHPL_N=600\n", &format!("\nCommWorldProcs={}\n", 2 * rows)];
        assert!(wanted.iter().all(|line| output.0.contains(line)), "{}", output.0);
        output.assert_carried("sm", 2 * rows, 100 << 20);
    }
}

/// Guests have no ssh, so `mpirun` leaves its command for the other in their shared folder.
const IN_GUESTS: &str = r#"
    if [ "$BYWAY_RANK" = 0 ]; then
        trap 'touch over' EXIT
        mpirun --host node0,node1 --mca plm_rsh_agent "$PWD/agent" --mca oob_tcp_if_include eth0 \
            --mca mpi_yield_when_idle 1 -x FI_PROVIDER_PATH -x FI_PROVIDER -x BYWAY_LOG ./traffic
    else
        until [ -e command ]; do sleep 0.2; done
        env -u FI_PROVIDER_PATH -u FI_PROVIDER sh command
        until [ -e over ]; do sleep 0.2; done
    fi"#;

fn between_guests(network: &str) -> Output {
    let bench = bench();
    bench.build_traffic();
    let agent = r#"#!/bin/sh\nshift; echo "$@" > draft; mv draft command\n"#;
    bench.run("", &format!("printf '{agent}' > agent; chmod +x agent"));
    bench.run_in_guests(network, IN_GUESTS)
}

#[test]
fn an_mpi_program_runs_between_guests_over_rxe() {
    between_guests("rxe").assert_traffic("verbs:rxe0", 2);
}

#[test]
fn an_mpi_program_runs_between_guests_over_our_own_driver() {
    between_guests("virtio").assert_traffic("verbs:vfio/", 2);
}
