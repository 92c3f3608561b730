//! How an operation can fail, and the news of peers that come and go.

use std::sync::Arc;

use byway_btl::LayoutError;
use byway_btl::control::AddressError;

use super::{MAX_OUTSTANDING, Peer, Rights, Status};

/// The result of an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer was never added to this endpoint, was removed, or was a client that has left.
    #[error("{0} is not known to this endpoint: it was never added, was removed, or has left")]
    UnknownPeer(Peer),
    /// The group has no such rank.
    #[error("there is no rank {rank} in a group of {size}")]
    UnknownRank {
        /// The rank asked for.
        rank: u32,
        /// The ranks that there are.
        size: u32,
    },
    /// No connection could be made.
    #[error("cannot connect to {peer}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// To whom.
        peer: Peer,
        /// Why not.
        cause: Arc<str>,
    },
    /// The connection broke, or was cut.
    #[error("lost {peer}: {cause}")]
    #[non_exhaustive]
    PeerLost {
        /// To whom.
        peer: Peer,
        /// How.
        cause: Arc<str>,
    },
    /// The connection was closed in good order, by either end.
    #[error("{0} has disconnected")]
    PeerLeft(Peer),
    /// The message was longer than its buffer, which now holds the message's start.
    #[error("a message of {} bytes from {} was cut to fit {capacity}", status.len, status.source)]
    Truncated {
        /// The whole message.
        status: Status,
        /// The bytes that were kept.
        capacity: usize,
    },
    /// The send of an exchange failed, but its receive had taken a message.
    #[error("{cause}; the message from {} was received all the same", status.source)]
    OnlyReceived {
        /// That message, which is in the buffer as far as it fits.
        status: Status,
        /// Why the send failed.
        cause: Arc<Error>,
    },
    /// The deadline passed.
    #[error("the deadline passed")]
    TimedOut,
    /// The operation was cancelled before it had any effect.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The paged transfer was aborted. Any of its pages may have moved, and none is touched again.
    #[error("the transfer was aborted")]
    Aborted,
    /// The paged transfer timed out, and its owner has stopped answering in the middle of it. Its pages may
    /// still change at either end, until a flush of that peer has returned.
    #[error(
        "the transfer timed out and {0} does not answer, \
         so its pages may still change until that peer is flushed"
    )]
    InDoubt(Peer),
    /// A page's index is negative, or so large that no window could hold the page.
    #[error("there can be no page {index}")]
    BadPage {
        /// The index, which may be of any integer type.
        index: Arc<str>,
    },
    /// A paged transfer would write one page twice. No byte was touched.
    #[error("page {index} is listed twice among those to be written")]
    RepeatedPage {
        /// The page.
        index: usize,
    },
    /// The sender took its message back, at its deadline or by cancelling it, after this receive had
    /// matched it. The buffer may hold some of its bytes. Later messages are unharmed.
    #[error("{0} withdrew its message before all of it had arrived")]
    Withdrawn(Peer),
    /// The endpoint has been closed.
    #[error("the endpoint is closed")]
    Closed,
    /// The endpoint, or what came from it, belongs to a process of which this one is a fork.
    #[error("the endpoint belongs to the process that forked this one; open another here")]
    Forked,
    /// Too many operations wait for one peer, or too many bytes of sends that nobody waits for. Nothing was started.
    #[error(
        "{MAX_OUTSTANDING} operations, or 1 GiB of dropped sends, already wait for {0}, which is \
         the limit; it must receive some before more can start"
    )]
    Backlog(Peer),
    /// An active message named a handler that does not exist. It was discarded.
    #[error("{} called handler {}, which does not exist", .0.source, .0.tag.0)]
    NoHandler(Status),
    /// The range does not lie within the window. No byte was touched.
    #[error("{len} bytes at offset {offset} do not fit a window of {size}")]
    OutsideWindow {
        /// Where the range starts.
        offset: usize,
        /// Its length.
        len: usize,
        /// The window's length.
        size: usize,
    },
    /// The key does not give the right that the operation needs. No byte was touched.
    #[error("the window key does not give the {} right", .0.name())]
    Forbidden(Rights),
    /// An atomic or an accumulate does not fall on whole elements. No byte was touched.
    #[error("offsets, blocks and strides in the window must be multiples of {element} bytes")]
    Misaligned {
        /// The bytes in an element.
        element: usize,
    },
    /// The two sides of a one-sided operation differ in length. No byte was touched.
    #[error("the origin's buffer holds {origin} bytes, and its place in the window {target}")]
    LengthMismatch {
        /// The bytes in the origin's buffer.
        origin: usize,
        /// The bytes in the target's layout.
        target: usize,
    },
    /// The bytes are not a key that is in force.
    #[error("the window key is not valid: {0}")]
    BadKey(&'static str),
    /// The window's owner has revoked the key, or closed the window.
    #[error("{0} has revoked the window key")]
    Revoked(Peer),
    /// The link failed under an atomic by the window's NIC. The peer is still connected.
    #[error(
        "the link to {0} failed during an atomic by its NIC; \
         it was applied once or not at all, and there is no telling which"
    )]
    Uncertain(Peer),
    /// A layout does not suit its buffer.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// The arguments do not fit together.
    #[error("{0}")]
    Misuse(&'static str),
    /// An endpoint could not be opened, a service reached, or a job joined. This is the text of a
    /// `StartError`, so that one type of error can serve a whole program.
    #[error("{0}")]
    Start(Arc<str>),
    /// The bytes are not an address.
    #[error(transparent)]
    Address(#[from] AddressError),
    /// The system or a device refused something.
    #[error("{0}")]
    System(Arc<str>),
}

pub const NOT_THROUGH_NIC: Error = Error::Misuse(
    "the window's atomics are its NIC's, and this endpoint has no link through that NIC",
);

impl Error {
    /// The peer, if the error is that it is gone or cannot be reached.
    ///
    /// One departure gives different errors. What was pending gets [`PeerLost`](Self::PeerLost) or
    /// [`PeerLeft`](Self::PeerLeft). A client that was never added is then forgotten, so later calls get
    /// [`UnknownPeer`](Self::UnknownPeer).
    pub fn gone_peer(&self) -> Option<Peer> {
        match self {
            Self::UnknownPeer(peer)
            | Self::PeerLeft(peer)
            | Self::PeerLost { peer, .. }
            | Self::Unreachable { peer, .. } => Some(*peer),
            Self::OnlyReceived { cause, .. } => cause.gone_peer(),
            _ => None,
        }
    }

    /// Whether a connection has broken, or could not be made.
    pub(crate) fn is_loss(&self) -> bool {
        matches!(self, Self::PeerLost { .. } | Self::Unreachable { .. })
    }
}

impl From<byway_btl::Error> for Error {
    fn from(error: byway_btl::Error) -> Self {
        Self::System(error.to_string().into())
    }
}

/// What a peer did that the protocol forbids, as the end of "it sent ...". It costs the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

/// A change in who is connected.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A peer has connected, or answered our call. It need never have been added.
    Joined(Peer),
    /// Its connection has ended, for this reason. Its messages that had arrived can still be read.
    Left(Peer, Error),
    /// The unread messages of this peer, which had left and was never added, have been discarded to
    /// keep within the limit on such messages.
    Discarded(Peer),
    /// This many events went unread for too long, and were dropped.
    Missed(u64),
}
