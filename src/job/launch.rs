//! What every way of joining has in common: the launcher's variables, a seat, and a deadline.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::str::FromStr;
use std::time::{Duration, Instant};

use byway_btl::control::Reach;
use byway_btl::sleep_on;
use rustix::process::{PTracer, Pid, set_ptracer};

use crate::{Config, Endpoint, Listen, StartError};

/// The most ranks that a job may have.
pub const MAX_SIZE: u32 = 1 << 24;

/// Whether this is one of several tasks of a Slurm step, which would each run as a job of one.
pub fn is_one_of_many_tasks() -> bool {
    number("SLURM_STEP_NUM_TASKS").is_ok_and(|tasks: u32| tasks > 1)
}

/// Under Yama, as on Ubuntu, a process may copy from another only if that one allows it. This
/// allows the launcher's descendants, which are the local ranks. Without Yama it fails.
pub fn trust_descendants_of(launcher: Option<Pid>) {
    if let Some(launcher) = launcher {
        let _ = set_ptracer(PTracer::ProcessID(launcher));
    }
}

/// If a job spans hosts, this host's addresses that are known to lead to the others.
pub type Outside = Option<Vec<IpAddr>>;

/// Has a rank's endpoint listen as `config` says. Unasked, it opens a port only if some rank is outside.
pub fn listen(
    endpoint: &mut Endpoint,
    config: &Config,
    outside: Outside,
) -> Result<(), StartError> {
    let listen = match config.listen {
        Listen::Host if outside.is_some() => Listen::Any,
        chosen => chosen,
    };
    let reach = Reach { ports: config.ports.clone(), preferred: outside.unwrap_or_default() };
    Ok(endpoint.listen(listen, &reach)?)
}

/// When waiting for the launcher or the other ranks ends.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    pub patience: Duration,
    /// Where the patience comes from.
    setting: &'static str,
}

impl Deadline {
    pub fn after(patience: Duration, setting: &'static str) -> Self {
        Self { start: Instant::now(), patience, setting }
    }

    /// For the launcher to acknowledge that this rank is done.
    pub fn farewell() -> Self {
        Self::after(Duration::from_secs(5), "a fixed limit")
    }

    pub fn left(&self) -> Duration {
        self.patience.saturating_sub(self.start.elapsed())
    }

    /// This deadline, or one `patience` from now if that is sooner.
    pub fn or_within(self, patience: Duration) -> Self {
        Self::after(self.left().min(patience), self.setting)
    }

    /// Waits until `source` is readable, and says whether that was in time.
    pub fn await_input(&self, source: BorrowedFd) -> bool {
        loop {
            let left = self.left();
            let [is_ready] = sleep_on([source], Instant::now().checked_add(left));
            if is_ready || left.is_zero() {
                return is_ready;
            }
        }
    }

    /// The error for something that did not happen in time.
    pub fn missed(&self, what: impl std::fmt::Display) -> StartError {
        StartError::Join(self.shortfall(what))
    }

    /// Its text.
    pub fn shortfall(&self, what: impl std::fmt::Display) -> String {
        format!("{what} within {:?} ({})", self.patience, self.setting)
    }
}

/// A variable's value without the space around it, unless that leaves nothing.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

pub fn required(name: &str) -> Result<String, StartError> {
    variable(name).ok_or_else(|| StartError::Join(format!("{name} is not set")))
}

pub fn number<T: FromStr>(name: &str) -> Result<T, StartError> {
    let value = required(name)?;
    value.parse().map_err(|_| StartError::Join(format!("{name} is {value:?}, not a whole number")))
}

/// This process's place in its job.
#[derive(Clone, Copy)]
pub struct Seat {
    pub rank: u32,
    pub size: u32,
}

impl Seat {
    pub fn from_variables(rank_name: &str, size_name: &str) -> Result<Self, StartError> {
        Self::new((rank_name, number(rank_name)?), (size_name, number(size_name)?))
    }

    /// Each number comes with what to call it in an error.
    pub fn new(
        (rank_name, rank): (&str, u32),
        (size_name, size): (&str, u32),
    ) -> Result<Self, StartError> {
        let cause = if !(1..=MAX_SIZE).contains(&size) {
            format!("{size_name} is {size}, and a job has 1 to {MAX_SIZE} ranks")
        } else if rank >= size {
            format!("{rank_name} is {rank}, and the ranks of this job are 0 to {}", size - 1)
        } else {
            return Ok(Self { rank, size });
        };
        Err(StartError::Join(cause))
    }
}
