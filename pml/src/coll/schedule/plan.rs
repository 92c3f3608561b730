//! Which algorithms make up each collective, and how a long one is cut in segments.
//!
//! Members that disagree may choose different algorithms, and wait for messages that never come. So every call
//! also runs the *check*, an allreduce whose steps depend on nothing but the group. Its messages carry the call's
//! signature, so it ends well only if every member has started the same call. A call whose own messages take the
//! check's steps needs no other.

use super::team::{Leaders, Team};
use super::{Schedule, Step};
use crate::coll::CollectiveKind::*;
use crate::coll::hosts::Hosts;
use crate::coll::membership::Membership;
use crate::coll::shape::Shape;
use crate::coll::span::Span;
use crate::coll::tuning::*;

/// One member's part in a call.
pub struct Plan<'a> {
    shape: &'a Shape,
    hosts: &'a Hosts,
    rank: usize,
    size: usize,
}

impl<'a> Plan<'a> {
    pub fn new(shape: &'a Shape, Membership { group, hosts, .. }: &'a Membership) -> Self {
        Self { shape, hosts, rank: group.rank().0 as usize, size: group.members().len() }
    }

    #[inline]
    fn everyone(&self) -> Team<'static> {
        Team::everyone(self.size, self.rank)
    }

    #[inline]
    fn leaders(&self, turn: usize, is_ordered: bool) -> Option<Leaders<'_>> {
        let root = self.shape.kind.is_rooted().then_some(self.shape.root);
        self.hosts.map(is_ordered).map(|map| Leaders { map, turn, root })
    }

    /// Whether the call is one segment that does the check's work too.
    #[inline]
    pub fn is_its_own_check(&self) -> bool {
        let Shape { kind, input, is_ordered, .. } = self.shape;
        match kind {
            Barrier | Refused => true,
            Allreduce if input.whole.len <= SHORT_REDUCTION => {
                self.hosts.map(false).is_none_or(|map| map.is_in_order || !is_ordered)
            }
            Allgather | Allgatherv | Alltoall => self.size <= 2,
            _ => false,
        }
    }

    /// The bytes that a segment has of the data, or in a reduce-scatter of each member's part.
    fn segment_len(&self) -> usize {
        let len = match self.hosts {
            Hosts::One => self.size * HOST_BLOCK,
            Hosts::Apart => self.size * NETWORK_BLOCK,
            Hosts::Several(map) => map.count() * NETWORK_BLOCK,
        };
        let (len, element) = match self.shape.kind {
            Broadcast => (len.min(MAX_SEGMENT), 1),
            ReduceScatter | ReduceScatterv => {
                (len.min(MAX_SEGMENT) / self.size, self.shape.element)
            }
            _ => (len.min(MAX_SEGMENT), self.shape.element),
        };
        (len / element).max(1) * element
    }

    /// How many segments the call has. Only those calls have several that pass data on or combine it, since a
    /// message that does neither is best left whole.
    pub fn segments(&self) -> usize {
        match self.shape.kind {
            kind if kind.is_reduction() || (kind == Broadcast && self.size > 2) => {
                self.shape.input.longest().div_ceil(self.segment_len()).max(1)
            }
            _ => 1,
        }
    }

    /// Fills `steps` with those of one of so many segments, and gives the bytes of scratch memory that they need.
    #[inline]
    pub fn segment(&self, (number, count): (usize, usize), steps: &mut Vec<Step>) -> usize {
        let Shape { kind, element, is_ordered, input, output, root, .. } = self.shape;
        let mut schedule =
            Schedule { steps, used: 0, peak: 0, element: *element, is_ordered: *is_ordered };
        let (it, team) = (&mut schedule, &self.everyone());
        let (start, len) = if count > 1 {
            (number * self.segment_len(), self.segment_len())
        } else {
            (0, usize::MAX)
        };
        let (from, to) = (input.whole.slice(start, len), output.whole.slice(start, len));
        match kind {
            Barrier | Refused => self.allreduce(it, 0, [from, to]),
            Broadcast => self.broadcast(it, number, to),
            Gather | Gatherv => self.gather(it),
            Scatter | Scatterv => self.scatter(it),
            Allgather | Allgatherv => {
                it.copy_and_wait(from, output.part(self.rank));
                it.allgather(team, &|member| output.part(member), None);
            }
            Alltoall | Alltoallv => self.alltoall(it),
            Allreduce => {
                self.reduction(it, [from, to], |it, spans| self.allreduce(it, number, spans))
            }
            Reduce => {
                let result = if self.rank == *root { to } else { Span::EMPTY };
                self.reduction(it, [from, result], |it, spans| self.reduce(it, number, spans));
            }
            Scan | ExclusiveScan => {
                // A chain takes a step for each member and each segment, and doubling a few for each segment.
                let is_chained = self.size + count < count * self.size.ilog2() as usize;
                let result =
                    if (*kind, self.rank) == (ExclusiveScan, 0) { Span::EMPTY } else { to };
                self.reduction(it, [from, result], |it, spans| {
                    it.scan(team, spans, *kind == ExclusiveScan, is_chained)
                });
            }
            ReduceScatter | ReduceScatterv => self.reduce_scatter(it, (start, len), to),
        }
        schedule.peak
    }

    /// As [`segment`](Self::segment), for the check. The values that it combines are words, to be added.
    pub fn check(&self, steps: &mut Vec<Step>) -> usize {
        let mut it =
            Schedule { steps, used: 0, peak: 0, element: size_of::<u64>(), is_ordered: false };
        let balance = self.balance();
        let word = it.scratch(balance.map_or(0, |word| size_of_val(&word)));
        it.steps.extend(balance.map(Step::Balance));
        let leaders = self.hosts.map(false).map(|map| Leaders { map, turn: 0, root: None });
        self.allreduce_by(&mut it, leaders, [word, word]);
        it.steps.extend(balance.map(|_| Step::Verify));
        it.peak
    }

    /// The same, for a group's introduction: an allgather, which needs no check. The members of a group that may
    /// have a twin then meet again, so that no data is sent until none has found one.
    pub fn introduction(&self, may_have_twin: bool, steps: &mut Vec<Step>) -> usize {
        let mut it = Schedule { steps, used: 0, peak: 0, element: 1, is_ordered: false };
        it.allgather_by_bruck(&self.everyone(), &|member| self.shape.output.part(member), None);
        if may_have_twin {
            it.steps.push(Step::Settle);
            it.allgather_by_bruck(&self.everyone(), &|_| Span::EMPTY, None);
        }
        it.peak
    }

    /// Where only the two ends of a message know its length, the sender adds a hash of that, and the receiver takes
    /// it away. So the sum over all members is 0 if they agree, and an empty part needs no message.
    fn balance(&self) -> Option<u64> {
        let (Shape { kind, input, output, root, .. }, me) = (self.shape, self.rank);
        let entry = |from: usize, to: usize, span: Span| {
            let pair = ((from as u64) << 32 | to as u64)
                .wrapping_add(1)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            ((pair ^ pair >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) | 1)
                .wrapping_mul(span.len as u64)
        };
        let sent =
            || (0..self.size).map(|to| entry(me, to, input.part(to))).fold(0, u64::wrapping_add);
        let received = || {
            (0..self.size).map(|from| entry(from, me, output.part(from))).fold(0, u64::wrapping_add)
        };
        let (sent, received) = match kind {
            Gatherv => (entry(me, *root, input.whole), received()),
            Scatterv => (sent(), entry(*root, me, output.whole)),
            Alltoallv => (sent(), received()),
            _ => return None,
        };
        Some(sent.wrapping_sub(received))
    }

    /// Adds what a reduction needs around its algorithm: copies if the buffers cannot be combined where they lie,
    /// and the factor. A member that gets no `result` works in scratch memory.
    #[inline]
    fn reduction(
        &self,
        it: &mut Schedule,
        [from, result]: [Span; 2],
        algorithm: impl FnOnce(&mut Schedule, [Span; 2]),
    ) {
        let is_staged = self.shape.is_staged;
        let to = if is_staged || result.len < from.len { it.scratch(from.len) } else { result };
        if is_staged {
            it.copy_and_wait(from, to);
        }
        algorithm(it, [if is_staged { to } else { from }, to]);
        self.deliver(it, to, result);
    }

    #[inline]
    fn deliver(&self, it: &mut Schedule, values: Span, result: Span) {
        if result.len > 0 {
            it.steps.extend(self.shape.is_scaled.then_some(Step::Scale(values)));
            it.copy_and_wait(values, result);
        }
    }

    #[inline]
    fn allreduce(&self, it: &mut Schedule, turn: usize, spans: [Span; 2]) {
        self.allreduce_by(it, self.leaders(turn, it.is_ordered), spans);
    }

    #[inline]
    fn allreduce_by(&self, it: &mut Schedule, leaders: Option<Leaders>, [from, to]: [Span; 2]) {
        let Some(leaders) = &leaders else { return it.allreduce(&self.everyone(), from, to) };
        let (host, leader) = Team::within(leaders, self.rank);
        it.reduce(&host, leader, from, to);
        if let Some(across) = Team::across(leaders, self.rank) {
            it.allreduce(&across, to, to);
        }
        it.broadcast(&host, leader, to);
    }

    fn reduce(&self, it: &mut Schedule, turn: usize, [from, to]: [Span; 2]) {
        let Some(leaders) = &self.leaders(turn, it.is_ordered) else {
            return it.reduce(&self.everyone(), self.shape.root, from, to);
        };
        let (host, leader) = Team::within(leaders, self.rank);
        it.reduce(&host, leader, from, to);
        if let Some(across) = Team::across(leaders, self.rank) {
            it.reduce(&across, leaders.map.host_of(self.shape.root), to, to);
        }
    }

    fn broadcast(&self, it: &mut Schedule, turn: usize, data: Span) {
        let Some(leaders) = &self.leaders(turn, false) else {
            return it.broadcast(&self.everyone(), self.shape.root, data);
        };
        if let Some(across) = Team::across(leaders, self.rank) {
            it.broadcast(&across, leaders.map.host_of(self.shape.root), data);
        }
        let (host, leader) = Team::within(leaders, self.rank);
        it.broadcast(&host, leader, data);
    }

    /// A segment has the same range of every member's part.
    fn reduce_scatter(&self, it: &mut Schedule, (start, len): (usize, usize), result: Span) {
        let (team, input) = (&self.everyone(), &self.shape.input);
        let block = |member| input.part(member).slice(start, len);
        if !self.shape.is_staged {
            it.reduce_scatter(team, &block, result);
            return self.deliver(it, result, result);
        }
        let copies = it.rotated(team, &block);
        let copy = |member| copies.run((member + self.size - self.rank) % self.size, 1);
        (0..self.size).for_each(|member| it.copy(block(member), copy(member)));
        it.wait();
        it.reduce_scatter(team, &copy, copy(self.rank));
        self.deliver(it, copy(self.rank), result);
    }

    /// Whether parts of one length go through a tree, rather than straight between the root and each member.
    fn suits_a_tree(&self, part: Span) -> bool {
        matches!(self.shape.kind, Gather | Scatter) && part.len <= SHORT_MOVE / self.size
    }

    fn gather(&self, it: &mut Schedule) {
        let (Shape { root, input, output, .. }, team) = (self.shape, &self.everyone());
        let (own, is_root) = (input.whole, self.rank == *root);
        if self.suits_a_tree(own) {
            let whole = if is_root { output.whole } else { it.scratch(own.len * self.size) };
            it.copy(own, whole.block(own.len, self.rank));
            return it.ascend(team, *root, whole, own.len);
        }
        if is_root {
            it.pairwise(team, |it, member| it.receive_any(team, member, output.part(member)));
            it.copy(own, output.part(self.rank));
        } else {
            it.send_any(team, *root, own);
        }
        it.wait();
    }

    fn scatter(&self, it: &mut Schedule) {
        let (Shape { root, input, output, .. }, team) = (self.shape, &self.everyone());
        let (own, is_root) = (output.whole, self.rank == *root);
        if self.suits_a_tree(own) {
            let whole = if is_root { input.whole } else { it.scratch(own.len * self.size) };
            it.descend(team, *root, |branch| whole.blocks(own.len, branch));
            return it.copy_and_wait(whole.block(own.len, self.rank), own);
        }
        if is_root {
            it.pairwise(team, |it, member| it.send_any(team, member, input.part(member)));
            it.copy(input.part(self.rank), own);
        } else {
            it.receive_any(team, *root, own);
        }
        it.wait();
    }

    #[inline]
    fn alltoall(&self, it: &mut Schedule) {
        let (Shape { kind, input, output, .. }, team) = (self.shape, &self.everyone());
        if *kind == Alltoall && self.size >= BRUCK_MEMBERS && input.unit <= BRUCK_BLOCK {
            return it.alltoall_by_bruck(team, [input.whole, output.whole], input.unit);
        }
        it.pairwise(team, |it, partner| {
            let (mut data, room) = (input.part(partner), output.part(partner));
            if data == room && data.len > 0 {
                data = it.scratch(room.len);
                it.copy(room, data);
                // Only a GPU's copy takes time.
                self.shape.is_staged.then(|| it.wait());
            }
            if *kind == Alltoall {
                it.send(team, partner, data);
                it.receive(team, partner, room);
            } else {
                it.send_any(team, partner, data);
                it.receive_any(team, partner, room);
            }
        });
        it.copy(input.part(self.rank), output.part(self.rank));
        it.wait();
    }
}
