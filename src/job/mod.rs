//! Jobs: endpoints that a launcher started together, and that know each other by rank.

mod by_hand;
mod launch;
mod pmi;
mod pmix;
mod store;

use std::ops::Deref;

use byway_pml::job_group;

use self::launch::{Deadline, is_one_of_many_tasks};
use self::pmi::Pmi;
#[cfg(feature = "testing")]
pub use self::pmi::fuzz::pmi_client;
use self::pmix::Pmix;
use crate::{Config, Endpoint, Group, Peer, Rank, Result, StartError};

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
/// # Ok::<(), byway::Error>(())
/// ```
pub struct Job {
    endpoint: Endpoint,
    world: Group,
}

impl Job {
    /// Joins, with the settings that the `BYWAY_*` variables give.
    pub fn join() -> Result<Self, StartError> {
        Self::join_with(&Config::from_env()?)
    }

    /// Joins, and returns once every rank has. Nothing is connected until it is first used.
    pub fn join_with(config: &Config) -> Result<Self, StartError> {
        let _plugged = byway_process::Plugged::streams();
        let by = Deadline::after(config.join_timeout, "BYWAY_JOIN_TIMEOUT");
        if by_hand::is_present() {
            by_hand::join(config, by)
        } else if pmi::has_socket() || pmi::is_present() && !pmix::is_present() {
            store::join(Pmi::connect(by)?, config, by)
        } else if pmix::is_present() {
            store::join(Pmix::connect(by)?, config, by)
        } else if is_one_of_many_tasks() {
            let cause =
                "srun started several tasks with no way to meet; add --mpi=pmi2 or --mpi=pmix";
            Err(StartError::Join(cause.into()))
        } else {
            let endpoint = Endpoint::open(config)?;
            let world = job_group(vec![endpoint.add_peer(&endpoint.address())], Rank(0))?;
            Ok(Self { endpoint, world })
        }
    }

    /// Whether something started this process as a rank. If not, joining gives a job of one.
    pub fn is_launched() -> bool {
        by_hand::is_present() || pmi::is_present() || pmix::is_present() || is_one_of_many_tasks()
    }

    /// Ends this process's job at once, on any thread, and whatever has become of the `Job`. No destructor
    /// or exit handler runs, so flush what must be seen.
    ///
    /// The launcher kills every rank, and exits with `status`, except that `srun --mpi=pmi2` reports the kill.
    /// With no launcher, or after [`close`](Self::close), only this process exits, and its peers find it dead.
    pub fn abort(status: u8) -> ! {
        store::abort(status);
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(status.into()) }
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
