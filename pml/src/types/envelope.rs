//! What is written on a message, and what a receive looks for.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Peer;

/// A label by which a receive picks out a message. All 64 bits are the user's.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(transparent)]
pub struct Tag(pub u64);

/// A space of messages. No receive in one ever matches a message in another. It has 24 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(pub(crate) u32);

impl Context {
    /// Tagged messages.
    pub const USER: Self = Self(0);
    /// The steps of collectives. No other crate can name it, so none can forge a fence.
    pub(crate) const COLLECTIVE: Self = Self(1);
    /// Active messages, whose tag names a handler.
    pub const ACTIVE: Self = Self(2);
    /// libfabric's messages that have no tag.
    pub const UNTAGGED: Self = Self(3);
    /// libfabric's notice to a window's owner that a write has landed.
    pub const NOTICE: Self = Self(4);
    /// The messages by which survivors agree on a smaller group.
    pub(crate) const AGREEMENT: Self = Self(5);
    /// Where a receiver keeps the messages of a peer that it is slowing down. No header can name it.
    pub(crate) const HELD: Self = Self(1 << 24);

    /// One of the 2²³ contexts that a binding may share out among its communicators, by the low bits of `number`.
    pub fn of_communicator(number: u32) -> Self {
        Self(1 << 23 | number & ((1 << 23) - 1))
    }

    /// Moves an envelope to this context.
    pub fn envelope(self, envelope: Envelope) -> Envelope {
        Envelope { context: self, ..envelope }
    }

    /// Moves a pattern to this context.
    pub fn pattern(self, pattern: Pattern) -> Pattern {
        Pattern { context: self, ..pattern }
    }
}

/// How far a message must have come for its send to be complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// Out of the sender's buffer.
    Sent,
    /// Into the receiver's engine.
    Delivered,
    /// Into a receive.
    Matched,
}

/// Where a message goes, and what it says besides its bytes. `(peer, tag)` converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) peer: Peer,
    pub(crate) tag: Tag,
    pub(crate) data: Option<u64>,
    pub(crate) context: Context,
    pub(crate) until: Until,
}

impl Envelope {
    /// A plain message.
    #[inline]
    pub fn new(peer: Peer, tag: Tag) -> Self {
        Self { peer, tag, data: None, context: Context::USER, until: Until::Sent }
    }

    /// Adds 64 bits that the receiver finds in its [`Status`]. They play no part in matching.
    #[inline]
    pub fn with_data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Makes the send complete only when a receive has taken the message.
    #[inline]
    pub fn synchronous(self) -> Self {
        Self { until: Until::Matched, ..self }
    }

    /// Makes the send complete only when the whole message is at the peer, received or not.
    #[inline]
    pub fn confirmed(self) -> Self {
        Self {
            until: if self.until == Until::Sent { Until::Delivered } else { self.until },
            ..self
        }
    }

    /// The status that a send of `len` bytes in this envelope reports.
    #[inline]
    pub fn status(&self, len: usize) -> Status {
        Status { source: self.peer, tag: self.tag, len, data: self.data }
    }
}

impl From<(Peer, Tag)> for Envelope {
    #[inline]
    fn from((peer, tag): (Peer, Tag)) -> Self {
        Self::new(peer, tag)
    }
}

/// The messages that a receive accepts. `(peer, tag)` converts into one, as do a [`Tag`] from any
/// source and a [`Peer`] with any tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// [`Peer::ANY`] for any.
    pub(crate) source: Peer,
    /// Zero in the ignored bits.
    pub(crate) tag: Tag,
    pub(crate) ignore: u64,
    pub(crate) context: Context,
}

impl Pattern {
    /// Any message from anyone.
    pub const ANY: Self =
        Self { source: Peer::ANY, tag: Tag(0), ignore: u64::MAX, context: Context::USER };

    /// Disregards the bits of the tag that are set in `mask`.
    #[inline]
    pub fn ignoring(self, mask: u64) -> Self {
        Self { tag: Tag(self.tag.0 & !mask), ignore: self.ignore | mask, ..self }
    }

    /// Whether this accepts a message whose own source, tag and context are `message`'s.
    #[inline(always)]
    pub(crate) fn accepts(&self, message: &Pattern) -> bool {
        self.tag.0 == message.tag.0 & !self.ignore
            && (self.source == message.source || self.source == Peer::ANY)
            && self.context == message.context
    }
}

impl From<(Peer, Tag)> for Pattern {
    #[inline]
    fn from((source, tag): (Peer, Tag)) -> Self {
        Self { source, tag, ignore: 0, context: Context::USER }
    }
}

impl From<Tag> for Pattern {
    #[inline]
    fn from(tag: Tag) -> Self {
        (Peer::ANY, tag).into()
    }
}

impl From<Peer> for Pattern {
    #[inline]
    fn from(source: Peer) -> Self {
        Self { source, ..Self::ANY }
    }
}

/// What an operation moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender of a received message. For any other operation, the peer that it addressed.
    pub source: Peer,
    /// The message's tag.
    pub tag: Tag,
    /// Its length in bytes.
    pub len: usize,
    /// Its user data, if it had any.
    pub data: Option<u64>,
}

impl Status {
    /// The one pattern that names this message's own source and tag, in `context`.
    #[inline(always)]
    pub(crate) fn key(&self, context: Context) -> Pattern {
        context.pattern((self.source, self.tag).into())
    }

    /// The status of an operation that has no envelope.
    #[inline]
    pub(crate) fn plain(source: Peer, len: usize) -> Self {
        Self { source, tag: Tag(0), len, data: None }
    }
}
