//! `byway nic`. Whatever moves frames or changes a driver runs in guests, with one boot per network.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::guests::in_guests;
use crate::{BYWAY, Outcome, assert_has, byway};

/// The first data NIC of every guest.
const NIC: &str = "0000:00:10.0";

/// Runs the steps of `nic.sh` in guests, and keeps what each command did.
pub struct Steps(TempDir);

impl Steps {
    fn run(options: &str, script: &str) -> Self {
        let steps = Self::new();
        in_guests(&format!("{options} {}", steps.options()), &["sh", "-c", &Self::script(script)]);
        steps
    }

    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// For the testbed.
    pub fn options(&self) -> String {
        format!("--out {} --env BINARY={BYWAY}", self.0.path().display())
    }

    pub fn script(steps: &str) -> String {
        format!("{}\n{steps}", include_str!("nic.sh"))
    }

    #[track_caller]
    fn outcome(&self, step: &str) -> Outcome {
        let read = |part| fs::read_to_string(self.0.path().join(format!("{step}.{part}"))).unwrap();
        let status = read("status").trim().parse().ok();
        Outcome { status, stdout: read("stdout"), stderr: read("stderr") }
    }

    #[track_caller]
    fn assert_refused(&self, step: &str, parts: &[&str]) {
        assert_has(&self.outcome(step).expect(1).stderr, parts);
    }

    /// What a `list --json` said of the first data NIC.
    #[track_caller]
    fn listed(&self, step: &str) -> Value {
        let list = self.outcome(step).expect(0).json();
        list.as_array().unwrap().iter().find(|nic| nic["address"] == NIC).unwrap().clone()
    }

    /// Checks a `pktgen` whose frames should all have come back in order.
    #[track_caller]
    fn assert_carried(&self, step: &str, frames: u64) {
        let report = self.outcome(step).expect(0).json();
        println!("{step}: {report}");
        let counts = ["sent", "verified", "lost", "wrong", "duplicates", "reordered"];
        assert_eq!(
            counts.map(|it| &report[it]),
            [frames, frames, 0, 0, 0, 0].map(Value::from).each_ref()
        );
        assert_batched(&report);
    }

    /// Checks a `volume` step of the script.
    #[track_caller]
    fn assert_volume(&self, name: &str) {
        self.assert_carried(&format!("{name}-long"), 2_000);
        self.assert_carried(&format!("{name}-short"), 98_000);
        self.assert_forwarded(name, 100_000);
    }

    #[track_caller]
    fn assert_forwarded(&self, name: &str, frames: u64) {
        let report = self.outcome(&format!("{name}-forward")).expect(0).json();
        assert_eq!((&report["forwarded"], &report["lost"]), (&json!(frames), &json!(0)));
        assert_batched(&report);
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.disable_cleanup(true);
            eprintln!("every step's output is kept in {}", self.0.path().display());
        }
    }
}

#[track_caller]
fn assert_batched(report: &Value) {
    let doorbells = report["counters"]["transmit_doorbells"].as_u64().unwrap();
    assert!((1..=report["bursts"].as_u64().unwrap()).contains(&doorbells), "{report:#}");
    assert!(report["packets_per_second"].as_f64().unwrap() > 0.0, "{report:#}");
}

#[test]
fn virtio_carries_frames_in_both_ring_formats_and_for_a_user_it_is_granted_to() {
    let script = r#"
        for ring in split packed; do
            volume $ring --ring $ring
            exchange $ring-pieces --ring $ring --receive-piece 2048
            survive_kill $ring-killed --ring $ring
        done

        forward users-forward
        if is_sender; then
            step stranger as_nobody $PKTGEN --count 1
            step stranger-list as_nobody $BYWAY nic list --json
            step stranger-unbind as_nobody $BYWAY nic unbind $NIC
            $BYWAY nic bind $NIC --user nobody
            step granted as_nobody $PKTGEN --count 300
            step memlock as_nobody prlimit --memlock=65536 $PKTGEN --count 1
            step too-long $BYWAY nic pktgen $NIC --to $PEER --mtu 1500 --size 1515
            step unanswered $BYWAY nic pktgen $NIC --to 02:00:00:00:00:99 --timeout 0.1
        else
            step busy $BYWAY nic unbind $NIC
        fi
        stop_forwarding

        reflect_in_kernel
        if is_sender; then
            # Linux uses event indices on packed rings, where QEMU stalls once its socket is full.
            for ring in split packed; do
                step $ring-kernel $PKTGEN --ring $ring --size 60-9014 --count 300 --in-flight 8
            done
        fi
        meet
        if ! is_sender; then
            tc qdisc add dev eth1 root netem corrupt 50%
        fi
        meet
        if is_sender; then
            step corrupted $BYWAY nic pktgen $NIC --to $PEER --size 1000 --count 64 --seed 7
            $BYWAY nic unbind 0000:00:10.1
            step shared $PKTGEN
            step shared-list $BYWAY nic list --json
        fi
        meet
    "#;
    let steps = Steps::run("--net virtio --rails 2 --one-card", script);
    for ring in ["split", "packed"] {
        steps.assert_volume(ring);
        for step in ["pieces", "killed", "kernel"] {
            steps.assert_carried(&format!("{ring}-{step}"), 300);
        }
    }
    let remedy = format!("byway nic bind {NIC} --user");
    steps.assert_refused("stranger", &["may not open /dev/vfio/", &remedy]);
    assert_has(steps.listed("stranger-list")["problem"].as_str().unwrap(), &[&remedy]);
    steps.assert_refused("stranger-unbind", &["cannot unbind it", "as root"]);
    steps.assert_carried("granted", 300);
    steps.assert_refused("memlock", &["memlock limit of 64 KiB", "ulimit -l"]);
    assert_has(&steps.outcome("too-long").expect(2).stderr, &["1514 bytes at most"]);
    steps.assert_refused("unanswered", &["does not answer", "byway nic forward"]);
    steps.assert_refused("busy", &["is in use", "end the program"]);
    steps.assert_refused("corrupted", &["came back changed", "--seed 7"]);
    let sharing = "shares its IOMMU group with 0000:00:10.1 (virtio-pci)";
    steps.assert_refused("shared", &[sharing, "bind those to vfio-pci too"]);
    assert_has(steps.listed("shared-list")["problem"].as_str().unwrap(), &[sharing]);
}

#[test]
fn e1000e_and_af_xdp_carry_frames_and_a_nic_is_bound_only_when_that_is_safe_or_forced() {
    let script = r#"
        volume e1000e
        exchange pieces --receive-piece 2048 --spin
        survive_kill killed
        reflect_in_kernel
        if is_sender; then
            step kernel $PKTGEN --size 60-9014 --count 300
            step bridge $BYWAY nic forward 0000:00:00.0
            step bridge-bind $BYWAY nic bind 0000:00:00.0
        fi
        meet
        if is_sender; then
            over_veth xdp
        else
            step unbound $BYWAY nic forward $NIC
            ip route add 198.51.100.0/24 dev eth1
            step routed $BYWAY nic bind eth1
            ip address add 192.0.2.2/26 dev eth1
            step addressed $BYWAY nic bind $NIC
            step kept $BYWAY nic list --json
            step ungrantable setpriv --bounding-set -chown $BYWAY nic bind eth1 --force --user nobody
            step restored $BYWAY nic list --json
            step override cat /sys/bus/pci/devices/$NIC/driver_override
            ip address add 192.0.2.2/26 dev eth1
            step forced $BYWAY nic bind eth1 --force
            step bound $BYWAY nic list --json
            step returned $BYWAY nic unbind eth1
        fi
    "#;
    let steps = Steps::run("--net e1000e", script);
    steps.assert_volume("e1000e");
    for step in ["pieces", "killed", "kernel"] {
        steps.assert_carried(step, 300);
    }
    steps.assert_carried("xdp", 2_000);
    steps.assert_forwarded("xdp", 2_000);
    steps.assert_refused("bridge", &["not a NIC", "byway nic list"]);
    steps.assert_refused("bridge-bind", &["not a NIC", "byway nic list"]);

    steps.assert_refused("unbound", &["bound to e1000e", &format!("byway nic bind {NIC}")]);
    steps.assert_refused("routed", &["eth1 has a route", "--force"]);
    steps.assert_refused("addressed", &["eth1 has the address 192.0.2.2", "--force"]);
    let kept = steps.listed("kept");
    assert_eq!((&kept["driver"], &kept["interfaces"]), (&json!("e1000e"), &json!(["eth1"])));
    steps.assert_refused("ungrantable", &["cannot grant it"]);
    assert_eq!(steps.listed("restored"), kept);
    assert_eq!(steps.outcome("override").stdout, "(null)\n");
    assert_has(&steps.outcome("forced").expect(0).stdout, &["is bound to vfio-pci"]);
    let bound = steps.listed("bound");
    assert_eq!((&bound["usable"], &bound["model"]), (&json!(true), &json!("e1000e")));
    assert_has(&steps.outcome("returned").expect(0).stdout, &["is bound to e1000e, as eth1"]);
}

/// For a guest with no IOMMU, whose boot another test pays for. Its data NIC is made to look like a
/// device that Byway does not know.
pub const WITHOUT_IOMMU: &str = r#"
    if is_sender; then
        step no-iommu $BYWAY nic forward $NIC
        step no-iommu-bind $BYWAY nic bind eth1 --force
        echo 0x1234 >$TMPDIR/device
        mount --bind $TMPDIR/device /sys/bus/pci/devices/$NIC/device
        step unsupported $BYWAY nic forward $NIC
        step table $BYWAY nic list
    fi
"#;

pub fn assert_explained_without_iommu(steps: &Steps) {
    for step in ["no-iommu", "no-iommu-bind"] {
        steps.assert_refused(step, &["behind no IOMMU", "intel_iommu=on"]);
    }
    let unsupported = ["no driver for device 1af4:1234", "xdp/eth1"];
    steps.assert_refused("unsupported", &unsupported);
    assert_has(&steps.outcome("table").expect(0).stdout, &unsupported);
}

#[test]
fn the_list_gives_a_remedy_for_each_nic_that_cannot_be_driven() {
    let (text, list) = (byway("nic list", &[]).expect(0), byway("nic list --json", &[]).expect(0));
    let list = list.json();
    let nics = list.as_array().unwrap();
    assert_eq!(text.stdout.contains("no PCI NIC"), nics.is_empty(), "{}", text.stdout);
    for nic in nics {
        assert_has(&text.stdout, &[nic["address"].as_str().unwrap()]);
        assert_eq!(nic["usable"], nic["problem"].is_null());
    }
}

#[test]
fn bad_arguments_are_usage_errors() {
    // No host has this PCI domain.
    let pktgen = "pktgen fffffff0:00:00.0 --to 02:00:00:00:00:01";
    for (arguments, complaint) in [
        ("forward carrier-pigeon", "not a port such as"),
        ("forward vfio/5", "not a PCI address"),
        ("bind fffffff0:00:00.0 --user no:body", "no such user"),
        ("pktgen fffffff0:00:00.0 --to 02:00", "Ethernet address"),
        (&format!("{pktgen} --size 59"), "60-9014"),
        (&format!("{pktgen} --size 100-99"), "60-9014"),
        (&format!("{pktgen} --burst 0"), "1..=1024"),
        (&format!("{pktgen} --ring-size 100"), "power of two"),
        (&format!("{pktgen} --mtu 9001"), "68 to 9000"),
    ] {
        assert_has(&byway(&format!("nic {arguments}"), &[]).expect(2).stderr, &[complaint]);
    }
}
