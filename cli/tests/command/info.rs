//! `byway info`, run as a user runs it. These tests hold on a host with or without RDMA devices.

use std::fs::File;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::{BYWAY, command};

fn info(variables: &[(&str, &str)]) -> Command {
    let mut info = command(BYWAY, variables);
    info.arg("info");
    info
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output
}

fn report(variables: &[(&str, &str)]) -> Value {
    serde_json::from_slice(&succeed(info(variables).arg("--json")).stdout).unwrap()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

#[test]
fn the_btls_that_need_no_hardware_are_usable() {
    let report = report(&[]);
    for name in ["self", "sm", "tcp"] {
        let expected = json!({ "name": name, "usable": true, "problem": null });
        assert_eq!(named(&report["btls"], name), &expected);
    }
    assert_eq!(named(&report["interfaces"], "lo")["addresses"][0], "127.0.0.1/8");
}

#[test]
fn verbs_has_either_a_usable_device_or_a_reason_and_a_remedy() {
    let report = report(&[]);
    let verbs = named(&report["btls"], "verbs");
    let has_device = report["devices"].as_array().unwrap().iter().any(|it| it["usable"] == true);
    assert_eq!(verbs["usable"], has_device);
    assert_eq!(verbs["problem"].as_str().is_some_and(|text| text.contains("; ")), !has_device);
}

#[test]
fn verbs_is_usable_on_the_engine_with_no_device() {
    let report = report(&[("BYWAY_BTL", "verbs:udp/lo")]);
    assert_eq!(named(&report["btls"], "verbs")["usable"], true);
}

#[test]
fn the_rails_in_force_are_those_listed_and_self() {
    let report = report(&[("BYWAY_BTL", "TCP:lo")]);
    let mut rails: Vec<String> =
        serde_json::from_value(report["endpoint"]["transports"].clone()).unwrap();
    rails.sort();
    assert_eq!(rails, ["self", "tcp:lo"]);
}

#[test]
fn an_unknown_device_or_interface_is_a_finding_with_the_reason() {
    let no_device = if cfg!(feature = "ibv") { "RDMA device" } else { "`ibv` feature" };
    for (entry, reason) in [("verbs:Absent0", no_device), ("tcp:Absent0", "usable interfaces: ")] {
        let endpoint = &report(&[("BYWAY_BTL", entry)])["endpoint"];
        let problem = endpoint["problem"].as_str().unwrap();
        assert!(problem.starts_with(&format!("cannot use {entry}: ")), "{problem}");
        assert!(problem.contains(reason), "{problem}");
        assert_eq!(endpoint["usable"], false);
    }
}

#[test]
fn settings_show_the_value_in_force_and_whether_it_is_the_default() {
    let settings = &report(&[("BYWAY_CREDIT", " 2m\r")])["settings"];
    for (name, value, is_default) in [
        ("BYWAY_CREDIT", json!("2 MiB"), false),
        ("BYWAY_CONNECT_TIMEOUT", json!("30s"), true),
        ("BYWAY_VERBS_MTU", Value::Null, true),
    ] {
        let expected = json!({ "name": name, "value": value, "default": is_default });
        assert_eq!(named(settings, name), &expected);
    }
}

#[test]
fn a_port_that_a_service_holds_does_not_disturb_the_report() {
    let service = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let at = service.local_addr().unwrap().to_string();
    assert_eq!(report(&[("BYWAY_LISTEN", &at)])["endpoint"]["usable"], true);
}

#[test]
fn the_text_has_the_btls_the_limits_and_the_settings() {
    let script = r#"ulimit -l 64 && exec timeout 60 "$0" info"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_byway")]).env_clear();
    let text = String::from_utf8(succeed(&mut shell).stdout).unwrap();
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "locked memory 64 KiB; to register more for RDMA, raise memlock",
        "single copy",
        "self usable sm usable tcp usable",
        "tcp:lo 127.0.0.1/8",
        "BYWAY_CREDIT 8 MiB (default)",
    ] {
        assert!(words.contains(part), "`{part}` is not in:\n{text}");
    }
}

#[test]
fn a_reader_that_has_left_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = succeed(info(&[("BYWAY_BTL", "sm")]).stdout(writer));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

#[test]
fn a_full_disk_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = info(&[]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{output:?}");
}

#[test]
fn the_mpi_settings_name_the_provider_wherever_it_is_installed_or_say_that_it_is_not() {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let prefix = scratch.path().canonicalize().unwrap().join("it's $(not) a `command`");
    let (byway, folder) = (prefix.join("bin/byway"), prefix.join("lib/byway"));
    [&prefix.join("bin"), &folder].into_iter().for_each(|it| std::fs::create_dir_all(it).unwrap());
    std::fs::hard_link(BYWAY, &byway).unwrap();
    let missing = crate::run(command(&byway, &[]).args(["info", "--mpi"])).expect(1);
    crate::assert_has(&missing.stderr, &["libbyway-fi.so", "make ofi"]);
    assert_eq!(missing.stdout, "");

    File::create(folder.join("libbyway-fi.so")).unwrap();
    let script = r#"eval "$("$0" info --mpi)" && printenv FI_PROVIDER_PATH FI_PROVIDER"#;
    let found = crate::run(command("sh", &[]).args(["-c", script]).arg(&byway)).expect(0);
    assert_eq!(found.stdout, format!("{}\nbyway\n", folder.display()));
}
