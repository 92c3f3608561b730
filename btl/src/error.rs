//! What can go wrong below the PML.

use std::io;
use std::net::SocketAddr;

use byway_process::explained;

/// Why a BTL could not do something.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A system call failed.
    #[error("cannot {action}: {}", explained(cause))]
    System {
        /// What was attempted, as a verb phrase.
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
    /// A port cannot be opened.
    #[error("cannot listen on {at}: {}", explained(cause))]
    Listen {
        /// Where.
        at: SocketAddr,
        /// What the system said.
        cause: io::Error,
    },
    /// This rail does not lead to the peer.
    #[error("{0}")]
    Unreachable(String),
    /// [`Btl::connect`](crate::Btl::connect) was held up by a peer's address that did not resolve.
    /// Another try may work, or may be held up as long.
    #[error("{0}")]
    TimedOut(String),
    /// The BTL, or this link of it, lacks the operation. The caller should emulate it.
    #[error("{0} is not available on this link")]
    Unsupported(&'static str),
    /// The peer sent something that the BTL's protocol does not allow.
    #[error("the peer sent {0}")]
    Malformed(&'static str),
    /// The peer closed its end of the link.
    #[error("the peer closed the link (likely cause: it has died, or given the link up)")]
    Closed,
    /// A segment is not as long as this BTL's segment struct.
    #[error("a segment of {found} bytes was given to a transport whose segments have {expected}")]
    SegmentLength {
        /// The length given.
        found: usize,
        /// The length that the BTL declares.
        expected: usize,
    },
    /// A range does not lie within its segment.
    #[error("{len} bytes at offset {offset} do not fit a segment of {size}")]
    OutsideSegment {
        /// Where the range starts.
        offset: u64,
        /// Its length.
        len: usize,
        /// The segment's length.
        size: u64,
    },
    /// A device failed or refused. Its error names the device and the remedy.
    #[error(transparent)]
    Device(Box<dyn std::error::Error + Send + Sync>),
}

/// Names the action behind a failed system call.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }
}
