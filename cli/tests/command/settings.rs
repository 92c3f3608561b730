//! The `BYWAY_*` variables, as the `byway` command meets them, and the log that one turns on.

use byway::{Config, Endpoint, Tag};

use crate::{Outcome, assert_has, byway, command, run};

fn info(variables: &[(&str, &str)]) -> Outcome {
    byway("info", variables)
}

#[track_caller]
fn assert_usage_error(name: &str, value: &str, parts: &[&str]) {
    let Outcome { status, stdout, stderr } = info(&[(name, value)]);
    assert_eq!((status, &*stdout), (Some(2), ""), "{stderr}");
    assert_has(&stderr, &[name]);
    assert_has(&stderr, parts);
}

#[test]
fn an_unknown_btl_is_a_usage_error_with_the_choices() {
    assert_usage_error("BYWAY_BTL", "sm,openib", &["`openib`", "sm, tcp, tcp:INTERFACE, verbs"]);
}

#[test]
fn a_misspelt_variable_is_a_usage_error_with_the_names() {
    assert_usage_error("BYWAY_CREDITS", "1M", &["did you mean BYWAY_CREDIT?", "BYWAY_JOB_KEY"]);
}

#[test]
fn a_value_out_of_range_is_a_usage_error_with_the_range() {
    assert_usage_error("BYWAY_VERBS_SERVICE_LEVEL", "16", &["`16`", "0 to 15"]);
}

#[test]
fn a_missing_or_empty_secret_file_is_a_usage_error() {
    assert_usage_error("BYWAY_SECRET_FILE", "/no/such/file", &["/no/such/file", "No such file"]);
    assert_usage_error("BYWAY_SECRET_FILE", "/dev/null", &["is empty"]);
}

#[test]
fn nothing_is_logged_unasked() {
    let outcome = info(&[("BYWAY_BTL", "sm")]);
    assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""));
}

#[test]
fn a_closing_endpoint_is_summarised_once_on_stderr_at_any_level() {
    let outcome = info(&[("BYWAY_BTL", "sm"), ("BYWAY_LOG", "error")]);
    for subject in ["protocols", "self", "sm"] {
        let line = format!("] summary of {subject}: unused\n");
        assert_eq!(outcome.stderr.matches(&line).count(), 1, "{}", outcome.stderr);
    }
    assert!(!outcome.stdout.contains("summary"));
}

#[test]
fn neither_the_report_nor_the_log_shows_the_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "open sesame\n").unwrap();
    let path = file.path().to_str().unwrap();
    let variables =
        [("BYWAY_SECRET_FILE", path), ("BYWAY_JOB_KEY", "sesame"), ("BYWAY_LOG", "trace")];
    let Outcome { stdout, stderr, .. } = info(&variables);
    assert_has(&stdout, &["(set)"]);
    assert!(!stdout.contains("sesame") && !stderr.contains("sesame"));
}

/// Logging is per process, so the calling test is started again, and there runs `program`.
fn logged(test: &str, level: &str, program: fn()) -> Outcome {
    if std::env::var_os("IS_PROGRAM").is_some() {
        program();
        std::process::exit(0);
    }
    let variables = [("IS_PROGRAM", "1"), ("BYWAY_BTL", "sm"), ("BYWAY_LOG", level)];
    let mut again = command(std::env::current_exe().unwrap(), &variables);
    run(again.args(["--exact", &format!("settings::{test}"), "--nocapture"])).expect(0)
}

/// Sends one message from an endpoint that is then dropped, to one that is closed.
fn send_a_message() {
    let config = Config::from_env().unwrap();
    let (left, right) = (Endpoint::open(&config).unwrap(), Endpoint::open(&config).unwrap());
    left.send((left.add_peer(&right.address()), Tag(1)), &[7_u8; 5]).unwrap();
    right.recv(Tag(1), &mut [0_u8; 5]).unwrap();
    right.close().unwrap();
}

#[test]
fn the_log_needs_no_subscriber() {
    let log = |level| logged("the_log_needs_no_subscriber", level, send_a_message).stderr;
    let (debug, info) = (log("debug"), log("info"));
    assert_has(&debug, &["DEBUG", "is connected by sm", "summary of sm: fragment_bytes=5"]);
    assert!(debug.lines().all(|line| line.starts_with("byway[")), "{debug}");
    assert!(!info.contains("DEBUG"), "{info}");
    assert_eq!(info.matches("summary of protocols").count(), 2, "{info}");
}

#[test]
fn the_programs_own_subscriber_stays() {
    let Outcome { stdout, stderr, .. } =
        logged("the_programs_own_subscriber_stays", "trace", || {
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).init();
            send_a_message();
        });
    assert_has(&stdout, &["is connected by sm"]);
    assert_has(&stderr, &["summary of sm"]);
    assert!(!stderr.contains("is connected"), "{stderr}");
}

#[test]
fn the_manual_names_every_variable() {
    let names: Vec<_> = Config::default().variables().map(|(name, _)| name).collect();
    assert_has(include_str!("../../../docs/settings.md"), &names);
}
