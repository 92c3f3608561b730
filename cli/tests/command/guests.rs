//! The whole stack over soft-RoCE, between guests of the testbed.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use byway::{Atomics, Job, Op, Pages, Paging, Placement, Rank, Rights, Strided, Tag, Transfer};
use serde_json::{Value, json};

use crate::example;
use crate::nic::{self, Steps};
use crate::{BYWAY, Outcome, assert_has, own_program, run};

/// Runs `words` in guests, one job at a time, since each guest wants a core.
pub fn in_guests(options: &str, words: &[impl AsRef<std::ffi::OsStr>]) -> Outcome {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut testbed = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../testbed/run"));
    run(testbed.args(options.split_whitespace()).arg("--").args(words)).expect(0)
}

const CHECK: [&str; 6] = ["check", "--json", "--seconds", "0", "--timeout", "300"];

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn check_passes_over_two_rails_that_share_the_load_and_again_while_one_is_cut() {
    let capture = tempfile::NamedTempFile::new().unwrap();
    let script = format!(
        "set -e; sent() {{ cat /sys/class/net/eth1/statistics/tx_packets; }}
        {BYWAY} {check}; first=$(sent)
        if [ $BYWAY_RANK = 1 ]; then
            until [ $(sent) -gt $((first + first / 3)) ]; do sleep 0.2; done
            ip link set eth1 down
        fi &
        {BYWAY} {check}",
        check = CHECK.join(" ")
    );
    let options = format!("--net rxe --rails 2 --pcap {}", capture.path().display());
    let stdout = in_guests(&options, &["sh", "-c", &script]).stdout;
    let mut reports = serde_json::Deserializer::from_str(&stdout).into_iter::<Value>();
    let [report, cut] = [(); 2].map(|()| reports.next().unwrap().unwrap());
    assert_eq!([&report["passed"], &cut["passed"]], [true; 2]);
    assert_eq!(cut["transports"], json!(["verbs:rxe1"]));
    assert_eq!(cut["rails"]["verbs:rxe0"]["failovers"], 2, "{cut:#}");

    assert_eq!(report["transports"], json!(["verbs:rxe0", "verbs:rxe1"]));
    let rails = ["verbs:rxe0", "verbs:rxe1"].map(|name| &report["rails"][name]);
    let bulk = rails.map(|rail| count(&rail["bulk_bytes"]));
    assert!(bulk.iter().all(|&own| own * 10 >= (bulk[0] + bulk[1]) * 3), "{bulk:?}");
    let inline: u64 = rails.iter().map(|rail| count(&rail["transport"]["inline_sends"])).sum();
    assert!(inline > 100 && count(&report["protocols"]["inline"]) > 1000, "{report:#}");

    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-T", "fields", "-e", "infiniband.bth.opcode", "-r"]).arg(capture.path());
    let opcodes = run(&mut tshark).expect(0).stdout;
    let opcodes: BTreeSet<u8> = opcodes.lines().filter_map(|opcode| opcode.parse().ok()).collect();
    let (send_only_with_immediate, write_first, read_request) = (5, 6, 12);
    assert!(
        opcodes.is_superset(&[send_only_with_immediate, write_first, read_request].into()),
        "{opcodes:?}"
    );
}

#[test]
#[ignore = "runs three guests on two cores, so it is in `make test-ecosystem`"]
fn check_passes_between_three_nodes_on_a_lossy_network() {
    let report = in_guests("--net rxe --nodes 3 --loss 2", &[&[BYWAY], &CHECK[..]].concat()).json();
    assert_eq!(report["passed"], true);
    assert_eq!((&report["ranks"], &report["transports"]), (&json!(3), &json!(["verbs:rxe0"])));
}

/// Collectives then go through shared memory within each guest, and over rxe between their leaders.
#[test]
#[ignore = "runs four ranks on two emulated CPUs, so it is in `make test-ecosystem`"]
fn check_passes_with_two_ranks_in_each_guest() {
    let script = r#"set -e; export BYWAY_SIZE=4 BYWAY_BTL=sm,verbs:rxe0; first=$((2 * BYWAY_RANK))
        BYWAY_RANK=$first "$@" & BYWAY_RANK=$((first + 1)) "$@"; wait $!"#;
    let report =
        in_guests("--net rxe", &[&["sh", "-c", script, "sh", BYWAY], &CHECK[..]].concat()).json();
    assert_eq!(report["passed"], true);
    assert_eq!(
        (&report["ranks"], &report["transports"]),
        (&json!(4), &json!(["sm", "verbs:rxe0"]))
    );
}

#[test]
fn programs_run_over_rxe_and_a_low_memlock_limit_and_a_missing_iommu_are_explained() {
    let script = format!(
        "set -e; echo 16 > /proc/sys/vm/nr_hugepages
        {}; {}; {}; {}; {BYWAY} bench latency --max-bytes 8 --ms 10
        ulimit -l 64; setpriv --bounding-set -ipc_lock {BYWAY} check 2>&1 || true",
        example("raw_verbs").display(),
        example("put_get").display(),
        own_program("guests::one_sided_access_needs_no_call_at_the_target").join(" "),
        own_program("guests::strides_atomics_and_huge_pages_work_on_the_device").join(" "),
    );
    let (steps, script) = (Steps::new(), script + "\n" + &Steps::script(nic::WITHOUT_IOMMU));
    let stdout =
        in_guests(&format!("--net rxe {}", steps.options()), &["sh", "-c", &script]).stdout;
    nic::assert_explained_without_iommu(&steps);
    assert_eq!(stdout.matches("1 passed").count(), 4, "{stdout}");
    stdout.lines().filter(|line| line.contains("work requests")).for_each(|it| println!("{it}"));
    assert_has(&stdout, &["rank 1 got 100", "2 ranks over verbs:rxe0", "latency ", "ulimit -l"]);
}

/// The target blocks on a socket of its own while the origin works.
#[test]
#[ignore = "a rank of another test"]
fn one_sided_access_needs_no_call_at_the_target() {
    let job = Job::join().unwrap();
    let (other, data) = (job.peer(Rank(1 - job.rank().0)).unwrap(), Vec::from_iter(0..100_000_u32));
    let (half, mut found) = (size_of_val(&data[..]), vec![0_u32; data.len()]);
    if job.rank() == Rank(0) {
        let (listener, window) =
            (TcpListener::bind("0.0.0.0:7480").unwrap(), job.window(2 * half).unwrap());
        window.write(0, &data).unwrap();
        job.send((other, Tag(0)), window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
        listener.accept().unwrap().0.read_exact(&mut [0]).unwrap();
        window.read(half, &mut found).unwrap();
    } else {
        let window = job.attach(&job.recv_vec(other, 4096).unwrap().0).unwrap();
        job.get(&window, 0, &mut found).unwrap();
        job.put(&window, half, &data).unwrap();
        job.flush(other).unwrap();
        assert_eq!(job.counters().protocols.window_rdma, 2);

        // The first half goes to the second by way of our own window, with its pages reversed and back.
        let (paging, ours) = (Paging::new(4000), Vec::from_iter(0..100));
        let pages = |first| {
            let theirs = Vec::from_iter((first..first + 100).rev());
            Pages::by_index((&paging, &ours), (&paging, &theirs)).unwrap()
        };
        let local = job.window(half).unwrap();
        job.put(&window, half, &vec![0_u8; half]).and(job.flush(other)).unwrap();
        job.transfer(Transfer::read(&local, &window, &pages(0))).unwrap();
        job.transfer(Transfer::write(&local, &window, &pages(100))).unwrap();
        assert_eq!(job.counters().protocols.window_emulated, 0);
        TcpStream::connect("node0:7480").unwrap().write_all(&[1]).unwrap();
    }
    assert!(found == data);
    job.barrier(job.world()).unwrap();
}

/// Rank 1 works on rank 0's window, from a pool of huge pages.
#[test]
#[ignore = "a rank of another test"]
fn strides_atomics_and_huge_pages_work_on_the_device() {
    const BLOCKS: usize = 4096;
    let (job, huge) = (Job::join().unwrap(), Placement::default().huge_pages());
    let window = job.window_with(16 * BLOCKS, huge, Atomics::Nic).unwrap();
    let windows = job.group_window(job.world(), window).unwrap();
    if job.rank() == Rank(1) {
        let remote = job.window_at(&windows, Rank(0)).unwrap();
        let mut data = job.pool::<u64>(2, 2 * BLOCKS, huge).unwrap().take().unwrap();
        data.fill(7);
        let work_requests = || -> u64 {
            job.counters().rails.iter().filter_map(|it| it.transport.get("work_requests")).sum()
        };
        let (column, before) = (Strided::of::<u64>(1, &[(BLOCKS, 2)]).unwrap(), work_requests());
        job.put(remote, (0, &column), &data[..BLOCKS]).unwrap();
        job.flush(remote.owner()).unwrap();
        let cost = work_requests() - before;
        println!("a strided put and its flush took {cost} work requests");
        assert!((1..=16).contains(&cost));

        assert_eq!(job.fetch_op(remote, 0, Op::Sum, 3_u64), Ok(7));
        assert_eq!(job.compare_swap(remote, 0, 10_u64, 20), Ok(10));
        assert_eq!(job.fetch_op(remote, 12, Op::Max, 1_u32), Ok(0));
        job.get(remote, 0, &mut data[..]).unwrap();
        assert!(data[..2] == [20, 1 << 32] && data[2..] == [7, 0].repeat(BLOCKS - 1));
    }
    job.fence(&windows).unwrap();
}
