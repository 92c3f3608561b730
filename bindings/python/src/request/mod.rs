//! Requests, through which every call that takes time is waited for.
//!
//! A thread waits in the engine's own loop, without the interpreter, and comes back now and then for signals.
//! It takes an outcome only after it has looked for those, so Ctrl-C does not lose what came meanwhile.

mod work;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use byway::{Error, Result};
use byway_btl::gpu::GpuRef;
use byway_pml::{Loan, OpId, Started};
use byway_process::lock;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

pub use self::work::{Finish, Receive, Value, keeping, nothing, receive};
use self::work::{Look, Operation, Work};
use crate::array::{Sweeper, sweep};
use crate::error::{exception, misuse};
use crate::link::{Core, Link};
use crate::stream::{Named, gpu_numbered};
use crate::wakeups::{Waiter, Waiters, Wakeups};

/// The longest that a wait leaves a signal unanswered.
const SLICE: Duration = Duration::from_millis(100);
/// How long a call that is interrupted waits for bytes that have begun to move.
const GRACE: Duration = Duration::from_secs(1);
/// Copying this many bytes takes about as long as letting go of the interpreter and getting it back.
pub const SHORT: usize = 16 << 10;

/// A `timeout` in seconds. One that is negative is over already.
#[derive(Clone, Copy)]
pub struct Timeout(pub Duration);

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(seconds: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
        let seconds = seconds.extract::<f64>()?.clamp(0.0, CENTURY);
        Duration::try_from_secs_f64(seconds)
            .map(Self)
            .map_err(|_| misuse("the timeout is not a number"))
    }
}

/// When a call ends, if it has a timeout.
#[derive(Clone, Copy, Default)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    #[inline]
    pub fn after(timeout: Option<Timeout>) -> Self {
        Self(timeout.map(|timeout| Instant::now() + timeout.0))
    }

    /// The terms on which the call lends its buffers. They are `usual` if it has no deadline.
    #[inline]
    pub fn loan(self, usual: Loan) -> Loan {
        if self.0.is_some() { Loan::Recallable } else { usual }
    }

    fn has_passed(self) -> bool {
        self.0.is_some_and(|at| at <= Instant::now())
    }
}

struct State {
    work: Work,
    deadline: Deadline,
    /// A blocking call or a coroutine has made it, and the program never sees it.
    is_private: bool,
}

/// The exception of a user's function for which an operation was cancelled, once there is one.
pub type Cause = Arc<OnceLock<PyErr>>;

/// What to wait for before looking at a request again.
type Awaited = (Option<OpId>, Deadline);

/// Something that has been started. It can be waited for, tested, cancelled or awaited, from any thread.
///
/// It keeps its arrays for as long as they are in use. If it is dropped, a receive leaves its message to
/// the next one unless it holds a stream, a collective closes its group, and anything else runs on.
#[pyclass(frozen, generic, module = "byway")]
pub struct Request {
    state: Mutex<State>,
    waiters: Arc<Waiters>,
    link: Arc<Link>,
    /// The GPU that has its memory.
    gpu: Option<GpuRef>,
    cause: Option<Cause>,
    _sweeper: Sweeper,
}

impl Request {
    fn new(link: &Arc<Link>, work: Work, deadline: Deadline) -> Self {
        let state = Mutex::new(State { work, deadline, is_private: false });
        let (waiters, link) = (Arc::default(), link.clone());
        Self { state, waiters, link, gpu: None, cause: None, _sweeper: Sweeper }
    }

    /// Says where to find the exception that may end it.
    pub fn failing_by(mut self, cause: Cause) -> Self {
        self.cause = Some(cause);
        self
    }

    /// Says which GPU has its memory, if any does.
    pub fn on(mut self, gpu: Option<GpuRef>) -> Self {
        self.gpu = gpu;
        self
    }

    /// Takes charge of an operation.
    pub fn of(
        link: &Arc<Link>,
        (started, receive): (Started, Option<Receive>),
        deadline: Deadline,
        finish: Finish,
    ) -> Self {
        let work = match started {
            Started::Done => Work::Over(Ok(finish(None))),
            Started::Pending(id) => {
                Work::Operation(Operation::new(link.clone(), id, finish, receive))
            }
        };
        Self::new(link, work, deadline)
    }

    /// Starts an operation that may copy `len` bytes at once.
    pub fn start(
        py: Python<'_>,
        (link, deadline): (&Arc<Link>, Deadline),
        (len, finish): (usize, Finish),
        start: impl FnOnce(&mut Core) -> Result<Started> + Send,
    ) -> PyResult<Self> {
        let request = match enter(py, link, len, start) {
            Ok(started) => Ok(Self::of(link, (started, None), deadline, finish)),
            Err(refusal) => {
                drop(finish);
                Err(refusal)
            }
        };
        sweep(py);
        request
    }

    /// Starts an operation that has no buffer and no result.
    pub fn plain(
        py: Python<'_>,
        link: &Arc<Link>,
        timeout: Option<Timeout>,
        start: impl FnOnce(&mut Core) -> Result<Started> + Send,
    ) -> PyResult<Self> {
        Self::start(py, (link, Deadline::after(timeout)), (0, keeping(())), start)
    }

    /// A call of several steps, which takes its first only when it is waited for. It has no public `start_` form.
    pub fn lazy(
        link: &Arc<Link>,
        timeout: Option<Timeout>,
        future: impl Future<Output = Result<Value>> + Send + 'static,
    ) -> PyResult<Self> {
        link.check_origin()?;
        Ok(Self::new(link, Work::Future(Box::pin(future)), Deadline::after(timeout)))
    }

    /// A call of several steps, which takes its first now.
    pub fn eager(
        py: Python<'_>,
        link: &Arc<Link>,
        timeout: Option<Timeout>,
        future: impl Future<Output = Result<Value>> + Send + 'static,
    ) -> PyResult<Self> {
        let request = Self::lazy(link, timeout, future)?;
        request.done(py).map(|_| request)
    }

    /// Changes the state, and wakes the waiters if they must now wait for something else.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let awaited = |state: &State| (state.work.operation(), state.work.outcome().is_some());
        let (before, value) = (awaited(&state), change(&mut state));
        if awaited(&state) != before {
            self.waiters.wake_by_ref();
        }
        value
    }

    /// Gives the outcome, or else says what to wait for.
    fn look(&self, look: Look) -> Result<Result<Value>, Awaited> {
        self.change(|State { work, deadline, is_private }| {
            if let Work::Future(_) = work {
                self.waiters.is_woken.swap(false, Ordering::AcqRel);
            }
            let is_late = deadline.has_passed();
            let look = if is_late { Look::Test } else { look };
            work.look(look, &Waker::from(self.waiters.clone()), *is_private);
            is_late.then(|| work.time_out());
            work.outcome().ok_or((work.operation(), *deadline))
        })
    }

    /// Waits for the outcome until the deadline. A signal's exception ends the wait.
    fn wait_until(&self, py: Python<'_>, until: Deadline) -> PyResult<Option<Result<Value>>> {
        loop {
            // Taking an operation's outcome is quick, and getting the interpreter back may not be.
            let is_quick = {
                let state = self.state.try_lock();
                state.is_ok_and(|it| {
                    !matches!(it.work, Work::Future(_)) && !it.deadline.has_passed()
                })
            };
            let is_last = until.has_passed();
            let look = || self.look(if is_last { Look::Test } else { Look::Ask });
            let (operation, deadline) =
                match if is_quick && !is_last { look() } else { py.detach(look) } {
                    Ok(outcome) => return Ok(Some(outcome)),
                    Err(_) if is_last => return Ok(None),
                    Err(awaited) => awaited,
                };
            let end =
                [until.0, deadline.0].into_iter().flatten().fold(Instant::now() + SLICE, Ord::min);
            if operation.is_none() {
                self.waiters.add(Waiter::Thread(std::thread::current()));
            }
            let is_due = |core: &mut Core| match operation {
                Some(id) => !core.is_pending(id),
                None => self.waiters.is_woken.load(Ordering::Acquire),
            };
            let _timed_out = py.detach(|| {
                // SAFETY: the view is used only here, as the worker itself could be.
                unsafe { self.link.worker().view(Some(end)) }
                    .wait(|core| is_due(core).then_some(()))
            });
            py.check_signals()?;
        }
    }

    /// Waits as a blocking call does. If a signal interrupts that, the work is given up.
    pub fn finish(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.link.check_origin()?;
        lock(&self.state).is_private = true;
        self.wait_until(py, Deadline::default()).map_or_else(
            |signal| {
                self._give_up(py, false)?;
                let _second_signal = self.wait_until(py, Deadline::after(Some(Timeout(GRACE))));
                self._give_up(py, true).and(Err(signal))
            },
            |outcome| self.report(py, outcome),
        )
    }

    fn report(&self, py: Python<'_>, outcome: Option<Result<Value>>) -> PyResult<Py<PyAny>> {
        sweep(py);
        if let (Some(Err(_)), Some(cause)) = (&outcome, self.cause.as_ref().and_then(|it| it.get()))
        {
            let error = exception("Error", format!("the collective's function raised {cause}"));
            error.set_cause(py, Some(cause.clone_ref(py)));
            return Err(error);
        }
        let value = outcome.unwrap_or(Err(Error::TimedOut)).map_err(|it| self.link.raise(it))?;
        value(py, &self.link)
    }
}

/// Enters the engine for a call that may copy `len` bytes, and lets go of the interpreter if they are many.
#[inline(always)]
pub fn enter<T: Send>(
    py: Python<'_>,
    link: &Link,
    len: usize,
    call: impl FnOnce(&mut Core) -> Result<T> + Send,
) -> PyResult<T> {
    let enter = || link.worker().with(call).flatten();
    if len <= SHORT { enter() } else { py.detach(enter) }.map_err(|error| link.raise(error))
}

#[pymethods]
impl Request {
    /// Waits, and gives the result or raises the failure. This `timeout`, or Ctrl-C, ends only the wait.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        self.link.check_origin()?;
        self.report(py, self.wait_until(py, Deadline::after(timeout))?)
    }

    /// Whether it is over, for better or worse, so that `wait` would return at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.link.check_origin()?;
        let is_over = py.detach(|| self.look(Look::Test).is_ok());
        sweep(py);
        Ok(is_over)
    }

    /// Asks for it to end early, and does not block. `wait` then raises `CancelledError` if it did.
    ///
    /// A paged transfer is aborted. Anything else that has begun to move data runs on.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.link.check_origin()?;
        py.detach(|| self.change(|state| state.work.cancel()));
        Ok(())
    }

    /// Makes the work that is queued on a CUDA stream from now on wait until this is over, and does not block.
    ///
    /// That work runs even if this fails, which only `wait` tells.
    fn hold_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        self.link.check_origin()?;
        let (py, Named { stream, gpu }) = (stream.py(), Named::of(stream)?);
        let stream = stream.ok_or_else(|| misuse("-1 is no stream, so it cannot be held"))?;
        let gpu = gpu.map(|gpu| gpu_numbered(py, gpu)).transpose()?.map(Into::into).or(self.gpu);
        let gpu = gpu.ok_or_else(|| {
            misuse("the request has no GPU memory, so give a stream object that knows its device")
        })?;
        py.detach(|| lock(&self.state).work.hold_stream(gpu, stream))
            .map_err(|error| self.link.raise(error))
    }

    /// Calls a `start_` method and waits. No bytecode runs between the two, where a signal would drop the request.
    #[staticmethod]
    fn _call(
        start: &Bound<'_, PyAny>,
        arguments: &Bound<'_, PyTuple>,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<Py<PyAny>> {
        start.call(arguments, Some(keywords))?.cast::<Self>()?.get().finish(start.py())
    }

    /// Calls a `start_` method for a coroutine. A signal could lose a result, so the request is put in `started`.
    #[staticmethod]
    fn _start(
        started: &Bound<'_, PyList>,
        start: &Bound<'_, PyAny>,
        arguments: &Bound<'_, PyTuple>,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<()> {
        let request = start.call(arguments, Some(keywords))?;
        lock(&request.cast::<Self>()?.get().state).is_private = true;
        started.append(request)
    }

    /// Cancels the work of a caller that was interrupted, and gives the seconds for which that should wait for
    /// its end. If it `is_leaving`, the engine takes over, unless the program can still ask for the outcome.
    fn _give_up(&self, py: Python<'_>, is_leaving: bool) -> PyResult<f64> {
        self.link.check_origin()?;
        py.detach(|| {
            self.change(|state| {
                state.work.give_up();
                (is_leaving && state.is_private).then(|| state.work.abandon(Error::Cancelled));
            })
        });
        sweep(py);
        Ok(GRACE.as_secs_f64())
    }

    /// Gives `None` if it is over. Otherwise `token` will be woken when it may be, and this gives the seconds
    /// after which to look again in any case.
    fn _poll(&self, py: Python<'_>, wakeups: &Wakeups, token: u64) -> PyResult<Option<f64>> {
        self.link.check_origin()?;
        let task = || Waiter::Task(wakeups.0.clone(), token);
        self.waiters.add(task());
        Ok(match py.detach(|| self.look(Look::Watch)) {
            Ok(_) => {
                self.waiters.remove(&task());
                None
            }
            Err((_, Deadline(None))) => Some(f64::INFINITY),
            Err((_, Deadline(Some(at)))) => {
                Some(at.saturating_duration_since(Instant::now()).as_secs_f64())
            }
        })
    }
}
