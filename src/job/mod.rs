//! Jobs: endpoints that a launcher started together, and that know each other by rank.

mod by_hand;
mod pmi;
mod pmix;
mod store;

use std::ops::Deref;
use std::str::FromStr;
use std::time::{Duration, Instant};

use rustix::process::{PTracer, Pid, set_ptracer};

use self::pmi::Pmi;
#[cfg(feature = "testing")]
pub use self::pmi::fuzz::pmi_client;
use self::pmix::Pmix;
use crate::{Config, Endpoint, Group, Peer, Rank, Result, StartError};

/// The most ranks that a job may have.
const MAX_SIZE: u32 = 1 << 24;

/// An [`Endpoint`], to which it derefs, that has joined the job that this process belongs to.
///
/// | Started by | Found through |
/// |---|---|
/// | `byway run`, MPICH's `mpiexec`, `srun --mpi=pmi2` | `PMI_FD`, `PMI_RANK`, `PMI_SIZE` |
/// | Open MPI's `mpirun`, `srun --mpi=pmix` | `PMIX_RANK`, and libpmix |
/// | Anything else | `BYWAY_RANK`, `BYWAY_SIZE`, `BYWAY_ROOT=host:port`, `BYWAY_JOB_KEY` |
/// | Nothing | It is a job of one |
///
/// ```
/// let job = byway::Job::join()?;
/// let mut total = [job.rank().0 + 1];
/// job.allreduce(job.world(), &mut total, |a, b| a + b)?;
/// assert_eq!(total, [job.size() * (job.size() + 1) / 2]);
/// # Ok::<(), byway::StartError>(())
/// ```
pub struct Job {
    endpoint: Endpoint,
    world: Group,
}

/// This process's place in its job.
#[derive(Clone, Copy)]
struct Seat {
    rank: u32,
    size: u32,
}

impl Job {
    /// Joins, with the settings that the `BYWAY_*` variables give.
    pub fn join() -> Result<Self, StartError> {
        Self::join_with(&Config::from_env()?)
    }

    /// Joins, and returns once every rank has. Nothing is connected until it is first used.
    pub fn join_with(config: &Config) -> Result<Self, StartError> {
        let by = Deadline::after(config.join_timeout, "BYWAY_JOIN_TIMEOUT");
        if by_hand::is_present() {
            by_hand::join(config, by)
        } else if pmi::is_present() {
            store::join(Pmi::connect(by)?, config, by)
        } else if pmix::is_present() {
            store::join(Pmix::connect(by)?, config, by)
        } else if is_one_of_many_tasks() {
            let cause =
                "srun started several tasks with no way to meet; add --mpi=pmi2 or --mpi=pmix";
            Err(StartError::Join(cause.into()))
        } else {
            let endpoint = Endpoint::open(config)?;
            let world = Group::new(0, vec![endpoint.add_peer(&endpoint.address())], Rank(0))?;
            Ok(Self { endpoint, world })
        }
    }

    /// Whether something started this process as a rank. If not, joining gives a job of one.
    pub fn is_launched() -> bool {
        by_hand::is_present() || pmi::is_present() || pmix::is_present() || is_one_of_many_tasks()
    }

    /// All the ranks, for collectives.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.world.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.world.size()
    }

    /// The peer of a rank.
    pub fn peer(&self, rank: Rank) -> Result<Peer> {
        self.world.peer(rank)
    }

    /// The endpoint and the [`world`](Self::world), say to [`share`](Endpoint::share) the one.
    pub fn into_parts(self) -> (Endpoint, Group) {
        (self.endpoint, self.world)
    }

    /// [Closes](Endpoint::close) the endpoint, and leaves the job. Dropping it does the same.
    pub fn close(self) -> Result<()> {
        self.endpoint.close()
    }
}

impl Deref for Job {
    type Target = Endpoint;

    #[inline(always)]
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.size())
    }
}

/// Whether this is one of several tasks of a Slurm step, which would each run as a job of one.
fn is_one_of_many_tasks() -> bool {
    number("SLURM_STEP_NUM_TASKS").is_ok_and(|tasks: u32| tasks > 1)
}

/// Under Yama, as on Ubuntu, a process may copy from another only if that one allows it. This
/// allows the launcher's descendants, which are the local ranks. Without Yama it fails.
fn trust_descendants_of(launcher: Option<Pid>) {
    if let Some(launcher) = launcher {
        let _ = set_ptracer(PTracer::ProcessID(launcher));
    }
}

/// When waiting for the launcher or the other ranks ends.
#[derive(Clone, Copy)]
struct Deadline {
    start: Instant,
    patience: Duration,
    /// Where the patience comes from.
    setting: &'static str,
}

impl Deadline {
    fn after(patience: Duration, setting: &'static str) -> Self {
        Self { start: Instant::now(), patience, setting }
    }

    /// For the launcher to acknowledge that this rank is done.
    fn farewell() -> Self {
        Self::after(Duration::from_secs(5), "a fixed limit")
    }

    fn left(&self) -> Duration {
        self.patience.saturating_sub(self.start.elapsed())
    }

    /// The error for something that did not happen in time.
    fn missed(&self, what: impl std::fmt::Display) -> StartError {
        StartError::Join(format!("{what} within {:?} ({})", self.patience, self.setting))
    }
}

/// A variable's value without the space around it, unless that leaves nothing.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn required(name: &str) -> Result<String, StartError> {
    variable(name).ok_or_else(|| StartError::Join(format!("{name} is not set")))
}

fn number<T: FromStr>(name: &str) -> Result<T, StartError> {
    let value = required(name)?;
    value.parse().map_err(|_| StartError::Join(format!("{name} is {value:?}, not a whole number")))
}

impl Seat {
    fn from_variables(rank_name: &str, size_name: &str) -> Result<Self, StartError> {
        Self::new((rank_name, number(rank_name)?), (size_name, number(size_name)?))
    }

    /// Each number comes with what to call it in an error.
    fn new(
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
