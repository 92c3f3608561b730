//! A PMIx client, for Open MPI's `mpirun` and `srun --mpi=pmix`.

mod library;

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

use rustix::process::getppid;

use self::library::{EVERY_RANK, Entry, Library, Process};
use super::launch::{Deadline, Seat, trust_descendants_of, variable};
use super::store::Store;
use crate::StartError;

const NO_ANSWER: &str = "the launcher did not answer";

pub fn is_present() -> bool {
    variable("PMIX_RANK").is_some()
}

pub struct Pmix {
    library: &'static Library,
    own: Process,
    seat: Seat,
    has_joined: bool,
}

/// Makes a call on a thread of its own, since libpmix keeps to no deadline when its server is stuck.
fn call<T: Send + 'static>(
    name: &str,
    (by, if_late): (Deadline, &str),
    call: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, StartError> {
    let failed = |cause| StartError::Join(format!("the PMIx launcher failed in {name}: {cause}"));
    let (sender, outcome) = mpsc::channel();
    byway_process::spawn("byway-pmix", move || drop(sender.send(call())))
        .map_err(|error| failed(error.to_string()))?;
    outcome.recv_timeout(by.left()).map_err(|_| by.missed(if_late))?.map_err(failed)
}

fn own_key(key: &str) -> CString {
    CString::new(format!("byway.{key}")).expect("our keys hold no zero")
}

impl Pmix {
    pub fn connect(by: Deadline) -> Result<Self, StartError> {
        static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);
        if HAS_CONNECTED.swap(true, Ordering::Relaxed) {
            return Err(StartError::Join("a process can join its launcher's job only once".into()));
        }
        let library = Library::load().map_err(|cause| {
            StartError::Join(format!(
                "its launcher speaks PMIx, and {cause}; install libpmix, or add the folder of the \
                 launcher's own to LD_LIBRARY_PATH"
            ))
        })?;
        let own =
            call("PMIx_Init", (by, NO_ANSWER), || library.init()).map_err(|error| match error {
                StartError::Join(cause) => StartError::Join(format!(
                    "{cause}; PMIX_RANK is set, so if no launcher started this process, unset it"
                )),
                other => other,
            })?;
        let job = own.beside(EVERY_RANK);
        let size =
            call("PMIx_Get", (by, NO_ANSWER), move || library.get(&job, &c"pmix.job.size".into()));
        let Entry::Number(size) = size? else {
            return Err(StartError::Join("the PMIx launcher does not give the job's size".into()));
        };
        let seat = Seat::new(("its PMIx rank", own.rank), ("the job's size", size))?;
        trust_descendants_of(getppid());
        Ok(Self { library, own, seat, has_joined: false })
    }
}

impl Store for Pmix {
    fn seat(&self) -> Seat {
        self.seat
    }

    fn put(&mut self, key: &'static str, value: &[u8], by: Deadline) -> Result<(), StartError> {
        let (library, value) = (self.library, value.to_vec());
        call("PMIx_Put", (by, NO_ANSWER), move || library.put(&own_key(key), &value))
    }

    fn fence(&mut self, by: Deadline) -> Result<(), StartError> {
        let library = self.library;
        call(
            "PMIx_Fence, as when a rank ends without joining",
            (by, "not every rank arrived"),
            || library.fence(),
        )
    }

    fn get(
        &mut self,
        rank: u32,
        key: &'static str,
        by: Deadline,
    ) -> Result<Option<Vec<u8>>, StartError> {
        let (library, owner) = (self.library, self.own.beside(rank));
        match call("PMIx_Get", (by, NO_ANSWER), move || library.get(&owner, &own_key(key)))? {
            Entry::Bytes(bytes) => Ok(Some(bytes)),
            _ => Ok(None),
        }
    }

    fn commit(&mut self) {
        self.has_joined = true;
    }

    fn abort(&mut self, status: u8, by: Deadline) -> Result<(), StartError> {
        let library = self.library;
        call("PMIx_Abort", (by, NO_ANSWER), move || library.abort(status))
    }
}

impl Drop for Pmix {
    fn drop(&mut self) {
        let library = self.library;
        if self.has_joined
            && !std::thread::panicking()
            && let Err(error) =
                call("PMIx_Finalize", (Deadline::farewell(), NO_ANSWER), || library.finalize())
        {
            tracing::warn!(%error, "cannot take leave of the launcher");
        }
    }
}
