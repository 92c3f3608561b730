//! One group's calls, and who is to blame when one fails.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;

use fastrand::Rng;

use super::call::{Arguments, Call, MISTAKES, Mistake};
use super::role::Role;
use crate::simulation::buffer::Buffer;
use crate::simulation::operation::{Interruption, Operation, Plan};
use crate::simulation::run::World;
use crate::{CollectiveKind, Error, Group, Mode, Result, Started};

/// What one member does in place of one of the calls.
struct Slip {
    number: usize,
    member: usize,
    mistake: Mistake,
    call: Call,
}

/// The calls that a group makes. Two groups of the same members may follow one script.
pub struct Script {
    /// There is none where every member's arguments are refused.
    calls: Vec<Option<Call>>,
    slip: Option<Slip>,
    sums: RefCell<Sums>,
}

/// The last result of each rounded sum, and the member that had it. Each is listed by the number of its
/// call, and by its member unless all get the same.
type Sums = BTreeMap<(usize, Option<usize>), (Vec<u8>, usize)>;

impl Script {
    pub fn random(rng: &mut Rng, members: usize, len: usize) -> Self {
        // An engine keeps the plan of a call for the next that has the same arguments.
        let (mut last, is_steady) = (None, rng.u8(..3) == 0);
        let call = |_| {
            let again = last.take().filter(|_| is_steady && rng.u8(..4) > 0);
            let arguments = again.unwrap_or_else(|| match is_steady && rng.bool() {
                true => Arguments::short(rng, members),
                false => Arguments::random(rng, members),
            });
            last = Some(arguments.clone());
            (rng.u8(..40) > 0).then(|| Call::new(rng, arguments))
        };
        let mut calls = Vec::from_iter((0..len).map(call));
        let slip = (members > 1 && len > 0 && rng.u8(..4) == 0).then(|| {
            let (number, member) = (rng.usize(len / 2..len), rng.usize(..members));
            let mistake = rng.choice(MISTAKES).unwrap();
            let [right, call] =
                Arguments::at_odds(rng, members, member, mistake).map(|it| Call::new(rng, it));
            if is_steady && number > 0 {
                calls[number - 1] = Some(Call::new(rng, right.arguments.clone()));
            }
            calls[number] = Some(right);
            Slip { number, member, mistake, call }
        });
        Self { calls, slip, sums: RefCell::default() }
    }
}

struct Pending {
    number: usize,
    role: Role,
    mode: Mode,
    operation: Operation,
}

struct Member {
    rank: usize,
    group: Group,
    /// How many calls it has started.
    started: usize,
    pending: Vec<Pending>,
    /// The most calls that it has under way.
    depth: usize,
    /// It starts a call in one turn of this many.
    sloth: u8,
    /// The calls that it starts once it has seen a failure must fail too. This is the first of them.
    doomed_from: usize,
}

pub struct Team {
    script: Rc<Script>,
    members: Vec<Member>,
    /// How many calls in 16 the fickle member interrupts, and which member that is.
    fickleness: (u8, usize),
    /// The first call that a member interrupted while it was under way.
    interrupted_from: usize,
    has_failed: bool,
    /// What is special about the group, for the tally.
    features: Vec<String>,
}

fn count(world: &mut World, case: impl Display) {
    world.count(format!("collective: {case}"));
}

impl Team {
    pub fn new(
        rng: &mut Rng,
        members: impl Iterator<Item = (usize, Group)>,
        hosts: &[usize],
        script: Rc<Script>,
        origin: Option<&str>,
    ) -> Self {
        let deepest = 1 << rng.u8(..4);
        let member = |(rank, group)| {
            let (depth, sloth) = (rng.usize(1..=deepest), 1 << rng.u8(..5));
            let (started, pending, doomed_from) = (0, Vec::new(), usize::MAX);
            Member { rank, group, started, pending, depth, sloth, doomed_from }
        };
        let members = Vec::from_iter(members.map(member));
        let hosts = Vec::from_iter(members.iter().map(|it| hosts[it.rank]));
        let mut sorted = hosts.clone();
        sorted.sort();
        let sizes = Vec::from_iter(sorted.chunk_by(usize::eq).map(<[_]>::len));
        let features = [
            Some(format!("size {:02}", members.len())),
            origin.map(String::from),
            sizes.iter().any(|&it| it != sizes[0]).then(|| "hosts uneven".into()),
            (hosts.chunk_by(usize::eq).count() > sizes.len()).then(|| "hosts interleaved".into()),
        ];
        let fickleness = ([0, 0, 0, 6][rng.usize(..4)], rng.usize(..members.len()));
        let (features, interrupted_from) = (features.into_iter().flatten().collect(), usize::MAX);
        Self { script, members, fickleness, interrupted_from, has_failed: false, features }
    }

    /// Does the rank's part, if it has one, and says whether that is over.
    pub fn advance(&mut self, world: &mut World, rank: usize) -> bool {
        let Some(index) = self.members.iter().position(|it| it.rank == rank) else { return true };
        while let member = &self.members[index]
            && member.started < self.script.calls.len()
            && member.pending.len() < member.depth
            && member.pending.iter().all(|it| it.mode != Mode::Blocking)
            && world.rng.u8(..member.sloth) == 0
        {
            self.start(world, index);
        }
        let mut pending = std::mem::take(&mut self.members[index].pending);
        pending.retain_mut(|it| !self.poll(world, index, it));
        self.members[index].pending = pending;
        self.is_done(&self.members[index])
    }

    fn is_done(&self, member: &Member) -> bool {
        member.started == self.script.calls.len() && member.pending.is_empty()
    }

    /// Whether every living member is done.
    pub fn is_over(&self, world: &World) -> bool {
        self.members.iter().all(|it| self.is_done(it) || world.engines[it.rank].is_none())
    }

    pub fn is_unbroken(&self) -> bool {
        let Script { calls, slip, .. } = &*self.script;
        // Nobody waits for the end of a call that was refused.
        let are_awaited = calls.iter().all(Option::is_some) && slip.is_none();
        are_awaited && !self.has_failed && self.interrupted_from == usize::MAX
    }

    fn start(&mut self, world: &mut World, index: usize) {
        let (script, member) = (self.script.clone(), &mut self.members[index]);
        let (rank, number) = (member.rank, member.started);
        member.started += 1;
        let slip = script.slip.as_ref().filter(|it| it.number == number);
        let own_slip = slip.filter(|it| it.member == index);
        let Some(call) = own_slip.map(|it| &it.call).or(script.calls[number].as_ref()) else {
            return world.core(rank).refuse_collective(&member.group);
        };
        let mistake = own_slip.map(|it| it.mistake);
        match mistake {
            Some(Mistake::Departure) => return world.core(rank).leave_group(&member.group),
            Some(Mistake::Refusal) if !call.arguments.kind.is_rooted() => {
                return world.core(rank).refuse_collective(&member.group);
            }
            _ => {}
        }
        let role = Role::new(&mut world.rng, call, index, slip.is_none());
        let (buffers, lent) = role.buffers(&mut world.rng);
        // Now and then another member interrupts a call too.
        let is_fickle = index == self.fickleness.1 || world.rng.u8(..16) == 0;
        let mut plan = Plan::random(&mut world.rng, if is_fickle { self.fickleness.0 } else { 0 });
        plan.interruption.iter_mut().for_each(|(_, delay)| *delay <<= world.rng.u8(..4));
        let may_block =
            !plan.is(Interruption::Drop) && (member.depth == 1 || world.rng.u8(..8) == 0);
        let mode = if may_block { Mode::Blocking } else { Mode::NonBlocking };
        // SAFETY: the buffers' memory lasts as long as the run, and is not read before the outcome.
        let started = unsafe {
            let (mut core, group, call) = (world.core(rank), &member.group, &role.collective);
            match mode {
                Mode::Blocking => core.run_collective(group, call, &lent, plan.loan),
                _ => core.collective(group, call, lent, (mode, plan.loan)).map(Started::Pending),
            }
        };
        match started {
            Ok(Started::Done) => {
                count(world, "repeated without an operation");
                self.conclude(world, (index, number), (&role, &buffers), Ok(()));
            }
            Ok(Started::Pending(id)) => {
                let operation = Operation::new(world, rank, id, plan, buffers);
                member.pending.push(Pending { number, role, mode, operation });
            }
            Err(Error::UnknownRank { .. }) if mistake == Some(Mistake::Refusal) => {}
            Err(error) => self.conclude(world, (index, number), (&role, &buffers), Err(error)),
        }
    }

    /// Says whether the member is done with a call.
    fn poll(&mut self, world: &mut World, index: usize, pending: &mut Pending) -> bool {
        let Pending { number, role, operation, .. } = pending;
        let was_running = operation.is_pending(world) && !operation.is_interrupted();
        let outcome = operation.poll(world);
        if let Some((how, _)) = operation.plan.interruption
            && was_running
            && operation.is_interrupted()
        {
            self.interrupted_from = self.interrupted_from.min(*number);
            count(world, format_args!("interrupted by {how:?}"));
        }
        let Some(outcome) = outcome else { return false };
        if let Some(outcome) = outcome {
            self.conclude(world, (index, *number), (role, &operation.buffers), outcome.map(drop));
        }
        true
    }

    fn conclude(
        &mut self,
        world: &mut World,
        (index, number): (usize, usize),
        (role, buffers): (&Role, &[Buffer]),
        outcome: Result<()>,
    ) {
        let verdict = match &outcome {
            _ if !role.has_kept_the_rest(buffers) => Err("wrote an input, or between its parts"),
            Ok(()) => self.judge_success(world, (index, number), (role, buffers)),
            Err(error) => {
                let member = &mut self.members[index];
                (member.doomed_from, self.has_failed) =
                    (member.doomed_from.min(member.started), true);
                let excuse = self.excuse(world, number, error);
                excuse.map(|it| count(world, it)).ok_or("had no reason for that error")
            }
        };
        if let Err(fault) = verdict {
            let Script { calls, slip, .. } = &*self.script;
            panic!(
                "call {number} {fault} at member {index} of {:?}: {outcome:?}\n\
                 its arguments: {:?}, in {} buffers\nthe slip: {:?}",
                Vec::from_iter(self.members.iter().map(|it| it.rank)),
                calls[number].as_ref().map(|it| &it.arguments),
                buffers.len(),
                slip.as_ref().map(|it| (it.number, it.member, it.mistake, &it.call.arguments)),
            );
        }
    }

    fn judge_success(
        &self,
        world: &mut World,
        (index, number): (usize, usize),
        (role, buffers): (&Role, &[Buffer]),
    ) -> Result<(), &'static str> {
        let Script { calls, slip, sums } = &*self.script;
        if self.members.iter().any(|it| it.started <= number) {
            return Err("ended before every member had started it");
        }
        if slip.as_ref().is_some_and(|it| it.number <= number) {
            return Err("succeeded in spite of a mistake");
        }
        if self.members[index].doomed_from <= number {
            return Err("succeeded on a group that had failed");
        }
        let results = role.results(buffers).ok_or("has wrong results")?;
        let Arguments { kind, rule, .. } = calls[number].as_ref().unwrap().arguments;
        if role.is_rounded && !results.is_empty() {
            let key = (number, (kind != CollectiveKind::Allreduce).then_some(index));
            match sums.borrow_mut().insert(key, (results.clone(), index)) {
                Some((other, _)) if other != results => return Err("was rounded in two ways"),
                Some((_, by)) if by == index => count(world, "same bits in another group"),
                Some(_) => count(world, "same bits at another member"),
                None => {}
            }
        }
        let form = if buffers.len() == 1 { " in place" } else { "" };
        count(world, format_args!("{kind:?}{form}"));
        if kind.is_reduction() {
            count(world, format_args!("reduced by {rule:?}"));
        }
        let cases = [
            ("GPU buffer", buffers.iter().any(Buffer::is_on_gpu)),
            ("all members refused one", calls[..number].iter().any(Option::is_none)),
            ("another under way", self.members[index].started > number + 1),
            ("no results", kind == CollectiveKind::Allreduce && results.is_empty()),
            ("ran on before a failed one", self.has_failed),
            ("strided buffer", buffers.iter().any(Buffer::is_strided)),
        ];
        cases.iter().filter(|it| it.1).for_each(|it| count(world, it.0));
        self.features.iter().for_each(|it| count(world, it));
        Ok(())
    }

    /// Why a call was entitled to fail with this error, if it was.
    fn excuse(&self, world: &World, number: usize, error: &Error) -> Option<String> {
        let is_parted = |a: &Member| {
            self.members.iter().any(|b| a.rank != b.rank && world.may_be_parted(a.rank, b.rank))
        };
        let slip = self.script.slip.as_ref().filter(|it| it.number <= number);
        let is_interrupted = self.interrupted_from <= number;
        let is_disturbed = || is_interrupted || self.members.iter().any(is_parted);
        if let Some(peer) = error.gone_peer() {
            let gone = self.members.iter().find(|it| it.rank == peer.index().0 as usize)?;
            let has_left = world.is_closing(gone.rank) && (slip.is_some() || is_disturbed());
            let excuse = match world.engines[gone.rank] {
                None if gone.started <= number => "failed for a member that died before it",
                None => "failed for a dead member",
                _ if is_parted(gone) => "failed for a lost connection",
                _ if has_left => "failed for a member that had failed and left",
                _ => return None,
            };
            return Some(excuse.into());
        }
        let says = |words| matches!(error, Error::Misuse(text) if text.contains(words));
        let excuse = match slip {
            Some(slip) if says(slip.mistake.words()) => {
                return Some(format!("told of a wrong {:?}", slip.mistake));
            }
            _ if !says("out of step") && *error != Error::Cancelled => return None,
            _ if is_interrupted => "failed for an interruption",
            _ if slip.is_some_and(|it| it.number < number) || is_disturbed() => "out of step",
            _ => return None,
        };
        Some(excuse.into())
    }
}
