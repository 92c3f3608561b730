//! What one rank does in a collective of the program's.
//!
//! That is a call of the core's, or else an *exchange*: a message to each of some ranks and from each of some others,
//! where no rank passes anything on. A reduction between two groups has both. An exchange needs no check that the ranks
//! agree, so it follows the rules of messages, by which a buffer may be longer than what arrives.
//!
//! Every operation that has a place in an order starts with the plan, so plans may overlap.

use std::ffi::c_int;
use std::sync::Arc;

use byway::Group;
use byway_pml::{Buffers, Collective, CollectiveKind, Loan, Mode, OpId, Started};

use crate::abi::*;
use crate::buffer::Buffer;
use crate::comm::{Comm, Traffic};
use crate::error::{Error, Result, require};
use crate::handle::{Kept, Ref};
use crate::reduction::UserReduction;
use crate::request::{self, Active};
use crate::status::Status;
use crate::task::{self, Task};

/// A collective of the core's.
pub struct Call {
    pub collective: Collective,
    /// With none it is in place.
    pub input: Option<Buffer>,
    pub output: Buffer,
    pub user: Option<UserReduction>,
}

impl Call {
    pub fn new(collective: Collective, input: Option<Buffer>, output: Buffer) -> Self {
        Self { collective, input, output, user: None }
    }

    fn buffers(&self) -> Buffers {
        Buffers { input: self.input.as_ref().map(|it| it.convertor), output: self.output.convertor }
    }
}

/// One end of an exchange's message.
struct Leg {
    /// It may be `MPI_PROC_NULL`.
    rank: c_int,
    buffer: Buffer,
}

pub struct Plan {
    comm: Kept<Comm>,
    /// The copies that come first, and those that come last. Each is from its first buffer to its second.
    pub before: Vec<[Buffer; 2]>,
    pub after: Vec<[Buffer; 2]>,
    call: Option<Call>,
    /// What the other ranks get in place of the call, if this one's arguments are refused.
    stand_in: Option<Call>,
    receives: Vec<Leg>,
    sends: Vec<Leg>,
    tag: u32,
}

/// The data of a message that takes the place of one whose sender has failed.
const FAILED: u64 = 1;

/// Checks a call's arguments, and fills in its plan.
pub type Describe<'a> = &'a dyn Fn(&mut Plan, &Comm) -> Result;

/// Runs a collective that has neither a function of the program's nor any task to advance.
///
/// # Safety
/// The buffers must be lent until this returns.
#[inline(always)]
pub unsafe fn run_directly(comm: &Comm, collective: &Collective, buffers: Buffers) -> Result {
    // SAFETY: passed on to the caller.
    Ok(unsafe {
        comm.library.worker().collective(group_of(comm, collective), collective, buffers, |_| {})
    }?)
}

/// Between two groups, only a barrier involves both.
#[inline(always)]
fn group_of<'a>(comm: &'a Comm, collective: &Collective) -> &'a Group {
    match &comm.inter {
        Some(inter) if collective.kind == CollectiveKind::Barrier => &inter.both,
        _ => &comm.group,
    }
}

/// The blocking form of a collective.
pub fn run(comm: Ref<Comm>, describe: Describe) -> Result {
    let plan = Plan::described(comm, describe)?;
    match plan.only_call().filter(|_| task::are_none()) {
        // SAFETY: the program lends its buffers until this returns.
        Some(call) => unsafe { run_directly(&comm, &call.collective, call.buffers()) },
        None => task::block_on(comm.library, plan.steps(Mode::Blocking, Ok(()))),
    }
}

/// The non-blocking form.
pub fn start(comm: Ref<Comm>, describe: Describe) -> Result<MPI_Request> {
    Arc::new(Plan::described(comm, describe)?).start()?.request(comm.library, comm.handle())
}

/// The persistent form. Ranks may start several of these in different orders, so each has a communicator of its own.
pub fn prepare(comm: Ref<Comm>, describe: Describe) -> Result<MPI_Request> {
    let mut plan = Plan::new(Kept::new(comm.private_duplicate()?)?);
    describe(&mut plan, &comm)?;
    let plan = Arc::new(plan);
    request::persistent(comm.library, comm.handle(), move || plan.clone().start())
}

impl Plan {
    fn new(comm: Kept<Comm>) -> Self {
        let (before, after, call, stand_in, receives, sends, tag) = Default::default();
        Self { comm, before, after, call, stand_in, receives, sends, tag }
    }

    /// If the arguments are refused, the ranks that would wait for this one are told.
    fn described(comm: Ref<Comm>, describe: Describe) -> Result<Self> {
        let mut plan = Self::new(comm.keep());
        let Err(error) = describe(&mut plan, &comm) else { return Ok(plan) };
        plan.receives.iter_mut().for_each(|leg| leg.buffer = Buffer::EMPTY);
        plan.call = plan.stand_in.take();
        let refusal = Err(error.clone());
        Task::spawn(comm.library, async move {
            plan.steps(Mode::NonBlocking, refusal).await.map(|()| Status::EMPTY)
        });
        Err(error)
    }

    /// Says that the other ranks will make a call of the core's. If all refuse theirs, their group goes on.
    pub fn expect_call(&mut self) {
        let refused = Collective::new(CollectiveKind::Refused);
        self.stand_in = Some(Call::new(refused, None, Buffer::EMPTY));
    }

    /// Has a root that refuses an argument which only it has still take part, so that its group goes on. The call
    /// must use none of the program's memory.
    pub fn stand_in(&mut self, call: Call) {
        self.stand_in = Some(call);
    }

    pub fn call(&mut self, call: Call) -> Result {
        self.call = Some(call);
        Ok(())
    }

    /// Says whom it exchanges messages with, in the order in which they are started.
    pub fn exchange(
        &mut self,
        sources: impl IntoIterator<Item = c_int>,
        destinations: impl IntoIterator<Item = c_int>,
    ) {
        let leg = |rank| Leg { rank, buffer: Buffer::EMPTY };
        self.receives = sources.into_iter().map(leg).collect();
        self.sends = destinations.into_iter().map(leg).collect();
    }

    /// Gives its exchange a tag of its own, which it needs if it sends only after a call. Every rank must do so.
    pub fn number(&mut self, comm: &Comm) {
        self.tag = comm.next_seed()[1] as u32 | 1 << 31;
    }

    /// Gives the exchange its buffers, in the order of its ranks.
    pub fn fill(&mut self, received: Vec<Buffer>, sent: Vec<Buffer>) -> Result {
        let legs = self.receives.iter_mut().zip(received).chain(self.sends.iter_mut().zip(sent));
        legs.for_each(|(leg, buffer)| leg.buffer = buffer);
        Ok(())
    }

    /// Its call, if the engine can do all of it alone.
    fn only_call(&self) -> Option<&Call> {
        let rest = self.before.len() + self.after.len() + self.receives.len() + self.sends.len();
        self.call.as_ref().filter(|it| rest == 0 && it.user.is_none())
    }

    fn start(self: Arc<Self>) -> Result<Active> {
        Ok(match self.only_call() {
            Some(call) => {
                let id = self.begin(call, Mode::NonBlocking)?;
                Active::operation(Started::Pending(id), Some(self))
            }
            None => Active::task(self.comm.library, async move {
                self.steps(Mode::NonBlocking, Ok(())).await.map(|()| Status::EMPTY)
            }),
        })
    }

    fn begin(&self, call: &Call, mode: Mode) -> Result<OpId> {
        let (group, terms) = (group_of(&self.comm, &call.collective), (mode, Loan::Firm));
        // SAFETY: the program lends its buffers until the plan is over, and the callers keep the plan until then.
        self.comm
            .library
            .with(|core| unsafe { core.collective(group, &call.collective, call.buffers(), terms) })
    }

    async fn finish(&self, call: &Call, mode: Mode) -> Result {
        let (library, id) = (self.comm.library, self.begin(call, mode)?);
        let combined = match &call.user {
            Some(user) => user.serve(library, id).await,
            None => Ok(()),
        };
        let outcome = task::outcome(library, id).await;
        combined.and(outcome.map(drop).map_err(Error::from))
    }

    /// Whatever fails, it goes on to its end, since others wait for it and its operations have the buffers.
    async fn steps(&self, mode: Mode, mut result: Result) -> Result {
        let copy = |copies: &[[Buffer; 2]]| copies.iter().try_for_each(|[from, to]| to.fill(from));
        let was_described = result.is_ok();
        result = result.and_then(|()| copy(&self.before));
        let receives = Vec::from_iter(self.receives.iter().map(|leg| self.receive(leg)));
        match &self.call {
            Some(call) if was_described && result.is_err() => {
                let group = group_of(&self.comm, &call.collective);
                let _forked = self.comm.library.worker().with(|core| core.refuse_collective(group));
            }
            Some(call) => result = result.and(self.finish(call, mode).await),
            None => {}
        }
        let sends = Vec::from_iter(self.sends.iter().map(|leg| self.send(leg, result.is_ok())));
        for started in receives.into_iter().chain(sends) {
            result = result.and(self.finish_leg(started).await);
        }
        result.and_then(|()| copy(&self.after))
    }

    fn receive(&self, Leg { rank, buffer }: &Leg) -> Result<Started> {
        let Some(peer) = self.comm.peer(*rank) else { return Ok(Started::Done) };
        let pattern = self.comm.pattern(peer, Traffic::Collective, self.tag);
        // SAFETY: as in `begin`.
        let id = self
            .comm
            .library
            .with(|core| unsafe { core.receive(pattern, buffer.convertor, Loan::Firm) });
        id.map(Started::Pending)
    }

    fn send(&self, Leg { rank, buffer }: &Leg, has_data: bool) -> Result<Started> {
        let Some(peer) = self.comm.peer(*rank) else { return Ok(Started::Done) };
        let envelope = self.comm.envelope(peer, Traffic::Collective, self.tag);
        let (envelope, data) = match has_data {
            true => (envelope, buffer.convertor),
            false => (envelope.with_data(FAILED), Buffer::EMPTY.convertor),
        };
        // SAFETY: as in `begin`.
        self.comm
            .library
            .with(|core| unsafe { core.send(envelope, data, Mode::NonBlocking, Loan::Firm) })
    }

    async fn finish_leg(&self, started: Result<Started>) -> Result {
        let Started::Pending(id) = started? else { return Ok(()) };
        let data = task::outcome(self.comm.library, id).await?.data;
        require!(
            data != Some(FAILED),
            MPI_ERR_OTHER,
            "another rank's call has failed, so it has sent no data"
        );
        Ok(())
    }
}
