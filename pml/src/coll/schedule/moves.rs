//! The algorithms that move data without combining it.

use super::team::Team;
use super::{Schedule, doublings};
use crate::coll::span::Span;
use crate::coll::tuning::{BATCH, RING_BLOCK, SHORT_MOVE};

/// Where each member's block is.
pub type Blocks<'a> = &'a dyn Fn(usize) -> Span;

/// Whether blocks go round a ring, or else in a logarithmic number of steps.
pub fn suits_a_ring(team: &Team, blocks: Blocks) -> bool {
    team.size <= 3
        || (0..team.size).map(|it| blocks(it).len).sum::<usize>() >= team.size * RING_BLOCK
}

/// Room for every member's block, starting with this member's and going round.
pub struct Rotated {
    room: Span,
    /// Where each block starts, and where the last ends.
    starts: Vec<usize>,
}

impl Rotated {
    /// `count` blocks, from that of the member who is `distance` places after this one.
    pub fn run(&self, distance: usize, count: usize) -> Span {
        let start = self.starts[distance];
        self.room.slice(start, self.starts[distance + count] - start)
    }
}

impl Schedule<'_> {
    pub(super) fn rotated(&mut self, team: &Team, blocks: Blocks) -> Rotated {
        let mut starts = vec![0];
        for distance in 0..team.size {
            starts.push(starts[distance] + blocks(team.after(distance)).len);
        }
        Rotated { room: self.scratch(starts[team.size]), starts }
    }

    /// The length of the blocks in which a team shares out some data.
    pub(super) fn share(&self, team: &Team, data: Span) -> usize {
        data.len.div_ceil(team.size * self.element) * self.element
    }

    /// Down a binomial tree. Long data is scattered and then allgathered, so that the root sends it only twice.
    pub(super) fn broadcast(&mut self, team: &Team, root: usize, data: Span) {
        if data.len <= SHORT_MOVE || team.size <= 2 {
            return self.descend(team, root, |_| data);
        }
        // Members may disagree on the type, if some give plain bytes.
        let len = data.len.div_ceil(team.size);
        self.descend(team, root, |branch| data.blocks(len, branch));
        self.allgather(team, &|member| data.block(len, member), Some(root));
    }

    /// Passes each branch of a binomial tree its data.
    pub(super) fn descend(
        &mut self,
        team: &Team,
        root: usize,
        data: impl Fn(std::ops::Range<usize>) -> Span,
    ) {
        let tree = team.tree(root);
        if let Some((parent, branch)) = tree.parent {
            self.receive(team, parent, data(branch));
            self.wait();
        }
        tree.children.into_iter().for_each(|(child, branch)| self.send(team, child, data(branch)));
        self.wait();
    }

    /// Gathers blocks of `len` bytes up a binomial tree. Each member starts with its own in its place in `whole`.
    pub(super) fn ascend(&mut self, team: &Team, root: usize, whole: Span, len: usize) {
        let tree = team.tree(root);
        for (child, branch) in tree.children.into_iter().rev() {
            self.receive(team, child, whole.blocks(len, branch));
        }
        self.wait();
        if let Some((parent, branch)) = tree.parent {
            self.send(team, parent, whole.blocks(len, branch));
            self.wait();
        }
    }

    /// Gives every member all the blocks, of which each starts with its own. The member that is `full` has all
    /// already, and they are not written there.
    pub(super) fn allgather(&mut self, team: &Team, blocks: Blocks, full: Option<usize>) {
        if !suits_a_ring(team, blocks) {
            return self.briefly(|this| this.allgather_by_bruck(team, blocks, full));
        }
        for distance in 1..team.size {
            if full != Some(team.after(1)) {
                self.send(team, team.after(1), blocks(team.before(distance - 1)));
            }
            if full != Some(team.me) {
                self.receive(team, team.before(1), blocks(team.before(distance)));
            }
            self.wait();
        }
    }

    /// At each step a member doubles what it has.
    pub(super) fn allgather_by_bruck(&mut self, team: &Team, blocks: Blocks, full: Option<usize>) {
        let all = self.rotated(team, blocks);
        self.copy_and_wait(blocks(team.me), all.run(0, 1));
        for have in doublings(team.size) {
            let count = have.min(team.size - have);
            self.send(team, team.before(have), all.run(0, count));
            self.receive(team, team.after(have), all.run(have, count));
            self.wait();
        }
        if full != Some(team.me) {
            (1..team.size).for_each(|it| self.copy(all.run(it, 1), blocks(team.after(it))));
            self.wait();
        }
    }

    /// Has this member deal with each of the others, a few at a time, in an order in which they deal with it.
    #[inline]
    pub(super) fn pairwise(&mut self, team: &Team, mut meet: impl FnMut(&mut Self, usize)) {
        let used = self.used;
        for (turn, partner) in team.pairings().enumerate() {
            if turn > 0 && turn % BATCH == 0 {
                self.wait();
                self.used = used;
            }
            if partner != team.me {
                meet(self, partner);
            }
        }
    }

    /// Every block of `len` bytes moves by the powers of two that add up to its distance, in company with others.
    pub(super) fn alltoall_by_bruck(&mut self, team: &Team, [from, to]: [Span; 2], len: usize) {
        let (size, all) = (team.size, self.scratch(from.len));
        let [outgoing, incoming] = [(); 2].map(|()| self.scratch(size / 2 * len));
        (0..size).for_each(|it| self.copy(from.block(len, team.after(it)), all.block(len, it)));
        self.wait();
        for distance in doublings(size) {
            let moving = (0..size).filter(|it| it & distance != 0).map(|it| all.block(len, it));
            let count = moving.clone().count();
            for (place, block) in moving.clone().enumerate() {
                self.copy(block, outgoing.block(len, place));
            }
            self.send(team, team.after(distance), outgoing.blocks(len, 0..count));
            self.receive(team, team.before(distance), incoming.blocks(len, 0..count));
            self.wait();
            moving
                .enumerate()
                .for_each(|(place, block)| self.copy(incoming.block(len, place), block));
        }
        // They are put in order first, since a GPU takes long over each copy.
        let sorted = self.scratch(to.len);
        (0..size).for_each(|it| self.copy(all.block(len, it), sorted.block(len, team.before(it))));
        self.copy_and_wait(sorted, to);
    }
}
