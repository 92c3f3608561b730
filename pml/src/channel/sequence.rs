//! Sequence numbers, which give the fragments to one peer a single order across all its lanes.
//!
//! A fragment that arrives early waits here for its turn. The sender stops when it has too many
//! [copies](super::retransmit), which bounds what a slow lane can make the receiver keep.

use std::ops::Range;

use foldhash::HashMap;

use crate::types::Violation;
use crate::wire::Prefix;

/// Close to the wrap, so that every connection of any length crosses it.
const FIRST: u32 = u32::MAX - 1000;
/// A receiver that has had this many fragments acknowledges them unasked.
const OVERDUE: u32 = 1 << 16;
/// Both are well above what a sender can keep copies of.
const MAX_EARLY: u32 = 1 << 20;
const MAX_EARLY_BYTES: usize = 512 << 20;

/// When a fragment is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Now,
    Later,
    /// It has arrived before.
    Past,
}

/// A header and its payload.
pub type Fragment = [Box<[u8]>; 2];

/// A fragment that arrived early.
pub struct Early {
    pub prefix: Prefix,
    /// Its header and payload, unless it named its own destination and has been dealt with.
    pub unused: Option<Fragment>,
}

impl Early {
    fn size(&self) -> usize {
        self.unused.as_ref().map_or(0, |[header, payload]| header.len() + payload.len())
    }
}

pub struct Sequence {
    /// The number of our next fragment.
    pub next: u32,
    /// The first of ours that the peer has not acknowledged.
    pub acknowledged: u32,
    /// The number of the peer's next fragment, before it is cut to 32 bits.
    expected: u64,
    /// What the peer last heard of `expected`.
    reported: u32,
    early: HashMap<u32, Early>,
    early_bytes: usize,
    /// The receiver looks at each of the peer's messages before it matches one.
    is_screened: bool,
    /// The peer's messages may come by another lane from this number on. The fast path does not see
    /// their lane, so they stay off it until one has shown which that is.
    doubt: Option<u32>,
    /// Nothing is early, screened or in doubt, in one flag for the fast path.
    is_simple: bool,
    /// The numbers of our latest run of fragments that carried no message.
    quiet: Range<u32>,
}

impl Default for Sequence {
    fn default() -> Self {
        let (next, acknowledged, expected, reported) = (FIRST, FIRST, FIRST.into(), FIRST);
        Self {
            next,
            acknowledged,
            expected,
            reported,
            early: HashMap::default(),
            early_bytes: 0,
            is_screened: false,
            doubt: Some(FIRST),
            is_simple: false,
            quiet: FIRST..FIRST,
        }
    }
}

impl Sequence {
    /// The number of the peer's next fragment.
    #[inline(always)]
    pub fn expected(&self) -> u32 {
        self.expected as u32
    }

    /// How many of the peer's fragments have had their turn.
    pub fn taken(&self) -> u64 {
        self.expected - u64::from(FIRST)
    }

    /// Notes that a fragment with the current numbers has left.
    #[inline(always)]
    pub fn mark_sent(&mut self) {
        self.next = self.next.wrapping_add(1);
        self.reported = self.expected();
    }

    /// Notes that the fragment with this number is no part of an eager message. The fast path sends
    /// only those that are, so it need not count them.
    pub fn mark_quiet(&mut self, number: u32) {
        let start = if self.quiet.end == number { self.quiet.start } else { number };
        self.quiet = start..number.wrapping_add(1);
    }

    /// Whether the peer has acknowledged every fragment before `end`.
    pub fn is_acknowledged(&self, end: u32) -> bool {
        self.acknowledged.wrapping_sub(end).cast_signed() >= 0
    }

    /// Whether the peer has acknowledged every eager message.
    pub fn are_messages_acknowledged(&self) -> bool {
        self.is_acknowledged(if self.quiet.end == self.next { self.quiet.start } else { self.next })
    }

    /// Keeps the peer's fragments off the fast path, or lets them on it again.
    pub fn screen(&mut self, is_screened: bool) {
        self.is_screened = is_screened;
        self.is_simple = !is_screened && self.early.is_empty() && self.doubt.is_none();
    }

    /// Notes that the peer's lanes changed before it sent the fragment with this number. Word of an
    /// earlier change may come later.
    pub fn begin_doubt(&mut self, number: u32) {
        let later = self.doubt.filter(|known| known.wrapping_sub(number).cast_signed() > 0);
        (self.doubt, self.is_simple) = (later.or(Some(number)), false);
    }

    /// Whether a message with this number would show a lane that is in doubt.
    pub fn would_end_doubt(&self, number: u32) -> bool {
        self.doubt.is_some_and(|from| number.wrapping_sub(from).cast_signed() >= 0)
    }

    pub fn end_doubt(&mut self) {
        self.doubt = None;
        self.screen(self.is_screened);
    }

    /// Whether so much is unacknowledged that it is worth a fragment of its own.
    pub fn is_overdue(&self) -> bool {
        self.expected().wrapping_sub(self.reported) >= OVERDUE
    }

    /// Makes an acknowledgement overdue, as the peer has asked for one.
    pub fn make_overdue(&mut self) {
        self.reported = self.expected().wrapping_sub(OVERDUE);
    }

    /// Whether `number` is due, and no fragment waits behind it.
    #[inline(always)]
    pub fn is_simply_next(&self, number: u32) -> bool {
        number == self.expected() && self.is_simple
    }

    /// Judges an arrival. On a single lane nothing can overtake, so a gap is a loss.
    pub fn turn_of(&self, number: u32, has_one_lane: bool) -> Result<Turn, Violation> {
        match number.wrapping_sub(self.expected()) {
            0 => Ok(Turn::Now),
            ahead if ahead > u32::MAX / 2 || self.early.contains_key(&number) => Ok(Turn::Past),
            ahead if has_one_lane || ahead > MAX_EARLY => {
                Err(Violation("a fragment out of order, so an earlier one was lost"))
            }
            _ => Ok(Turn::Later),
        }
    }

    pub fn keep(&mut self, fragment: Early) -> Result<(), Violation> {
        self.early_bytes += fragment.size();
        if self.early_bytes > MAX_EARLY_BYTES {
            return Err(Violation("too much ahead of a missing fragment"));
        }
        self.early.insert(fragment.prefix.sequence, fragment);
        self.is_simple = false;
        Ok(())
    }

    /// The fragment that is due, if it arrived early.
    #[inline]
    pub fn take_due(&mut self) -> Option<Early> {
        if self.early.is_empty() {
            return None;
        }
        let due = self.early.remove(&self.expected())?;
        self.early_bytes -= due.size();
        self.screen(self.is_screened);
        Some(due)
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.expected += 1;
    }
}
