//! The places where a secret must never turn up.

use byway::{Config, Endpoint, Job};

use crate::{BYWAY, assert_has, command, own_program, run};

const PHRASE: &str = "open sesame";

/// A rank that talks, and then prints all that it can print, with its arguments and environment.
#[test]
#[ignore = "it is a program for the next test to run"]
fn indiscreet_rank() {
    let job = Job::join().unwrap();
    job.barrier(job.world()).unwrap();
    let endpoint: &Endpoint = &job;
    let config = Config::from_env().unwrap();
    println!("{job:?} {endpoint:?} {:?} {config:?}", job.address());
    println!("{:?} {:?}", std::env::args(), std::env::vars());
}

#[test]
fn the_secret_is_in_no_log_argument_variable_or_debug_output_of_a_job() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, PHRASE).unwrap();
    let mut config = Config::default();
    (config.transports, config.secret) =
        (vec![byway::Transport::Sm], byway::read_secret(&file).ok());
    let address = Endpoint::open(&config).unwrap().address().to_bytes();
    let part = &address[24..32];
    let decimal = format!("{part:?}").replace(['[', ']'], "");
    let forms = [PHRASE, &hex::encode(part), &hex::encode_upper(part), &decimal];

    for btl in ["sm", "tcp:lo"] {
        let path = file.path().to_str().unwrap();
        let variables = [("BYWAY_SECRET_FILE", path), ("BYWAY_LOG", "trace"), ("BYWAY_BTL", btl)];
        let mut job = command(BYWAY, &variables);
        job.args(["run", "-n", "2", "--"]).args(own_program("secret::indiscreet_rank"));
        let outcome = run(&mut job).expect(0);
        let text = outcome.stdout + &outcome.stderr;
        assert_has(&text, &["Secret(..)", "PMI_FD", "is connected by"]);
        assert!(forms.iter().all(|form| !text.contains(form)), "{text}");
    }
}
