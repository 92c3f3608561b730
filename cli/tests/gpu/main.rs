//! The `byway` command on GPU memory, as the stand-in driver in `testbed/cuda` plays it.

#[path = "../command/rig.rs"]
mod rig;

use serde_json::{Value, json};
use tempfile::TempDir;

use self::rig::*;

type Variables<'a> = &'a [(&'a str, &'a str)];

/// A card beside the first GPU, and one on another NUMA node beside the second.
const TWO_OF_EACH: Variables = &[
    ("STANDIN_CARDS", "mlx5,mlx5"),
    ("CUDA_STANDIN_GPUS", "2"),
    ("CUDA_STANDIN_PCI", "0000:1A:00.0,0000:9A:00.0"),
    (
        "STANDIN_PCI",
        "0@pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:00.0/0000:19:00.0,\
         1@pci0000:96/0000:96:02.0/0000:97:00.0/0000:98:00.0/0000:99:00.0,\
         0@pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:01.0/0000:1a:00.0,\
         1@pci0000:96/0000:96:02.0/0000:97:00.0/0000:98:01.0/0000:9a:00.0",
    ),
];

/// Runs `byway` on the stand-in driver, and on stand-in cards if the variables name any.
fn on_stand_ins(arguments: &str, variables: Variables) -> Outcome {
    let (folder, mut libraries) = (TempDir::new().unwrap(), vec![byway_gpu::testing::stand_in()]);
    if variables.iter().any(|&(name, _)| name == "STANDIN_CARDS") {
        libraries.push(IBVERBS.as_ref());
    }
    let mut command = command(BYWAY, &[("STANDIN_IPC_LOCK", "1"), ("CUDA_STANDIN_DELAY_US", "30")]);
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command.env("STANDIN_FOLDER", folder.path()).envs(variables.iter().copied());
    run(command.args(arguments.split_whitespace()))
}

/// Asserts that the check passes over one rail by these paths alone, and with no warning.
fn check(rail: &str, variables: Variables, paths: &[&str]) -> Value {
    let arguments = format!("check --memory GPU --json --seconds 0 --btl {rail}");
    let outcome = on_stand_ins(&arguments, variables).expect(0);
    let report = outcome.json();
    assert_eq!((&report["passed"], &report["transports"]), (&json!(true), &json!([rail])));
    let is_taken = |path: &&str| report["protocols"][format!("gpu_{path}")].as_u64().unwrap() > 0;
    assert_eq!(Vec::from_iter(["ipc", "rdma", "staged"].into_iter().filter(is_taken)), paths);
    for exercise in
        ["sizes", "strided", "pages", "keys", "collectives", "groups", "refusals", "threads"]
    {
        assert_eq!(report["exercises"][exercise], 3, "{exercise} runs once for each mix of ends");
    }
    assert!(report["bytes_verified"].as_u64().unwrap() > 100_000_000, "{report:#}");
    assert_eq!(outcome.stderr, "");
    report
}

#[test]
fn the_check_passes_on_shared_memory_by_ipc_with_a_gpu_for_each_rank() {
    let report = check("sm", &[("CUDA_STANDIN_GPUS", "2")], &["ipc", "staged"]);
    let gpus = json!({"Stand-in GPU 0000:3b:00.0": 1, "Stand-in GPU 0000:3c:00.0": 1});
    assert_eq!(report["gpus"], gpus);
}

#[test]
fn the_check_passes_on_tcp_by_staging_with_ranks_that_share_a_gpu() {
    assert_eq!(check("tcp:lo", &[], &["staged"])["gpus"], json!({"Stand-in GPU 0000:3b:00.0": 2}));
}

#[test]
fn the_check_passes_on_our_own_engine_by_staging() {
    check("verbs:udp/lo", &[], &["staged"]);
}

#[cfg(feature = "ibv")]
#[test]
fn the_check_passes_on_a_card_by_rdma() {
    check("verbs:mlx5_0", &[("STANDIN_CARDS", "mlx5")], &["rdma", "staged"]);
}

#[test]
fn a_copy_that_fails_fails_the_check_and_its_report_describes_the_gpu() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let arguments = format!("check --memory gpu --report {}", file.path().display());
    on_stand_ins(&arguments, &[("CUDA_STANDIN_FAIL_COPY", "20")]).expect(1);
    let report = std::fs::read_to_string(file).unwrap();
    assert_has(&report, &["FAILED: sizes, GPU to GPU", "\nGPU 0\n", "to a GPU on this host"]);
}

#[test]
fn with_no_gpu_info_says_so_in_one_line_and_the_others_fail_at_once() {
    let none = &[("CUDA_STANDIN_GPUS", "0")];
    let text = on_stand_ins("info", none).expect(0).stdout;
    let lines = Vec::from_iter(text.lines().filter(|line| line.contains("GPU")));
    assert!(matches!(lines[..], [line] if line.contains("there is no GPU: ")), "{text}");
    let report = on_stand_ins("info --json", none).expect(0).json();
    assert_eq!((&report["gpu_driver"]["usable"], &report["gpus"]), (&json!(false), &json!([])));

    for subcommand in ["check", "bench"] {
        let alone = on_stand_ins(&format!("{subcommand} --memory gpu"), none).expect(1);
        assert_has(&alone.stderr, &["cannot use --memory gpu: there is no GPU: "]);
        assert_eq!((alone.stderr.lines().count(), &*alone.stdout), (1, ""));
        let ranks = on_stand_ins(&format!("run -n 2 -- {BYWAY} {subcommand} --memory gpu"), none);
        assert_has(&ranks.expect(1).stderr, &["cannot use --memory gpu: there is no GPU: "]);
    }
}

#[test]
fn what_gpu_memory_cannot_do_is_bad_usage() {
    for (arguments, cause) in [
        ("bench fetch-add --memory gpu", "GPU memory has none"),
        ("bench --registered --memory gpu", "--registered is for host memory"),
        ("check --pairs --memory gpu", "cannot be used with"),
        ("check --memory cuda", "host, gpu"),
    ] {
        assert_has(&byway(arguments, &[]).expect(2).stderr, &[cause]);
    }
}

#[cfg(feature = "ibv")]
#[test]
fn info_gives_each_gpu_its_nearest_rail_and_its_path_over_every_rail() {
    let report = on_stand_ins("info --json", TWO_OF_EACH).expect(0).json();
    let [first, second] = [0, 1].map(|index| &report["gpus"][index]);
    assert_eq!(first["nearest_rails"], json!(["verbs:mlx5_0"]));
    assert_eq!(second["nearest_rails"], json!(["verbs:mlx5_1"]));
    assert_eq!(second["pci_address"], "0000:9a:00.0");
    assert_eq!(first["local"], json!({"path": "ipc"}));
    let paths = first["rails"].as_array().unwrap().iter().map(|it| json!([it["name"], it["path"]]));
    let expected =
        [["sm", "ipc"], ["verbs:mlx5_0", "rdma"], ["verbs:mlx5_1", "rdma"], ["tcp", "staged"]];
    assert_eq!(Value::from_iter(paths), json!(expected));

    let words = |more: Variables| {
        let text = on_stand_ins("info", &[TWO_OF_EACH, more].concat()).expect(0).stdout;
        Vec::from_iter(text.split_whitespace()).join(" ")
    };
    assert_has(
        &words(&[]),
        &[
            "GPU 0 name Stand-in GPU PCI address 0000:1a:00.0",
            "over verbs:mlx5_0 RDMA by dma-buf, same PCIe switch",
            "over verbs:mlx5_1 RDMA by dma-buf, another NUMA node",
            "over tcp staged: the CPU moves this rail's bytes; use an RDMA card",
        ],
    );
    assert_has(
        &words(&[("CUDA_STANDIN_DMA_BUF", "0"), ("BYWAY_BTL", "verbs:mlx5_0")]),
        &[
            "nearest rails none",
            "this host staged: sm is not in force; add it to BYWAY_BTL",
            "over verbs:mlx5_0 staged: ",
            "peermem",
        ],
    );
}

#[test]
fn the_benchmark_verifies_every_workload_but_the_atomic_ones_and_names_its_paths() {
    let report = on_stand_ins("bench --memory Gpu --btl sm --sizes 8,2M --ms 0 --json", &[]);
    let report = report.expect(0).json();
    let row = |row: &Value| {
        let taken = ["ipc", "rdma", "staged"].into_iter().filter(|&path| row["paths"][path] != 0);
        let name = row["workload"].as_str().unwrap();
        format!("{name}/{}/{}", row["bytes"], Vec::from_iter(taken).join("+"))
    };
    let rows = Vec::from_iter(report["rows"].as_array().unwrap().iter().map(row)).join(" ");
    let expected = "latency/8/staged latency/2097152/ipc rate/8/staged rate/2097152/ipc \
        bandwidth/8/staged bandwidth/2097152/ipc deep-match/8/staged strided-latency/2097152/staged \
        allreduce/8/staged allreduce/2097152/staged alltoall/8/staged alltoall/2097152/ipc \
        put/8/ipc put/2097152/ipc get/8/ipc get/2097152/ipc strided-put/2097152/ipc";
    assert_eq!((&report["memory"], &*rows), (&json!("gpu"), expected));
}

#[test]
fn the_benchmark_moves_pages_by_ipc_and_by_staging() {
    for (workload, rail, path) in [("read-pages", "sm", "ipc"), ("write-pages", "tcp:lo", "staged")]
    {
        let arguments = format!("bench {workload} --memory gpu --btl {rail} --cache 1M --ms 0");
        let table = on_stand_ins(&arguments, &[]).expect(0).stdout;
        assert_has(&table, &[&format!("2 ranks over {rail}, in GPU memory")]);
        let rows = table.lines().filter(|row| row.starts_with(workload) && row.ends_with(path));
        assert_eq!(rows.count(), 3, "{table}");
    }
}

#[test]
fn the_comparison_with_the_driver_moves_the_right_bytes_by_the_paths_that_it_names() {
    let arguments = format!("run -n 2 -- {} --small", example("gpu_targets").display());
    let table = on_stand_ins(&arguments, &[("BYWAY_BTL", "sm")]).expect(0).stdout;
    assert_eq!(table.matches("not judged").count(), 7, "{table}");
    let staged = on_stand_ins(&arguments, &[("BYWAY_BTL", "tcp:lo")]).expect(1).stderr;
    assert_has(&staged, &["0 transfers went by IPC"]);
}
