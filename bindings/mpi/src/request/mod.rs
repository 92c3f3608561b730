//! Requests: what a call that does not wait has started.

mod completion;
mod table;

use std::any::Any;
use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;

use byway_pml::{OpId, Started};

pub use self::completion::{Afterwards, Patience, finish_all, finish_any, finish_some};
pub use self::table::{COMPLETE, add_in, keep_for_requests};
use self::table::{Extra, Slot, with_table};
use crate::abi::*;
use crate::buffer::Keep;
use crate::comm::Comm;
use crate::error::{Error, Result, Subject, fail, require};
use crate::handle::Ref;
use crate::library::{Core, Library};
use crate::status::{Outcome, Status};
use crate::task::{self, Task};

/// What a request waits for.
#[derive(Clone, Copy)]
pub enum Work {
    /// Nothing: it is persistent, and has not been started.
    Inactive,
    /// An operation of the core's that has nothing to report but its errors.
    Operation(OpId),
    /// A receive from a rank, or from `MPI_ANY_SOURCE`, on the communicator that is the request's subject.
    Receive(OpId, c_int),
    /// Its [`Custom`].
    Custom,
}

/// Work that is more, or less, than one operation of the core's.
pub trait Custom: Any + Send + Sync {
    /// It runs inside the engine. The answer may change only with the engine's activity.
    fn is_complete(&self, core: &mut Core) -> bool;

    /// Whether it is complete with an error. It runs inside the engine too, and so may not know.
    fn has_failed(&self) -> bool {
        false
    }

    /// It runs outside the engine, as the rest do, and may be asked more than once.
    fn outcome(&self) -> Outcome;

    fn cancel(&self) -> Result {
        Ok(())
    }

    /// The program has seen it complete, or has freed it.
    fn release(&self) -> Result {
        Ok(())
    }

    /// Completes a generalized request, and says whether it was one that was pending.
    fn declare_complete(&self) -> bool {
        false
    }

    /// Tells a generalized request that its functions are Fortran's.
    #[cfg(not(standard_abi))]
    fn declare_fortran(&self) {}
}

impl Custom for Outcome {
    fn is_complete(&self, _: &mut Core) -> bool {
        true
    }

    fn has_failed(&self) -> bool {
        self.result.is_err()
    }

    fn outcome(&self) -> Outcome {
        self.clone()
    }
}

impl Custom for Task {
    fn is_complete(&self, _: &mut Core) -> bool {
        self.outcome().is_some()
    }

    fn has_failed(&self) -> bool {
        self.outcome().is_some_and(Custom::has_failed)
    }

    fn outcome(&self) -> Outcome {
        self.outcome().expect("it is complete").clone()
    }
}

/// Work that has been started, and what must last until it is over.
pub struct Active {
    work: Work,
    keep: Keep,
    custom: Option<Arc<dyn Custom>>,
}

impl Active {
    const INACTIVE: Self = Self { work: Work::Inactive, keep: None, custom: None };

    pub fn custom(custom: Arc<dyn Custom>) -> Self {
        Self { work: Work::Custom, keep: None, custom: Some(custom) }
    }

    /// Work that was done at once.
    pub fn done(status: Status) -> Self {
        Self::custom(Arc::new(Outcome::from(Ok(status))))
    }

    pub fn operation(started: Started, keep: Keep) -> Self {
        match started {
            Started::Done => Self::done(Status::EMPTY),
            Started::Pending(id) => Self { work: Work::Operation(id), keep, custom: None },
        }
    }

    pub fn receive(id: OpId, source: c_int, keep: Keep) -> Self {
        Self { work: Work::Receive(id, source), keep, custom: None }
    }

    /// See [`Task::spawn`].
    pub fn task(
        library: Library,
        steps: impl Future<Output = impl Into<Outcome>> + Send + 'static,
    ) -> Self {
        Self::custom(Arc::new(Task::spawn(library, steps)))
    }

    /// Makes a request of it, whose errors are raised on `subject`.
    pub fn request(self, library: Library, subject: impl Into<Subject>) -> Result<MPI_Request> {
        add(library, subject.into(), self, None)
    }

    /// Waits for it, as a blocking call does. A receive needs its communicator.
    pub fn finish(self, library: Library, comm: Option<Ref<Comm>>) -> Result<Outcome> {
        Ok(match (self.work, &self.custom) {
            (Work::Operation(id) | Work::Receive(id, _), _) => {
                let comm = comm.map(Ref::keep);
                let take = |core: &mut Core| self.work.take(core, id, comm.as_deref());
                self.work.outcome(task::wait(library, take)?, comm.as_deref())
            }
            (_, Some(custom)) => {
                task::wait(library, |core| custom.is_complete(core).then_some(()))?;
                custom.outcome()
            }
            (_, None) => Ok(Status::EMPTY).into(),
        })
    }

    /// The future form of [`finish`](Self::finish).
    pub async fn outcome(self, library: Library, comm: Option<Ref<'_, Comm>>) -> Outcome {
        match (self.work, &self.custom) {
            (Work::Operation(id) | Work::Receive(id, _), _) => {
                let take = |core: &mut Core| self.work.take(core, id, comm.as_deref());
                self.work.outcome(task::until(library, take).await.flatten(), comm.as_deref())
            }
            (_, Some(custom)) => {
                match task::until(library, |core| custom.is_complete(core).then_some(())).await {
                    Ok(()) => custom.outcome(),
                    Err(error) => Err(Error::from(error)).into(),
                }
            }
            (_, None) => Ok(Status::EMPTY).into(),
        }
    }

    pub fn cancel(&self, library: Library) -> Result {
        match (self.work, &self.custom) {
            (Work::Operation(id) | Work::Receive(id, _), _) => {
                // Programs expect one test to see that a send to their own rank is cancelled.
                Ok(library.worker().with(|core| {
                    core.cancel(id);
                    core.settle_loopback(id);
                })?)
            }
            (_, Some(custom)) => custom.cancel(),
            (_, None) => Ok(()),
        }
    }
}

impl Work {
    /// Fails a receive from `MPI_ANY_SOURCE` that has no message, once a rank which might have sent one is lost. The core
    /// would have it wait on.
    #[inline(always)]
    fn heed_losses<C: Deref<Target = Comm>>(
        self,
        core: &mut Core,
        comm: impl FnOnce() -> Option<C>,
    ) {
        if let Self::Receive(id, MPI_ANY_SOURCE) = self
            && core.losses() != 0
            && core.is_pending(id)
            && let Some(loss) = comm().and_then(|it| it.lost_source(core))
        {
            core.fail_unmatched(id, &loss);
        }
    }

    /// The outcome of its operation, once that has one.
    fn take(
        self,
        core: &mut Core,
        id: OpId,
        comm: Option<&Comm>,
    ) -> Option<byway::Result<byway::Status>> {
        self.heed_losses(core, || comm);
        core.take(id)
    }

    /// What its operation's outcome means to the program.
    fn outcome(self, outcome: byway::Result<byway::Status>, comm: Option<&Comm>) -> Outcome {
        match self {
            Self::Receive(_, source) => Outcome::of(outcome, |peer| match comm {
                Some(comm) if source == MPI_ANY_SOURCE => comm.rank_of(peer),
                _ => source,
            }),
            _ if outcome.is_ok() => Ok(Status::EMPTY).into(),
            _ => Outcome::of(outcome, |_| MPI_ANY_SOURCE),
        }
    }
}

/// Starts a persistent request's work, each time that the program asks.
type Restart = Arc<dyn Fn() -> Result<Active> + Send + Sync>;

fn add(
    library: Library,
    subject: Subject,
    Active { work, keep, custom }: Active,
    restart: Option<Restart>,
) -> Result<MPI_Request> {
    let is_plain = keep.is_none() && custom.is_none() && restart.is_none();
    let extra = (!is_plain).then(|| Box::new(Extra { keep, custom, restart, comm: None }));
    with_table(library, |_, table| table.add(work, subject, extra))
}

/// A request that does nothing until it is started.
pub fn persistent(
    library: Library,
    subject: impl Into<Subject>,
    start: impl Fn() -> Result<Active> + Send + Sync + 'static,
) -> Result<MPI_Request> {
    add(library, subject.into(), Active::INACTIVE, Some(Arc::new(start)))
}

pub fn start(library: Library, handle: MPI_Request) -> Result {
    let (subject, work, restart) = with_table(library, |_, table| {
        let slot = table.get(handle)?;
        Ok((slot.subject, slot.work, slot.extra.as_ref().and_then(|it| it.restart.clone())))
    })?;
    let start = || {
        let Some(restart) = restart else {
            fail!(MPI_ERR_REQUEST, "the request is not persistent")
        };
        require!(matches!(work, Work::Inactive), MPI_ERR_REQUEST, "the request is active already");
        restart()
    };
    let active = start().map_err(|error| error.on(subject))?;
    with_table(library, |_, table| Ok(table.get(handle)?.replace(active))).map(drop)
}

/// A copy of a request's work, which leaves the outcome to the request.
fn inspect(library: Library, handle: MPI_Request) -> Result<(Subject, Active)> {
    with_table(library, |_, table| {
        let Slot { work, subject, extra, .. } = table.get(handle)?;
        let custom = extra.as_ref().and_then(|it| it.custom.clone());
        Ok((*subject, Active { work: *work, keep: None, custom }))
    })
}

/// Runs a call on a request's work, which must be a `T`. The call is given nothing if the request is inactive.
pub fn with_custom<T: Custom, U>(
    library: Library,
    handle: MPI_Request,
    call: impl FnOnce(Option<&T>) -> Result<U>,
) -> Result<U> {
    let (subject, Active { work, custom, .. }) = inspect(library, handle)?;
    let result = match custom.as_deref().and_then(|it| (it as &dyn Any).downcast_ref()) {
        None if !matches!(work, Work::Inactive) => {
            Err(Error::new(MPI_ERR_REQUEST, "the request is of another kind"))
        }
        custom => call(custom),
    };
    result.map_err(|error| error.on(subject))
}

pub fn cancel(library: Library, handle: MPI_Request) -> Result {
    if handle == COMPLETE {
        return Ok(());
    }
    let (subject, active) = inspect(library, handle)?;
    active.cancel(library).map_err(|error| error.on(subject))
}

/// Completes a generalized request. The program may have freed it.
pub fn declare_complete(library: Library, handle: MPI_Request) -> Result {
    let (_, active) = inspect(library, handle)?;
    let was_pending = active.custom.is_some_and(|it| it.declare_complete());
    require!(was_pending, MPI_ERR_REQUEST, "the request is not a generalized one that is pending");
    library.worker().with(|core| core.note_activity())?;
    task::test(library, |_| Some(())).map(drop)
}

#[cfg(not(standard_abi))]
pub fn declare_fortran(library: Library, handle: MPI_Request) -> Result {
    inspect(library, handle)?.1.custom.inspect(|it| it.declare_fortran());
    Ok(())
}

/// Gives up a request. Its work runs on.
pub fn free(library: Library, handle: MPI_Request) -> Result {
    if handle == COMPLETE {
        return Ok(());
    }
    let (_, Active { work, custom, .. }) = inspect(library, handle)?;
    let remove = move || with_table(library, |_, table| table.remove(handle));
    match (work, custom) {
        (Work::Operation(id), _) => {
            let extra = remove()?;
            library.worker().with(|core| core.orphan(id, Box::new(extra)))?;
        }
        // The core would cancel a receive that is orphaned.
        (Work::Receive(id, _), _) => {
            let extra = remove()?;
            Task::spawn(library, async move {
                let _unheard = (task::outcome(library, id).await, extra);
                Ok(Status::EMPTY)
            });
        }
        // A generalized request keeps its handle until the program has completed it.
        (_, Some(custom)) => {
            let release = Task::spawn(library, async move {
                task::until(library, |core| custom.is_complete(core).then_some(())).await?;
                remove()?;
                custom.release().map(|()| Status::EMPTY)
            });
            return release.outcome().map_or(Ok(()), |it| it.result.clone());
        }
        (_, None) => drop(remove()?),
    }
    Ok(())
}
