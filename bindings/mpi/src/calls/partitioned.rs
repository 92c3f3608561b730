//! Partitioned messages. The whole message leaves when its last partition is ready.
//!
//! Such requests match in the order in which they were made, whatever the order in which they are started. So a new
//! send offers its peer a channel, in a message under the program's tag, and a new receive takes the next offer. The
//! data then goes under the channel's number.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};

use byway::{Pattern, Target};
use byway_pml::Loan;

use super::communicators::Hints;
use super::groups::length;
use super::receives::Incoming;
use super::sends::Outgoing;
use crate::abi::*;
use crate::arguments::{Address, Array, Count, Out};
use crate::comm::{Comm, Traffic, check_tag};
use crate::datatype::Datatype;
use crate::error::{Error, Result, fail, require};
use crate::handle::Ref;
use crate::library::{Core, Library};
use crate::notes;
use crate::request::{self, Active, Custom};
use crate::status::{Outcome, Status};
use crate::task::{self, Task};

/// What a request does from one start to its completion.
struct Round {
    task: Task,
    partitions: usize,
    /// Only a send has it.
    readiness: Option<Arc<Readiness>>,
}

struct Readiness {
    are_ready: Vec<AtomicBool>,
    awaited: AtomicUsize,
}

impl Custom for Round {
    fn is_complete(&self, core: &mut Core) -> bool {
        self.task.is_complete(core)
    }

    fn has_failed(&self) -> bool {
        self.task.has_failed()
    }

    fn outcome(&self) -> Outcome {
        Custom::outcome(&self.task)
    }
}

impl Round {
    fn index(&self, partition: c_int) -> Result<usize> {
        let (index, count) = (partition as usize, self.partitions);
        require!(index < count, MPI_ERR_ARG, "there is no partition {partition} among {count}");
        Ok(index)
    }
}

/// The number of partitions, and of elements in all of them.
fn measure(partitions: c_int, Count(count): Count) -> Result<(usize, Count)> {
    let partitions = length(partitions, "partitions")?;
    let Some(total) = (count as i64).checked_mul(partitions as i64) else {
        fail!(MPI_ERR_COUNT, "{partitions} partitions of {count} elements are too many")
    };
    Ok((partitions, Count(total as usize)))
}

pub fn psend_init(
    buf: Address,
    partitions: c_int,
    count: Count,
    datatype: Ref<Datatype>,
    dest: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    _: Hints,
    request: Out<MPI_Request>,
) -> Result {
    static CHANNELS: AtomicU32 = AtomicU32::new(0);
    let (library, (partitions, total)) = (comm.library, measure(partitions, count)?);
    let mut send = Outgoing::new((buf, total, Some(datatype)), (dest, tag, comm))?;
    if let Some(peer) = comm.peer(dest) {
        let channel = CHANNELS.fetch_add(1, Ordering::Relaxed);
        notes::send(library, comm.envelope(peer, Traffic::Offer, tag as u32), vec![channel.into()]);
        send.envelope = Some(comm.envelope(peer, Traffic::Partitions, channel));
    }
    let start = move || {
        let are_ready = Vec::from_iter((0..partitions).map(|_| AtomicBool::new(false)));
        let readiness = Arc::new(Readiness { are_ready, awaited: partitions.into() });
        let (send, watched) = (send.clone(), readiness.clone());
        let task = Task::spawn(library, async move {
            task::until(library, |_| (watched.awaited.load(Ordering::Acquire) == 0).then_some(()))
                .await?;
            send.start()?.outcome(library, None).await.result.map(|()| Status::EMPTY)
        });
        Ok(Active::custom(Arc::new(Round { task, partitions, readiness: Some(readiness) })))
    };
    request.give(request::persistent(library, comm.handle(), start)?)
}

/// Takes the next offer that matches, and gives its channel as the tag of a status.
async fn take_offer(library: Library, pattern: Pattern) -> Result<Status> {
    let mut note = [0_i64];
    let id = library.with(|core| {
        // SAFETY: the note is left alone until the receive is complete, and a task runs to its end.
        unsafe { core.receive(pattern, Target::from(&mut note[..]).into_convertor(), Loan::Firm) }
    })?;
    task::outcome(library, id).await?;
    Ok(Status { tag: note[0] as c_int, ..Status::EMPTY })
}

pub fn precv_init(
    buf: Address,
    partitions: c_int,
    count: Count,
    datatype: Ref<Datatype>,
    source: c_int,
    tag: c_int,
    comm: Ref<Comm>,
    _: Hints,
    request: Out<MPI_Request>,
) -> Result {
    require!(
        source != MPI_ANY_SOURCE,
        MPI_ERR_RANK,
        "a partitioned receive cannot be from MPI_ANY_SOURCE"
    );
    let (library, (partitions, total), kept) =
        (comm.library, measure(partitions, count)?, comm.keep());
    let (offered_under, receive) =
        (check_tag(tag)?, Incoming::new((buf, total, Some(datatype)), (source, tag, comm))?);
    let offer = comm.peer(source).map(|peer| {
        (
            peer,
            Task::spawn(
                library,
                take_offer(library, comm.pattern(peer, Traffic::Offer, offered_under)),
            ),
        )
    });
    let start = move || {
        let (offer, mut receive, comm) = (offer.clone(), receive.clone(), kept.clone());
        let steps = async move {
            let Some((peer, offer)) = offer else { return Ok(Ok(Status::FROM_NOBODY).into()) };
            let offer = task::until(library, |_| offer.outcome().cloned()).await?;
            offer.result?;
            receive.pattern =
                Some(comm.pattern(peer, Traffic::Partitions, offer.status.tag as u32));
            let Outcome { status, result } = receive.start()?.outcome(library, None).await;
            Ok(Outcome { status: Status { tag, ..status }, result })
        };
        let task =
            Task::spawn(library, async { steps.await.unwrap_or_else(|it: Error| Err(it).into()) });
        Ok(Active::custom(Arc::new(Round { task, partitions, readiness: None })))
    };
    request.give(request::persistent(library, comm.handle(), start)?)
}

fn declare_ready(partitions: &mut dyn Iterator<Item = c_int>, request: MPI_Request) -> Result {
    let library = Library::get()?;
    request::with_custom(library, request, |round: Option<&Round>| {
        let Some(round @ Round { readiness: Some(readiness), .. }) = round else {
            fail!(MPI_ERR_REQUEST, "the request is not a partitioned send that has been started")
        };
        for partition in partitions {
            let was_ready =
                readiness.are_ready[round.index(partition)?].swap(true, Ordering::Relaxed);
            require!(!was_ready, MPI_ERR_ARG, "partition {partition} is ready already");
            if readiness.awaited.fetch_sub(1, Ordering::AcqRel) == 1 {
                library.worker().with(|core| core.note_activity())?;
                task::test(library, |_| Some(()))?;
            }
        }
        Ok(())
    })
}

pub fn pready(partition: c_int, request: MPI_Request) -> Result {
    pready_range(partition, partition, request)
}

pub fn pready_range(low: c_int, high: c_int, request: MPI_Request) -> Result {
    declare_ready(&mut (low..=high), request)
}

pub fn pready_list(len: c_int, partitions: Array<c_int>, request: MPI_Request) -> Result {
    declare_ready(&mut partitions.read(length(len, "length")?)?.into_iter(), request)
}

/// A request that is null or inactive has nothing to wait for.
pub fn parrived(request: MPI_Request, partition: c_int, flag: Out<c_int>) -> Result {
    let library = Library::get()?;
    if request == MPI_REQUEST_NULL {
        return flag.give(true);
    }
    request::with_custom(library, request, |round: Option<&Round>| {
        let Some(round) = round else { return flag.give(true) };
        require!(round.readiness.is_none(), MPI_ERR_REQUEST, "the request is a send");
        round.index(partition)?;
        let outcome = task::test(library, |_| round.task.outcome())?;
        flag.set(outcome.is_some());
        outcome.map_or(Ok(()), |it| it.result.clone())
    })
}
