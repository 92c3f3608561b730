//! The command on vhost-user ports, with a model of a switch between them.

use std::os::unix::net::UnixListener;
use std::thread;

use byway_driver::testing::{BackEnd, VirtioNet};
use serde_json::Value;

use crate::{BYWAY, assert_has, byway, command, run};

/// Runs a script as two ranks, in a folder with a switch's sockets `0` and `1`, and with the command
/// as `$0`. Gives what it prints.
fn on_a_switch(script: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let ends = ["0", "1"].map(|name| {
        let listener = UnixListener::bind(folder.path().join(name)).unwrap();
        thread::spawn(move || {
            // SAFETY: the model touches only the rings and buffers that the driver gives it.
            unsafe { BackEnd::serve(listener.accept().unwrap().0, VirtioNet::new(1)) }.unwrap()
        })
    });
    let switch = thread::spawn(|| {
        let ends = ends.map(|end| end.join().unwrap());
        BackEnd::join(ends.each_ref());
        ends
    });
    let mut job = command(BYWAY, &[]);
    job.args(["run", "-n", "2", "--", "sh", "-c", script, BYWAY]).current_dir(&folder);
    let report = run(&mut job).expect(0).json();
    switch.join().unwrap();
    report
}

#[test]
fn check_passes_through_a_switch() {
    let report = on_a_switch(
        r#"export BYWAY_BTL=verbs:vhost/$PMI_RANK@192.0.2.$((PMI_RANK + 1))/24/mtu/4200
        exec "$0" check --json --seconds 0"#,
    );
    assert_eq!(report["passed"], true);
    assert_eq!(report["transports"][0], "verbs:vhost/0@192.0.2.1/24/mtu/4200");
}

#[test]
fn pktgen_verifies_what_forward_sends_back() {
    let report = on_a_switch(
        r#"if [ "$PMI_RANK" = 1 ]; then
            echo $$ >pid && exec "$0" nic forward vhost/1 --ring split >log 2>&1
        fi
        until mac=$(grep -os '\(..:\)\{5\}..' log); do sleep 0.05; done
        "$0" nic pktgen vhost/0 --to "$mac" --size 60-1514 --count 5000 --json && kill "$(cat pid)""#,
    );
    // The first window is lost if it leaves before the switch has joined its ports.
    assert!(report["verified"].as_u64().unwrap() >= 5000 - 128 && report["wrong"] == 0, "{report}");
}

#[test]
fn a_missing_switch_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    let arguments =
        format!("check --btl verbs:vhost/{}/0@192.0.2.1/24 -n 1", folder.path().display());
    assert_has(&byway(&arguments, &[]).stderr, &["no switch listens", "vhost-server/"]);
}
