//! The algorithms that combine data. All their spans are contiguous memory of the host's.
//!
//! Which values are combined with which depends only on the team and the length, so a rerun gives the same
//! bits. Each element of a result is worked out once and then copied, or by two members from the same operands in
//! the same order, so every member gets the same bits too.

use super::moves::{Blocks, suits_a_ring};
use super::team::Team;
use super::{Schedule, doublings};
use crate::coll::span::Span;
use crate::coll::tuning::SHORT_REDUCTION;

impl Schedule<'_> {
    /// Leaves the result in the root's `to`. The others' is theirs to work in.
    pub(super) fn reduce(&mut self, team: &Team, root: usize, mut from: Span, to: Span) {
        if from.len > SHORT_REDUCTION && !self.is_ordered && team.size > 1 {
            let len = self.share(team, from);
            self.reduce_scatter(team, &|member| from.block(len, member), to.block(len, team.me));
            return self.ascend(team, root, to, len);
        }
        let tree = team.tree(root);
        for (child, _) in tree.children.into_iter().rev() {
            self.merge(team, child, from, to);
            from = to;
        }
        match tree.parent {
            Some((parent, _)) => self.send(team, parent, from),
            None => self.copy(from, to),
        }
        self.wait();
    }

    /// Long data is reduce-scattered and then allgathered, which moves the fewest bytes that any way can.
    #[inline]
    pub(super) fn allreduce(&mut self, team: &Team, from: Span, to: Span) {
        if from.len <= SHORT_REDUCTION || team.size == 1 {
            self.allreduce_by_doubling(team, from, to);
        } else {
            self.allreduce_in_blocks(team, from, to);
        }
    }

    /// To keep the order of ranks takes an exchange between every pair. So such a team is set out in rows that
    /// are as short as can be, and each column then does the same with one block.
    fn allreduce_in_blocks(&mut self, team: &Team, from: Span, to: Span) {
        let mut divisors = (2..=team.size.isqrt()).filter(|&it| team.size.is_multiple_of(it));
        let width = self.is_ordered.then(|| divisors.next()).flatten();
        let [row, column] = team.grid(width.unwrap_or(team.size));
        let len = self.share(&row, from);
        let own = to.block(len, row.me);
        self.reduce_scatter(&row, &|member| from.block(len, member), own);
        if column.size > 1 {
            self.allreduce_in_blocks(&column, own, own);
        }
        self.allgather(&row, &|member| to.block(len, member), None);
    }

    /// Recursive doubling. The first members pair off, and the even one of each sits out, to leave a power of two.
    #[inline]
    fn allreduce_by_doubling(&mut self, team: &Team, mut from: Span, to: Span) {
        let (me, players) = (team.me, 1 << team.size.ilog2());
        let pairs = team.size - players;
        let is_paired = me < 2 * pairs;
        if is_paired && me % 2 == 0 {
            self.send(team, me + 1, from);
            self.wait();
            self.receive(team, me + 1, to);
            return self.wait();
        }
        if is_paired {
            self.merge(team, me - 1, from, to);
            from = to;
        }
        let (seat, room) = (if is_paired { me / 2 } else { me - pairs }, self.scratch(to.len));
        for other in doublings(players).map(|distance| seat ^ distance) {
            let partner = if other < pairs { 2 * other + 1 } else { other + pairs };
            self.send(team, partner, from);
            self.receive(team, partner, room);
            self.wait();
            self.combine((room, partner < me), from, to);
            from = to;
        }
        self.copy(from, to);
        if is_paired {
            self.send(team, me - 1, to);
            self.wait();
        }
    }

    /// Leaves in `to` all members' blocks for this one, combined. Each member sends every other block once.
    pub(super) fn reduce_scatter(&mut self, team: &Team, blocks: Blocks, to: Span) {
        self.briefly(|this| match team.size {
            1 => this.copy(blocks(0), to),
            3.. if this.is_ordered => this.reduce_scatter_pairwise(team, blocks, to),
            _ if suits_a_ring(team, blocks) => this.reduce_scatter_by_ring(team, blocks, to),
            _ => this.reduce_scatter_by_halving(team, blocks, to),
        });
    }

    fn reduce_scatter_by_ring(&mut self, team: &Team, blocks: Blocks, to: Span) {
        let passing = (2..team.size).map(|distance| blocks(team.before(distance)).len);
        let longest = passing.max().unwrap_or(0);
        let rooms = [(); 2].map(|()| self.scratch(longest));
        let mut partial = blocks(team.before(1));
        for distance in 2..=team.size {
            self.send(team, team.after(1), partial);
            let ours = blocks(team.before(distance));
            partial =
                if distance < team.size { rooms[distance % 2].slice(0, ours.len) } else { to };
            self.merge(team, team.before(1), ours, partial);
        }
    }

    /// Bruck's allgather run backwards, which halves what a member holds at each step, whatever the team's size.
    fn reduce_scatter_by_halving(&mut self, team: &Team, blocks: Blocks, to: Span) {
        let all = self.rotated(team, blocks);
        (0..team.size).for_each(|it| self.copy(blocks(team.after(it)), all.run(it, 1)));
        for kept in doublings(team.size).rev() {
            let count = kept.min(team.size - kept);
            let ours = all.run(0, count);
            self.send(team, team.after(kept), all.run(kept, count));
            self.merge(team, team.before(kept), ours, if kept == 1 { to } else { ours });
        }
    }

    /// Collects every member's block, and then combines them in order.
    fn reduce_scatter_pairwise(&mut self, team: &Team, blocks: Blocks, to: Span) {
        let all = self.scratch(team.size * to.len);
        self.pairwise(team, |this, partner| {
            this.send(team, partner, blocks(partner));
            this.receive(team, partner, all.block(to.len, partner));
        });
        self.wait();
        let mut ours = blocks(team.me);
        for member in (0..team.me).rev().chain(team.me + 1..team.size) {
            self.combine((all.block(to.len, member), member < team.me), ours, to);
            ours = to;
        }
    }

    /// At each step a member passes on what it has so far, and takes in as much again from the left. If it
    /// `is_chained`, it waits for all that is to its left instead, which suits a stream of segments.
    pub(super) fn scan(
        &mut self,
        team: &Team,
        [from, to]: [Span; 2],
        is_exclusive: bool,
        is_chained: bool,
    ) {
        let (me, room) = (team.me, self.scratch(to.len));
        // The values up to this member's own, which are the result unless that leaves them out.
        let inclusive = if is_exclusive { self.scratch(to.len) } else { to };
        let mut so_far = from;
        for distance in doublings(if is_chained { 2 } else { team.size }) {
            if !is_chained && me + distance < team.size {
                self.send(team, me + distance, so_far);
            }
            if me >= distance {
                self.receive(team, me - distance, room);
                self.wait();
                self.combine((room, true), so_far, inclusive);
                so_far = inclusive;
                match (is_exclusive, distance) {
                    (true, 1) => self.copy(room, to),
                    (true, _) => self.combine((room, true), to, to),
                    (false, _) => {}
                }
            }
        }
        if is_chained && me + 1 < team.size {
            self.send(team, me + 1, so_far);
        }
        if !is_exclusive {
            self.copy(so_far, to);
        }
        self.wait();
    }
}
