//! The process's one endpoint, from `MPI_Init` to `MPI_Finalize`.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::io::Write;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread::ThreadId;

use byway::{Endpoint, Group, Job, Transports};

use crate::abi::*;
use crate::error::{Error, Result, fail, require};

pub type Worker = byway_pml::Worker<Transports>;
pub type Core<'a> = byway_pml::Core<'a, Transports>;

struct State {
    /// A view of the endpoint's, which is one load nearer.
    worker: ManuallyDrop<Worker>,
    endpoint: Box<dyn Deref<Target = Endpoint>>,
    world: Group,
    thread_level: c_int,
    main_thread: ThreadId,
}

struct Global(UnsafeCell<MaybeUninit<State>>);

// SAFETY: it is written only while the phase keeps readers away. The endpoint is shared if the program has asked for
// `MPI_THREAD_MULTIPLE`, and otherwise the program has promised that one thread at a time calls.
unsafe impl Sync for Global {}

static STATE: Global = Global(UnsafeCell::new(MaybeUninit::uninit()));

const UNBORN: u8 = 0;
const JOINING: u8 = 1;
const RUNNING: u8 = 2;
const FINALIZED: u8 = 3;

static PHASE: AtomicU8 = AtomicU8::new(UNBORN);

/// Shows that the library is running. An object that holds one must lose its handle when the library is finalized.
#[derive(Clone, Copy)]
pub struct Library(());

impl Library {
    /// Joins the job.
    pub fn start(thread_level: c_int) -> Result<Self> {
        let is_first =
            PHASE.compare_exchange(UNBORN, JOINING, Ordering::Acquire, Ordering::Relaxed).is_ok();
        require!(is_first, MPI_ERR_OTHER, "MPI can be initialized only once");
        crate::loader::check_interface()?;
        let (endpoint, world) =
            Job::join().map_err(|why| Error::new(MPI_ERR_OTHER, why))?.into_parts();
        let endpoint: Box<dyn Deref<Target = Endpoint>> = match thread_level {
            MPI_THREAD_MULTIPLE => Box::new(endpoint.share()),
            _ => Box::new(Box::new(endpoint)),
        };
        // SAFETY: each request takes the outcomes of its own operations, windows are used by MPI's rules, and the
        // view ends with the endpoint.
        let worker = unsafe { endpoint.worker().view(None) };
        // A rank that has finalized may have left messages that are still to be received.
        worker.with(|core| core.keep_guests())?;
        let main_thread = std::thread::current().id();
        // SAFETY: no other thread looks before the phase changes.
        unsafe {
            (*STATE.0.get()).write(State { worker, endpoint, world, thread_level, main_thread })
        };
        // SAFETY: no call with a buffer may be made yet. Joining has loaded what libraries it needs.
        unsafe { crate::gpu::watch() };
        PHASE.store(RUNNING, Ordering::Release);
        Ok(Self(()))
    }

    /// Delivers what has been sent, and leaves the job.
    ///
    /// # Safety
    /// No copy of this may be used again.
    pub unsafe fn finalize(self) -> Result {
        let closed = self.worker().close();
        PHASE.store(FINALIZED, Ordering::Release);
        // SAFETY: it was written at the start, and the caller has promised that nothing reads it again.
        unsafe { (*STATE.0.get()).assume_init_drop() };
        Ok(closed?)
    }

    #[inline(always)]
    pub fn get() -> Result<Self> {
        match PHASE.load(Ordering::Acquire) {
            RUNNING => Ok(Self(())),
            FINALIZED => fail!(MPI_ERR_OTHER, "MPI_Finalize has been called"),
            _ => fail!(MPI_ERR_OTHER, "MPI_Init has not been called"),
        }
    }

    pub fn was_started() -> bool {
        PHASE.load(Ordering::Acquire) >= RUNNING
    }

    pub fn was_finalized() -> bool {
        PHASE.load(Ordering::Acquire) == FINALIZED
    }

    #[inline(always)]
    fn state(self) -> &'static State {
        // SAFETY: this exists only while the state does.
        unsafe { (*STATE.0.get()).assume_init_ref() }
    }

    /// Its own waits do not advance tasks, so a call that waits for another rank uses those of [`crate::task`].
    #[inline(always)]
    pub fn worker(self) -> &'static Worker {
        &self.state().worker
    }

    /// Enters the engine, and does not wait.
    #[inline(always)]
    pub fn with<T>(self, work: impl FnOnce(&mut Core) -> byway::Result<T>) -> Result<T> {
        Ok(self.worker().with(work)??)
    }

    pub fn endpoint(self) -> &'static Endpoint {
        &self.state().endpoint
    }

    /// All the ranks of the job.
    pub fn world(self) -> &'static Group {
        &self.state().world
    }

    pub fn thread_level(self) -> c_int {
        self.state().thread_level
    }

    pub fn is_on_main_thread(self) -> bool {
        self.state().main_thread == std::thread::current().id()
    }
}

/// Ends the job, and never with the status of success.
pub fn abort(code: c_int, why: std::fmt::Arguments) -> ! {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // To flush every stream would wait for a thread that is reading one.
    // SAFETY: it is the C library's own stream.
    unsafe { libc::fflush(stdout) };
    // One write keeps the line whole among those of other ranks.
    let _unheard = std::io::stderr().write_all(format!("byway: {why}\n").as_bytes());
    Job::abort((code as u8).max(1))
}
