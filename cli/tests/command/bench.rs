//! `byway bench`: what it prints, and never how fast.

use crate::{BYWAY, assert_has, byway};

#[test]
fn every_row_of_the_mpi_workloads_is_printed_as_csv() {
    let outcome = byway("bench all --btl sm --ms 0 --csv", &[]).expect(0);
    let label = |row: &str| {
        let [name, bytes, value, unit] = row.split(',').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        assert!(value.parse::<f64>().is_ok_and(|value| value.is_finite() && value > 0.0), "{row}");
        format!("{name}/{bytes}/{unit}")
    };
    let expected = "latency/8/ns latency/256/ns latency/4096/ns latency/65536/ns latency/1048576/ns \
        rate/8/Mmsg/s rate/256/Mmsg/s \
        bandwidth/4096/GB/s bandwidth/65536/GB/s bandwidth/1048576/GB/s bandwidth/4194304/GB/s \
        deep-match/8/ns strided-latency/32768/ns strided-latency/262144/ns \
        allreduce/8/ns allreduce/65536/ns allreduce/4194304/ns alltoall/256/ns alltoall/1048576/ns \
        put/8/ns put/65536/ns get/8/ns get/65536/ns fetch-add/8/ns \
        strided-put/32768/ns strided-put/262144/ns \
        strided-accumulate/32768/ns strided-accumulate/262144/ns";
    assert_eq!(outcome.stdout.lines().map(label).collect::<Vec<_>>().join(" "), expected);
    assert_eq!(outcome.stderr, "2 ranks over sm\n");
}

#[test]
fn a_table_names_the_transport_and_keeps_to_what_was_asked() {
    let table = byway("bench Latency --btl TCP:lo --ms 1 --max-bytes 256", &[]).expect(0).stdout;
    assert_has(&table, &["2 ranks over tcp:lo\n"]);
    assert_eq!(table.lines().filter(|row| row.starts_with("latency")).count(), 2, "{table}");
}

#[test]
fn pages_are_read_and_written_in_a_cache_that_holds_four() {
    for (workload, btl) in [("read-pages", "sm"), ("Write-Pages", "tcp:lo")] {
        let rows = byway(&format!("bench {workload} --btl {btl} --cache 4M --ms 1 --csv"), &[])
            .expect(0)
            .stdout;
        let sizes = Vec::from_iter(
            rows.lines().filter(|row| row.ends_with(",GB/s")).map(|row| row.split(',').nth(1)),
        );
        assert_eq!(sizes, ["4096", "32768", "262144"].map(Some));
    }
    let refusal = byway("bench read-pages --cache 512K", &[]).expect(2).stderr;
    assert_has(&refusal, &["up to 131072, not 262144"]);
}

#[test]
fn overlap_is_a_share_of_tries_and_can_be_drawn() {
    let svg = tempfile::NamedTempFile::new().unwrap();
    let arguments = format!("bench overlap --ms 0 --json --svg {}", svg.path().display());
    let report = byway(&arguments, &[]).expect(0).json();
    let [row] = &report["rows"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((&row["bytes"], &row["unit"]), (&(8 << 20).into(), &"%".into()));
    // Each of the 25 tries counts for 4.
    assert!((0..=25).any(|complete| row["value"] == f64::from(4 * complete)), "{row}");
    assert_has(&std::fs::read_to_string(svg).unwrap(), &["overlap"]);
}

#[test]
fn registered_buffers_are_copied_half_by_each_rank() {
    let arguments = "bench latency --btl sm --registered --sizes 1M --ms 1";
    let log = byway(arguments, &[("BYWAY_LOG", "error")]).expect(0).stderr;
    assert_has(&log, &["rendezvous_get=", "rendezvous_put="]);
    assert!(!log.contains("pipelined"), "{log}");
}

#[test]
fn a_sweep_gives_json_with_percentiles_and_a_chart() {
    let svg = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&svg, "old ".repeat(100_000)).unwrap();
    let arguments =
        format!("bench --sizes 16k-32KiB,8,8 --ms 1 --json --svg {}", svg.path().display());
    let report = byway(&arguments, &[]).expect(0).json();
    let rows = report["rows"].as_array().unwrap();
    let sizes = |name: &str| {
        Vec::from_iter(rows.iter().filter(|row| row["workload"] == name).map(|row| &row["bytes"]))
    };
    assert_eq!(sizes("deep-match"), [8, 16384, 32768]);
    assert_eq!((sizes("fetch-add").len(), sizes("strided-put")), (1, vec![&32768.into()]));
    for row in rows {
        let spread = ["p50", "p99", "p99_9"].map(|name| row[name].as_f64());
        assert!(spread.is_sorted() && (spread[0] > Some(0.0)) == (row["unit"] == "ns"), "{row}");
    }
    let svg = std::fs::read_to_string(svg).unwrap();
    assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"));
    assert_has(&svg, &["2 ranks over sm", "strided-accumulate", "GB/s", "p99"]);
}

#[test]
fn bad_requests_are_refused_with_the_choices() {
    assert_has(&byway("bench speed", &[]).expect(2).stderr, &["latency, rate"]);
    assert_has(&byway("bench --btl smm", &[]).expect(2).stderr, &["smm", "tcp"]);
    assert_has(&byway("bench --ms nan", &[]).expect(2).stderr, &["expected a number"]);
    for (arguments, cause) in [
        ("latency --sizes 12", "latency takes multiples of 8 bytes up to 1073741824, not 12"),
        ("deep-match --sizes 1M", "up to 262144"),
        ("fetch-add --sizes 16", "only 8 bytes"),
        ("--sizes 0-8", "start above 0"),
        ("--sizes 8-lots", "`lots` is not a size"),
        ("--max-bytes 4", "no row is left"),
    ] {
        assert_has(&byway(&format!("bench {arguments}"), &[]).expect(2).stderr, &[cause]);
    }
    assert_has(
        &byway("bench --svg /absent/a.svg", &[]).expect(1).stderr,
        &["cannot write /absent/a.svg"],
    );
    let crowd = byway(&format!("run -n 3 -- {BYWAY} bench"), &[]).expect(1);
    assert_has(&crowd.stderr, &["bench needs exactly 2 ranks, not 3"]);
    let missing = byway("bench --btl tcp:nowhere0", &[]).expect(1).stderr;
    assert_eq!(missing.matches("cannot use tcp:nowhere0").count(), 1, "{missing}");
}

#[test]
fn a_reader_that_has_left_ends_both_ranks_quietly() {
    for format in [&[][..], &["--csv"], &["--json"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut bench = crate::command(crate::BYWAY, &[("BYWAY_BTL", "sm")]);
        bench.args(["bench", "latency", "--ms", "1"]).args(format).stdout(writer);
        let log = crate::run(&mut bench).expect(0).stderr;
        assert!(!log.contains("byway:"), "{log}");
    }
}
