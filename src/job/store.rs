//! Joining through a launcher's key-value store, from which an address is fetched on first use.
//!
//! A rank must know who is calling before it has fetched that caller's address. So rank 0 picks a
//! seed, from which every rank's incarnation follows.
//!
//! | Step | Each rank puts | And after the fence gets |
//! |---|---|---|
//! | `seat` | A beacon's name, and its IP addresses | Its own seat. Rank 0 gets seats until it cannot see one's beacon |
//! | `plan` | Rank 0 only: the seed, and if the job spans hosts, the addresses of two | The plan |
//! | `address` | Its address | Nothing |

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use byway_btl::control::{HostMarker, Incarnation};
use byway_btl::ip;
use byway_pml::job_group;
use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;
use serde::{Deserialize, Serialize};

use super::Job;
use super::launch::{Deadline, Seat, listen};
use crate::{Address, Config, Endpoint, Error, Listen, Rank, StartError};

/// A launcher. Values hold secrets, so no error quotes one. Dropping it leaves the job.
pub trait Store: Send + 'static {
    fn seat(&self) -> Seat;

    /// Publishes a short value under this rank's `key`, which is used only once.
    fn put(&mut self, key: &'static str, value: &[u8], by: Deadline) -> Result<(), StartError>;

    /// Returns when every rank has called it. What they put before can then be had.
    fn fence(&mut self, by: Deadline) -> Result<(), StartError>;

    /// What a rank has put, if it has.
    fn get(
        &mut self,
        rank: u32,
        key: &'static str,
        by: Deadline,
    ) -> Result<Option<Vec<u8>>, StartError>;

    /// Has dropping it tell the launcher that all is well. Otherwise this rank has failed.
    fn commit(&mut self);

    /// Asks the launcher to end every rank, and to exit with `status`.
    fn abort(&mut self, status: u8, by: Deadline) -> Result<(), StartError>;
}

/// The launcher of the job that this process has joined, which it can do only once.
static LAUNCHER: OnceLock<Weak<Mutex<dyn Store>>> = OnceLock::new();

/// Has the launcher end the job, if there still is one, and gives it time to end this process.
pub fn abort(status: u8) {
    let Some(store) = LAUNCHER.get().and_then(Weak::upgrade) else { return };
    await_forwarded_output();
    let by = Deadline::farewell();
    match store.lock().unwrap_or_else(PoisonError::into_inner).abort(status, by) {
        // To exit first would have the other ranks report this one's death.
        Ok(()) => std::thread::sleep(by.left()),
        Err(error) => tracing::warn!(%error, "cannot ask the launcher to end the job"),
    }
}

/// Waits briefly for the launcher to read what this rank has printed, which it drops as it ends a job.
fn await_forwarded_output() {
    let by = Deadline::farewell().or_within(Duration::from_millis(200));
    for stream in [std::io::stdout().as_fd(), std::io::stderr().as_fd()] {
        let is_pipe = fstat(stream).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo());
        while is_pipe && ioctl_fionread(stream).is_ok_and(|len| len > 0) && !by.left().is_zero() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Twice this many must fit one of a launcher's values.
const MAX_ADDRESSES: usize = 10;

#[derive(PartialEq, Serialize, Deserialize)]
struct Claim {
    /// It also tells apart two processes that believe themselves the same rank.
    beacon: Incarnation,
    addresses: Vec<IpAddr>,
}

#[derive(Serialize, Deserialize)]
struct Plan {
    seed: [u8; 32],
    /// If the job spans hosts, the addresses of two of them. Each rank is away from at least one.
    landmarks: Option<Vec<IpAddr>>,
}

pub fn join(mut store: impl Store, config: &Config, by: Deadline) -> Result<Job, StartError> {
    let Seat { rank, size } = store.seat();
    let plan = agree(&mut store, by)?;
    let incarnation = |rank| Incarnation::derive(&plan.seed, rank);
    let inward = Config { listen: Listen::Host, ..config.clone() };
    let mut endpoint = Endpoint::open_as(&inward, Some(incarnation(rank)))?;
    listen(&mut endpoint, config, plan.landmarks.as_deref().map(ip::sources_towards))?;
    store.put("address", &endpoint.address().to_bytes(), by)?;

    let store = Arc::new(Mutex::new(store));
    // The engine may outlive the endpoint, and must not keep the launcher waiting.
    let (launcher, patience) = (Arc::downgrade(&store), config.connect_timeout);
    LAUNCHER.get_or_init(|| launcher.clone() as _);
    let directory = move |rank| {
        let store = launcher.upgrade().ok_or("the job is over")?;
        fetch_address(&mut *store.lock().unwrap_or_else(PoisonError::into_inner), rank, patience)
    };
    let members = endpoint.worker.add_listed((0..size).map(incarnation), directory)?;
    {
        // Nobody calls before all have listed all, which makes each peer's number its rank.
        let mut store = store.lock().unwrap_or_else(PoisonError::into_inner);
        store.fence(by)?;
        store.commit();
    }
    // The launcher hears that this rank is done only once its peers have had their goodbyes.
    endpoint.worker.keep_until_closed(Box::new(store));
    Ok(Job { endpoint, world: job_group(members, Rank(rank))? })
}

fn agree(store: &mut impl Store, by: Deadline) -> Result<Plan, StartError> {
    let Seat { rank, size } = store.seat();
    let (beacon, mut addresses) = (HostMarker::new().map_err(Error::from)?, ip::own_addresses(&[]));
    addresses.truncate(MAX_ADDRESSES);
    let claim = Claim { beacon: beacon.name(), addresses };
    write(store, "seat", &claim, by)?;
    store.fence(by)?;
    if read::<Claim>(store, rank, "seat", by)? != claim {
        return Err(StartError::Join(format!("two processes have rank {rank}")));
    }
    if rank == 0 {
        let mut plan = Plan { seed: [0; 32], landmarks: None };
        getrandom::fill(&mut plan.seed).map_err(|error| StartError::Join(error.to_string()))?;
        // Launchers fill one host after another, so the last rank usually settles it.
        let mut others = (1..size).rev();
        while plan.landmarks.is_none()
            && let Some(other) = others.next()
        {
            let theirs: Claim = read(store, other, "seat", by)?;
            if !HostMarker::is_visible(theirs.beacon) {
                plan.landmarks = Some([&claim.addresses[..], &theirs.addresses].concat());
            }
        }
        write(store, "plan", &plan, by)?;
    }
    store.fence(by)?;
    read(store, 0, "plan", by)
}

fn write(
    store: &mut impl Store,
    key: &'static str,
    value: &impl Serialize,
    by: Deadline,
) -> Result<(), StartError> {
    store.put(key, &postcard::to_stdvec(value).expect("plain data is serialisable"), by)
}

fn read<T: for<'a> Deserialize<'a>>(
    store: &mut impl Store,
    rank: u32,
    key: &'static str,
    by: Deadline,
) -> Result<T, StartError> {
    let absent = || format!("no process has rank {rank}, so two may have the same");
    let garbled = |_| format!("the launcher garbled the {key} of rank {rank}");
    let value = store.get(rank, key, by)?.ok_or_else(absent);
    value.and_then(|value| postcard::from_bytes(&value).map_err(garbled)).map_err(StartError::Join)
}

fn fetch_address(store: &mut impl Store, rank: u32, patience: Duration) -> Result<Address, String> {
    tracing::debug!(rank, "fetching an address from the launcher");
    match store.get(rank, "address", Deadline::after(patience, "BYWAY_CONNECT_TIMEOUT")) {
        Ok(Some(bytes)) => Address::from_bytes(&bytes).map_err(|error| error.to_string()),
        Ok(None) => Err("the launcher does not have its address".into()),
        Err(StartError::Join(cause)) => Err(cause),
        Err(other) => Err(other.to_string()),
    }
}
