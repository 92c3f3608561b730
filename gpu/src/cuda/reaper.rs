//! Calls that may wait for every stream, such as freeing memory, and the thread that makes them.
//!
//! An engine must not wait for the program's kernels, which may be waiting for a peer that waits for it. So it
//! waits for the reaper only a [`MOMENT`]. No such call begins while a gate is shut, since it might hold a lock
//! in the driver that the engine needs to open the gate. The count of gates is the process's, since pinned
//! memory and peer mappings span contexts.
//!
//! The reaper does not first ask whether the GPU is idle, because that would ruin any graph under capture.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use byway_btl::gpu::IpcHandle;
use byway_process::{Origin, lock};

use super::context::Context;
use super::library::{Driver, Fault};
use super::sys::CUdeviceptr;

/// A call that has taken this long is taken to be waiting for kernels.
pub const MOMENT: Duration = Duration::from_millis(10);
/// The patience of a caller that is not an engine.
pub const A_WHILE: Duration = Duration::from_secs(1);

/// It is never locked during a call of the driver's, or in a child of `fork`.
static STATE: Mutex<State> =
    Mutex::new(State { shut: 0, backlog: VecDeque::new(), calls: Vec::new(), has_reaper: false });
static CHANGED: Condvar = Condvar::new();

struct State {
    shut: usize,
    backlog: VecDeque<Chore>,
    /// When each of the calls that are under way began.
    calls: Vec<Instant>,
    has_reaper: bool,
}

type Locked = MutexGuard<'static, State>;
type Call = Box<dyn FnOnce(&Driver) -> Result<(), Fault> + Send>;

/// A call for the reaper to make.
pub struct Chore {
    context: &'static Context,
    /// The bytes that it releases.
    len: usize,
    /// The mapping that it closes, if any.
    pub import: Option<(IpcHandle, CUdeviceptr)>,
    call: Call,
}

impl Chore {
    pub fn new(
        context: &'static Context,
        len: usize,
        call: impl FnOnce(&Driver) -> Result<(), Fault> + Send + 'static,
    ) -> Self {
        Self { context, len, import: None, call: Box::new(call) }
    }

    pub fn submit(self) {
        let mut state = lock(&STATE);
        state.backlog.push_back(self);
        rouse(&mut state);
    }
}

/// Submits a chore when it is dropped.
pub struct Held(Option<Chore>);

// SAFETY: a shared reference never leads to the call.
unsafe impl Sync for Held {}

impl Held {
    pub fn new(chore: Chore) -> Self {
        Self(Some(chore))
    }

    /// Calls off the close of a mapping, and gives that with its address and length.
    pub fn reprieve(context: &Context, handle: &IpcHandle) -> Option<(Self, CUdeviceptr, usize)> {
        let backlog = &mut lock(&STATE).backlog;
        let closes = |it: &Chore| it.import.is_some_and(|(its, _)| its == *handle);
        let at = backlog.iter().position(|it| it.context.index == context.index && closes(it))?;
        let chore = backlog.remove(at)?;
        let (address, len) = (chore.import?.1, chore.len);
        Some((Self::new(chore), address, len))
    }

    /// Submits the chore, and waits a moment for it. That is enough on an idle GPU.
    pub fn release(&mut self) {
        if self.submit() {
            settle(MOMENT);
        }
    }

    fn submit(&mut self) -> bool {
        self.0.take().filter(|it| it.context.is_here()).map(Chore::submit).is_some()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.submit();
    }
}

/// Starts the reaper if it has work. If there is no thread to be had, the next change tries again.
fn rouse(state: &mut State) {
    if state.shut == 0 && !state.has_reaper && !state.backlog.is_empty() {
        // The driver has been started, so this runs before the driver's own handlers.
        // SAFETY: the handler cannot unwind.
        PROCESS.get_or_init(|| (unsafe { libc::atexit(at_exit) }, Origin::here()).1);
        state.has_reaper = byway_process::spawn("byway-gpu-free", reap).is_ok();
    }
}

/// The process that has had a reaper.
static PROCESS: OnceLock<Origin> = OnceLock::new();

/// Keeps the reaper out of a driver that is being torn down.
extern "C" fn at_exit() {
    if PROCESS.get().is_some_and(|it| it.is_here()) {
        mem::forget(Shut::within(A_WHILE));
    }
}

fn reap() {
    let mut state = lock(&STATE);
    while state.shut == 0
        && let Some(Chore { context, call, .. }) = state.backlog.pop_front()
    {
        // It fails if the context has failed, and then nothing is left to do.
        state = during(state, || context.run("release memory", call)).0;
    }
    state.has_reaper = false;
    CHANGED.notify_all();
}

/// Makes a call with the state unlocked.
fn during<T>(mut state: Locked, call: impl FnOnce() -> T) -> (Locked, T) {
    let began = Instant::now();
    state.calls.push(began);
    drop(state);
    CHANGED.notify_all();
    let result = call();
    let mut state = lock(&STATE);
    let ours = state.calls.iter().position(|&it| it == began);
    state.calls.remove(ours.expect("it was pushed"));
    CHANGED.notify_all();
    (state, result)
}

/// Makes a call that may wait for every stream on this thread, unless a gate is shut.
pub fn unless_gated<T>(call: impl FnOnce() -> T) -> Option<T> {
    let state = lock(&STATE);
    (state.shut == 0).then(|| during(state, call).1)
}

/// Waits while `is_busy`, but not for a call that is older than `patience`, nor for ten times that in all. So
/// one call that is stuck delays its callers only once.
fn wait(mut state: Locked, patience: Duration, is_busy: impl Fn(&State) -> bool) -> Locked {
    let limit = Instant::now() + 10 * patience;
    while is_busy(&state)
        && let end = state.calls.first().map_or(limit, |&began| limit.min(began + patience))
        && let Some(left) = end.checked_duration_since(Instant::now())
    {
        state = CHANGED.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
    }
    state
}

/// Lets the reaper catch up, unless a gate is shut, and says whether it has.
pub fn settle(patience: Duration) -> bool {
    let mut state = lock(&STATE);
    rouse(&mut state);
    let state = wait(state, patience, |it| it.has_reaper && it.shut == 0);
    state.backlog.is_empty() && !state.has_reaper
}

/// The bytes that wait to be released.
pub fn backlog() -> usize {
    lock(&STATE).backlog.iter().map(|it| it.len).sum()
}

pub fn is_gated() -> bool {
    lock(&STATE).shut > 0
}

/// Counts as a shut gate for as long as it lives. It must not be dropped in a child of `fork`.
pub struct Shut(());

impl Shut {
    /// A call that is under way gets this long to end, or else to settle which work it waits for.
    pub fn within(patience: Duration) -> Self {
        let mut state = lock(&STATE);
        state.shut += 1;
        CHANGED.notify_all();
        drop(wait(state, patience, |it| !it.calls.is_empty()));
        Self(())
    }
}

impl Drop for Shut {
    fn drop(&mut self) {
        let mut state = lock(&STATE);
        state.shut -= 1;
        rouse(&mut state);
    }
}
