//! The vhost-user port on a `dpdk-testpmd` switch, which `tools/install-dpdk` brings.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::Duration;

use byway_driver::testing::conformance;
use byway_driver::testing::traffic::eventually;
use byway_driver::{Options, RingFormat};
use serde_json::Value;

use super::BYWAY;

/// A switch that joins two ports. It listens at the socket `0`, and connects to the socket `1`.
/// Dropping it is `kill -9`.
struct Switch {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Switch {
    fn start(folder: &Path) -> Self {
        // DPDK does not replace a socket that it has left.
        _ = std::fs::remove_file(folder.join("0"));
        let testpmd = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("dpdk/testpmd");
        let cores = rustix::thread::sched_getaffinity(None).unwrap();
        let core = (0..).find(|&core| cores.is_set(core)).unwrap();
        let arguments = format!(
            "--lcores 0@{core},1@{core} --no-pci --vdev net_vhost0,iface=0 \
             --vdev net_vhost1,iface=1,client=1 -- -i --auto-start --total-num-mbufs=8192"
        );
        let mut command = Command::new(testpmd);
        command.args(arguments.split(' ')).current_dir(folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut process = command.spawn().expect("run `make test-ecosystem`");
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut switch = Self { process, output };
        switch.word_after("packet forwarding packets/burst=");
        switch
    }

    fn word_after(&mut self, label: &str) -> String {
        let word = |line: String| Some(line.split_once(label)?.1.split_whitespace().next()?.into());
        self.output.by_ref().map(Result::unwrap).find_map(word).expect("testpmd has ended")
    }

    /// Waits until it has passed this many frames to each port.
    fn await_frames(&mut self, count: u64) {
        for port in 0..2 {
            eventually("the switch carried the frames", || {
                thread::sleep(Duration::from_millis(20));
                writeln!(self.process.stdin.as_ref().unwrap(), "show port stats {port}").unwrap();
                self.word_after("TX-packets:").parse::<u64>().unwrap() >= count
            });
        }
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn two_ports_conform_before_and_after_a_restart() {
    let formats = [RingFormat::Split, RingFormat::Packed];
    let folder = tempfile::tempdir().unwrap();
    let switch = Switch::start(folder.path());
    let [mut a, mut b] = [0, 1].map(|index| {
        let (kind, mut options) = (["vhost", "vhost-server"][index], Options::default());
        (options.ring_format, options.mtu) = (Some(formats[index]), Some(4200));
        let name = format!("{kind}/{}/{index}", folder.path().display());
        byway_driver::open(&name, &options).unwrap()
    });
    conformance::check(&mut *a, &mut *b);
    drop(switch);
    eventually("both links went down", || !a.is_link_up().unwrap() && !b.is_link_up().unwrap());
    let _switch = Switch::start(folder.path());
    conformance::check(&mut *a, &mut *b);
}

#[test]
fn two_ranks_pass_the_check_and_go_on_when_the_switch_restarts() {
    const RANK: &str = r#"[ "$PMI_RANK" = 0 ] && kind=vhost || kind=vhost-server
        export BYWAY_BTL=verbs:$kind/$PMI_RANK@192.0.2.$((PMI_RANK + 1))/24/mtu/4200
        exec "$0" check --json --seconds 10"#;
    let folder = tempfile::tempdir().unwrap();
    let mut switch = Switch::start(folder.path());
    let mut job = Command::new("timeout");
    job.args(["--kill-after", "10", "180", BYWAY, "run", "-n", "2", "--", "sh", "-c", RANK, BYWAY]);
    let job = job.env_clear().env("PATH", "/usr/bin").current_dir(&folder).stdout(Stdio::piped());
    let job = job.spawn().unwrap();
    for _ in 0..2 {
        switch.await_frames(1000);
        drop(switch);
        switch = Switch::start(folder.path());
    }
    let output = job.wait_with_output().unwrap();
    switch.await_frames(1000);

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.success() && report["passed"] == true, "{report:#}");
    assert!(report["transports"].to_string().contains("verbs:vhost/0@192.0.2.1/24/mtu/4200"));
}
