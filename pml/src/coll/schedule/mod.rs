//! Schedules: what one member does for one segment of a call, as a list of steps.
//!
//! [`plan`] says which algorithms make up each collective, and they are in [`moves`] and [`reductions`]. Each
//! algorithm runs among a [team](team::Team), and has waited for all its messages when it ends.

mod moves;
mod plan;
mod reductions;
mod team;

pub use self::plan::Plan;
use self::team::Team;
use super::span::{Area, Span};

/// Scratch memory is handed out in whole cache lines.
pub const LINE: usize = 64;

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Step {
    /// Starts to send to a rank.
    Send(usize, Span),
    /// Starts to receive from a rank.
    Receive(usize, Span),
    /// The same, where a `Wait` and a `Combine` of what arrives follow. That may be done as the bytes come.
    Merge(usize, Span),
    /// Copies, or starts to if a GPU must do it.
    Copy { from: Span, to: Span },
    /// Waits for all that has been started.
    Wait,
    /// `left` has the values of the lower ranks.
    Combine { left: Span, right: Span, to: Span },
    /// Multiplies by the reduction's factor.
    Scale(Span),
    /// Puts this member's balance of lengths in the first word of scratch memory.
    Balance(u64),
    /// Fails unless that word has become 0.
    Verify,
    /// Fails if a new group that is just like this one exists.
    Settle,
}

/// Builds one member's steps.
pub struct Schedule<'a> {
    steps: &'a mut Vec<Step>,
    /// The bytes of scratch memory that are in use, and the most that have been.
    used: usize,
    peak: usize,
    /// Blocks are cut at multiples of this.
    element: usize,
    is_ordered: bool,
}

impl Schedule<'_> {
    #[inline]
    fn scratch(&mut self, len: usize) -> Span {
        let offset = self.used;
        self.used += len.next_multiple_of(LINE);
        self.peak = self.peak.max(self.used);
        Span { area: Area::Scratch, offset, len }
    }

    /// Adds steps whose scratch memory is free again when they end.
    #[inline]
    fn briefly(&mut self, steps: impl FnOnce(&mut Self)) {
        let used = self.used;
        steps(self);
        self.used = used;
    }

    #[inline]
    fn send(&mut self, team: &Team, to: usize, data: Span) {
        self.steps.push(Step::Send(team.rank(to), data));
    }

    #[inline]
    fn receive(&mut self, team: &Team, from: usize, room: Span) {
        self.steps.push(Step::Receive(team.rank(from), room));
    }

    /// As [`send`](Self::send), but an empty part is no message.
    fn send_any(&mut self, team: &Team, to: usize, data: Span) {
        (data.len > 0).then(|| self.send(team, to, data));
    }

    fn receive_any(&mut self, team: &Team, from: usize, room: Span) {
        (room.len > 0).then(|| self.receive(team, from, room));
    }

    #[inline]
    fn wait(&mut self) {
        self.steps.push(Step::Wait);
    }

    /// A copy that goes on where the last ended is joined to it.
    #[inline]
    fn copy(&mut self, from: Span, to: Span) {
        match self.steps.last_mut() {
            _ if from == to || from.len == 0 => {}
            Some(Step::Copy { from: read, to: written })
                if read.adjoins(from) && written.adjoins(to) =>
            {
                read.len += from.len;
                written.len += to.len;
            }
            _ => self.steps.push(Step::Copy { from, to }),
        }
    }

    #[inline]
    fn copy_and_wait(&mut self, from: Span, to: Span) {
        if from != to {
            self.copy(from, to);
            self.wait();
        }
    }

    /// Combines this member's values with those of a member that `is_lower` or not.
    #[inline]
    fn combine(&mut self, (theirs, is_lower): (Span, bool), ours: Span, to: Span) {
        let (left, right) = if is_lower { (theirs, ours) } else { (ours, theirs) };
        if to.len > 0 {
            self.steps.push(Step::Combine { left, right, to });
        }
    }

    /// Receives a member's values, waits for everything, and combines them with `ours`. No message that is
    /// under way may be using `to`.
    fn merge(&mut self, team: &Team, from: usize, ours: Span, to: Span) {
        self.briefly(|this| {
            let room = this.scratch(to.len);
            let step = if to.len > 0 { Step::Merge } else { Step::Receive };
            this.steps.push(step(team.rank(from), room));
            this.wait();
            this.combine((room, from < team.me), ours, to);
        });
    }
}

/// 1, 2, 4 and so on, below `limit`.
pub fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|step| 1 << step)
}
