//! The model of collectives: each gives the right bytes, until a member is lost or gives up.

use fastrand::Rng;

use super::buffer::{Buffer, noise};
use super::messages::random_len;
use super::operation::{Operation, Plan};
use super::run::{World, peer};
use crate::{
    Buffers, Collective, CollectiveKind, Combiner, Context, Error, Group, Mode, Op, OpId, Pattern,
    Rank, Result, job_group,
};

#[derive(Clone, Copy)]
enum Call {
    Barrier,
    Broadcast(usize),
    Allgather,
    /// It combines by exclusive or.
    Allreduce,
}

struct Member {
    group: Group,
    /// The number of its next call, or of the one that is pending.
    next: usize,
    pending: Option<Operation>,
}

/// The calls that all ranks make together.
pub struct Team {
    /// Each call, and every member's part in it, end to end.
    calls: Vec<(Call, &'static [u8])>,
    members: Vec<Member>,
    fickleness: u8,
    /// Some call has been interrupted or has failed.
    pub is_broken: bool,
}

fn xor(ours: &[u8], theirs: &[u8]) -> Vec<u8> {
    ours.iter().zip(theirs).map(|(a, b)| a ^ b).collect()
}

impl Team {
    pub fn new(rng: &mut Rng, ranks: usize) -> Self {
        let (count, fickleness) = (rng.usize(..16).saturating_sub(10), rng.u8(..3));
        let call = |_| {
            let all = [
                Call::Barrier,
                Call::Broadcast(rng.usize(..ranks)),
                Call::Allgather,
                Call::Allreduce,
            ];
            let len = random_len(rng, 0) / 4;
            (all[rng.usize(..4)], noise(rng, ranks * len))
        };
        let member = |rank| {
            let group = job_group((0..ranks).map(peer).collect(), Rank(rank as u32)).unwrap();
            Member { group, next: 0, pending: None }
        };
        let (calls, members) = ((0..count).map(call).collect(), (0..ranks).map(member).collect());
        Self { calls, members, fickleness, is_broken: false }
    }

    /// Does the rank's part, and says whether that is over.
    pub fn advance(&mut self, world: &mut World, rank: usize) -> bool {
        if self.members[rank].next == self.calls.len() {
            // Nothing else would take the steps and notices that come after a failure.
            while self.is_broken
                && let Some(Ok(late)) =
                    world.engine(rank).core().claim(Context::COLLECTIVE.pattern(Pattern::ANY))
            {
                world.core(rank).discard(late);
            }
            return true;
        }
        if let Err(error) = self.step(world, rank) {
            let ranks = self.members.len();
            let is_parted = (0..ranks).any(|a| (0..a).any(|b| world.may_be_parted(a, b)));
            assert!(self.is_broken || is_parted, "rank {rank}: {error}");
            (self.is_broken, self.members[rank].next) = (true, self.calls.len());
            world.count(match error {
                Error::Cancelled => "interrupted: collective",
                _ => "recovery: collective failed with a member",
            });
        }
        false
    }

    fn step(&mut self, world: &mut World, rank: usize) -> Result<()> {
        let (ranks, number) = (self.members.len(), self.members[rank].next);
        let (call, all) = self.calls[number];
        let part = |rank: usize| &all[rank * all.len() / ranks..][..all.len() / ranks];
        let Some(mut operation) = self.members[rank].pending.take() else {
            let mut buffers = Vec::from([part(rank), all].map(Buffer::contiguous));
            buffers[1].bytes().fill(0);
            let (data, room) = (buffers[0].convertor(), buffers[1].convertor());
            let (kind, root, input, output) = match call {
                Call::Barrier => (CollectiveKind::Barrier, 0, None, data),
                Call::Broadcast(root) => (CollectiveKind::Broadcast, root, None, data),
                Call::Allgather => (CollectiveKind::Allgather, 0, Some(data), room),
                Call::Allreduce => (CollectiveKind::Allreduce, 0, None, data),
            };
            let (root, combiner) = (Rank(root as u32), Combiner::of(Op::<u8>::Xor).ok());
            let collective = &Collective { root, combiner, ..Collective::new(kind) };
            let plan = Plan::random(&mut world.rng, self.fickleness);
            // SAFETY: the buffers' memory lasts as long as the run, and is read only to combine it.
            let id = unsafe {
                world.core(rank).collective(
                    &self.members[rank].group,
                    collective,
                    Buffers { input, output },
                    (Mode::Blocking, plan.loan),
                )?
            };
            self.await_step(world, (rank, id), plan, buffers);
            return Ok(());
        };
        let Some(outcome) = operation.poll(world) else {
            self.members[rank].pending = Some(operation);
            return Ok(());
        };
        let Some(outcome) = outcome else {
            world.core(rank).leave_group(&self.members[rank].group);
            // A call that was dropped when it was complete has told nobody, so the member goes on.
            self.members[rank].next += 1;
            return Ok(());
        };
        let [data, room] = &mut operation.buffers[..] else { unreachable!("it has two") };
        let is_right = match (call, outcome?.data) {
            (Call::Barrier, _) => self.members.iter().all(|it| it.next >= number),
            (Call::Broadcast(root), _) => data.holds(part(root)),
            (Call::Allgather, _) => room.holds(all),
            (Call::Allreduce, _) => {
                data.holds(&(1..ranks).fold(part(0).into(), |sum: Vec<_>, it| xor(&sum, part(it))))
            }
        };
        assert!(is_right, "collective {number} went wrong at rank {rank}");
        world.count("verified: collective");
        self.members[rank].next += 1;
        Ok(())
    }

    fn await_step(
        &mut self,
        world: &mut World,
        (rank, id): (usize, OpId),
        plan: Plan,
        buffers: Vec<Buffer>,
    ) {
        self.is_broken |= plan.interruption.is_some();
        self.members[rank].pending = Some(Operation::new(world, rank, id, plan, buffers));
    }
}
