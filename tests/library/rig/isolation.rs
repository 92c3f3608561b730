//! Processes for tests that measure or restrict one: the test binary runs itself again, for the
//! calling test alone. A *launcher* is a command that the new process runs under, or nothing.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use byway::{Config, Endpoint, Event};

use super::{Side, serve, with_secret};

/// Set only in a child, to what its parent has to tell it.
const ERRAND: &str = "LIBRARY_TEST_ERRAND";
/// The emulator that the test binary runs under, if it is built for another kind of CPU.
const EMULATOR: &str = "TEST_EMULATOR";

/// A child process, which does not outlive a parent that fails.
struct Rerun(Child);

impl Rerun {
    fn spawn(launcher: &[&str], errand: &str) -> Self {
        let (binary, thread) = (std::env::current_exe().unwrap(), std::thread::current());
        let test = [binary.to_str().unwrap(), "--exact", thread.name().unwrap(), "--nocapture"];
        let emulator = std::env::var(EMULATOR).ok();
        let words = [launcher, emulator.as_deref().as_slice(), &test].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env(ERRAND, errand).stdout(Stdio::piped());
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot run {}: {error}", words[0])))
    }

    fn assert_passes(mut self) {
        let report = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        print!("{report}");
        assert!(self.0.wait().unwrap().success() && report.contains(" 1 passed"));
    }
}

impl Drop for Rerun {
    fn drop(&mut self) {
        // Both fail only if the child is gone already.
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Runs `test` in a process of its own.
pub fn alone(test: impl FnOnce()) {
    alone_under(&[], test);
}

/// As [`alone`], under a launcher.
pub fn alone_under(launcher: &[&str], test: impl FnOnce()) {
    match std::env::var_os(ERRAND) {
        Some(_) => test(),
        None => Rerun::spawn(launcher, "alone").assert_passes(),
    }
}

/// Runs `test` in a process of its own, which it must abort.
pub fn alone_until_aborted(test: impl FnOnce()) {
    if std::env::var_os(ERRAND).is_some() {
        return test();
    }
    let status = Rerun::spawn(&["prlimit", "--core=0"], "alone").0.wait().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGABRT));
}

/// Runs `here` in this process and `there` in a new one, on two sides that are connected.
pub fn apart(
    config: Config,
    launcher: &[&str],
    here: impl FnOnce(&Side),
    there: impl FnOnce(&Side),
) {
    converse(config, launcher, (here, there), Rerun::assert_passes);
}

/// As [`apart`], where `there` must end by `SIGKILL`.
pub fn apart_until_killed(config: Config, here: impl FnOnce(&Side), there: impl FnOnce(&Side)) {
    converse(config, &[], (here, there), |mut child| {
        assert_eq!(child.0.wait().unwrap().signal(), Some(libc::SIGKILL));
    });
}

/// As [`apart`], where `there` must end by `exit(0)`.
pub fn apart_until_exit(config: Config, here: impl FnOnce(&Side), there: impl FnOnce(&Side)) {
    converse(config, &[], (here, there), |mut child| assert!(child.0.wait().unwrap().success()));
}

fn converse(
    config: Config,
    launcher: &[&str],
    (here, there): (impl FnOnce(&Side), impl FnOnce(&Side)),
    judge: fn(Rerun),
) {
    let config = with_secret(config);
    if let Some(service) = std::env::var(ERRAND).ok().filter(|errand| errand != "alone") {
        let client = Endpoint::open(&config).unwrap();
        let server = client.connect(&service).unwrap();
        return there(&Side::new(client, server));
    }
    let (server, service) = serve(&config, "127.0.0.1:0");
    let child = Rerun::spawn(launcher, &service);
    let event = server.within(config.connect_timeout).event();
    let Ok(Event::Joined(client)) = event else { panic!("the child did not call: {event:?}") };
    here(&Side::new(server, client));
    judge(child);
}
