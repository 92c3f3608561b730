//! What the tests stand on: endpoints on any BTL, and the macros that run a test on each.

pub mod heap;
pub mod isolation;
pub mod model;
mod network;
pub mod seccomp;
mod side;
mod victim;
mod watchdog;

use std::time::Duration;

use byway::{Config, Endpoint, Listen, Secret, Transport};

pub use self::network::{Network, in_threads, mock, open_on, verbs};
pub use self::side::Side;
pub use self::victim::Victim;

/// The deadline of a wait that is meant to time out.
pub const MOMENT: Duration = Duration::from_millis(20);

/// Makes each function of a [`Network`] a module, with a test for each of the named networks.
macro_rules! on {
    ($networks:tt: $($test:ident),+ $(,)?) => { $(on!(@module $test $networks);)+ };
    (@module $test:ident [$($network:ident),+]) => {
        mod $test {
            $(#[test]
            fn $network() {
                super::$test($crate::rig::Network::$network());
            })+
        }
    };
}

/// Runs tests on every BTL that joins two endpoints.
macro_rules! between_endpoints {
    ($($test:ident),+ $(,)?) => { between_endpoints!([] $($test),+); };
    ([$($more:ident)?] $($test:ident),+) => {
        on!([sm, tcp, udp, roce, meagre, key_0, key_64, key_256, in_place, put_only, get_only, no_rdma
            $(, $more)?]: $($test),+);
    };
}

/// Runs tests on every BTL, `self` included.
macro_rules! on_every_btl {
    ($($test:ident),+ $(,)?) => { between_endpoints!([own] $($test),+); };
}

/// Settings for an endpoint on `transports`. Every test asks for some, so this starts its watchdog.
pub fn config(transports: &[Transport]) -> Config {
    watchdog::start();
    let mut config = Config::default();
    config.transports = transports.into();
    config.close_timeout = Duration::from_secs(10);
    config
}

/// The entry `tcp:lo`.
pub fn loopback() -> Transport {
    Transport::Tcp(Some("lo".into()))
}

/// `config`, with the secret that services and their clients share.
pub fn with_secret(mut config: Config) -> Config {
    config.secret = Some(Secret::from_phrase(b"open sesame"));
    config
}

/// Opens a service at `place`, and gives the `host:port` that it got.
pub fn serve(config: &Config, place: &str) -> (Endpoint, String) {
    let mut config = config.clone();
    config.listen = Listen::At(place.parse().unwrap());
    let server = Endpoint::open(&config).unwrap();
    let service = server.address().candidates().next().unwrap().to_string();
    (server, service)
}

/// Random bytes that depend only on their number.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Returns once `is_so` holds. The watchdog bounds the wait.
pub fn eventually(mut is_so: impl FnMut() -> bool) {
    while !is_so() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Asserts that something failed, with a message that has each of `phrases`.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, impl ToString>, phrases: &[&str]) {
    let message = outcome.err().expect("it should have failed").to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message:?} lacks {phrases:?}");
}

/// The way into an endpoint's engine, as an adapter has it.
pub fn worker(endpoint: &byway::Endpoint) -> &byway_pml::Worker<byway::Transports> {
    // SAFETY: no test takes an outcome that the safe API waits for.
    unsafe { endpoint.worker() }
}
