//! The PML's wire format. Every fragment's header is a [`Prefix`] and then a body, whose fields
//! lie end to end in little-endian order.
//!
//! A message that fits one fragment has the shortest body, and its own code path: a tag, and the
//! user data if there is any. Every other kind is a [`Body`].

use byway_btl::MAX_HEADER;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::SiteWords;
use crate::types::{Context, KeyId, MAX_LANES, OpId, Peer, Status, Tag, Violation};

pub const GARBLED: Violation = Violation("a header that makes no sense");

/// The epoch of each of a channel's lanes, by the lane's number. Failover gives them their meaning.
pub type Epochs = [u32; MAX_LANES];

/// The start of every header.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Prefix {
    /// The kind in the low byte, and above it the context of the message that the fragment opens.
    pub kind_and_context: u32,
    /// All the credit that the sender has ever given back, wrapping.
    pub released: u32,
    /// This fragment's place among all that go to this peer, on any rail.
    pub sequence: u32,
    /// The sequence number that the sender expects next.
    pub acknowledged: u32,
}

impl Prefix {
    #[inline(always)]
    fn kind(&self) -> u8 {
        self.kind_and_context as u8
    }

    #[inline(always)]
    pub fn context(&self) -> Context {
        Context(self.kind_and_context >> 8)
    }

    #[inline(always)]
    fn with(self, kind: u8, Context(context): Context) -> Self {
        Self { kind_and_context: context << 8 | u32::from(kind), ..self }
    }
}

/// The kind of an [`Eager`] header.
const EAGER: u8 = 1;

/// The header of a whole message in one fragment. It ends before `data` if the message has none.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Eager {
    pub prefix: Prefix,
    pub tag: Tag,
    pub data: u64,
}

impl Eager {
    #[inline(always)]
    pub fn new(prefix: Prefix, context: Context, tag: Tag, data: Option<u64>) -> Self {
        Self { prefix: prefix.with(EAGER, context), tag, data: data.unwrap_or(0) }
    }

    #[inline(always)]
    pub fn as_header(&self, has_data: bool) -> &[u8] {
        &self.as_bytes()[..size_of::<Self>() - if has_data { 0 } else { size_of::<u64>() }]
    }

    #[inline(always)]
    pub fn parse(header: &[u8]) -> Option<(Prefix, Tag, Option<u64>)> {
        let (prefix, rest) = Prefix::read_from_prefix(header).ok()?;
        let (tag, rest) = Tag::read_from_prefix(rest).ok()?;
        (prefix.kind() == EAGER).then(|| (prefix, tag, u64::read_from_bytes(rest).ok()))
    }
}

/// The envelope of a message that takes more than one fragment.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Label {
    pub tag: Tag,
    pub len: usize,
    pub data: u64,
    pub has_data: u64,
}

impl Label {
    pub fn of(status: &Status) -> Self {
        let (data, has_data) = (status.data.unwrap_or(0), status.data.is_some().into());
        Self { tag: status.tag, len: status.len, data, has_data }
    }

    pub fn status(&self, source: Peer) -> Status {
        let data = (self.has_data != 0).then_some(self.data);
        Status { source, tag: self.tag, len: self.len, data }
    }
}

/// How directly a peer can reach the buffer of a rendezvous.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Only through fragments.
    Packed,
    Contiguous,
    /// It is contiguous, and lies in a file that a local peer can map.
    Mappable,
    /// It is a GPU's, and its sender can put it whatever its layout.
    OnGpu,
}

impl From<u8> for Reach {
    fn from(byte: u8) -> Self {
        let direct = [Self::Contiguous, Self::Mappable, Self::OnGpu];
        direct.into_iter().find(|&reach| reach as u8 == byte).unwrap_or(Self::Packed)
    }
}

/// An operation of an accumulate and the type that it works on, as they cross the wire.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReductionWords {
    pub kind: u8,
    pub code: u8,
    pub scalar: [u8; 8],
}

/// The bytes that one end of a lane has moved by itself: by RDMA, and through a mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Moved {
    pub put: u64,
    pub got: u64,
    pub stored: u64,
    pub loaded: u64,
}

pub fn is_report(header: &[u8]) -> bool {
    header.first() == Some(&(Kind::Report as u8))
}

/// An encoded header.
pub struct Header {
    bytes: [u8; MAX_HEADER],
    len: usize,
}

impl Header {
    #[inline]
    fn push(&mut self, field: &(impl IntoBytes + Immutable)) {
        let end = self.len + size_of_val(field);
        self.bytes[self.len..end].copy_from_slice(field.as_bytes());
        self.len = end;
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

macro_rules! bodies {
    ($($(#[$doc:meta])* $kind:literal => $name:ident { $($field:ident: $type:ty),* })*) => {
        /// The first byte of a header that has each [`Body`].
        enum Kind {
            $($name = $kind,)*
        }

        /// The body of any header but an eager one.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Body {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl Body {
            /// Makes a header of this body and `prefix`, whose kind and context it sets.
            #[inline(always)]
            pub fn encode(&self, prefix: Prefix, context: Context) -> Header {
                let mut header = Header { bytes: [0; MAX_HEADER], len: 0 };
                match self {
                    $(Self::$name { $($field),* } => {
                        header.push(&prefix.with(Kind::$name as u8, context));
                        $(header.push($field);)*
                    })*
                }
                header
            }

            /// Reads a header, which must be exactly as long as its kind.
            #[inline]
            pub fn decode(header: &[u8]) -> Option<(Prefix, Self)> {
                let (prefix, rest) = Prefix::read_from_prefix(header).ok()?;
                match prefix.kind() {
                    $($kind => {
                        $(let ($field, rest) = <$type>::read_from_prefix(rest).ok()?;)*
                        rest.is_empty().then_some((prefix, Self::$name { $($field),* }))
                    })*
                    _ => None,
                }
            }
        }
    };
}

bodies! {
    /// Opens an eager message of several fragments, and carries its first bytes.
    2 => First { label: Label }
    /// The next bytes of the message that `First` or `Confirm` opened.
    3 => More {}
    /// As `First`, and asks for a `Fin` once the message is whole.
    4 => Confirm { label: Label, send: OpId }
    /// Ready to send: opens a rendezvous. The payload is the segments from which the receiver may
    /// get. `reach` is a [`Reach`]. A send that `is_tentative` has no segments, and may be withdrawn
    /// even after a match. If it `has_keys`, the receiver can ask for its segments then.
    5 => Rts { label: Label, send: OpId, reach: u8, is_tentative: u8, has_keys: u8 }
    /// Clear to send: asks for a range of a message, for a buffer that starts at offset `base` of
    /// it. The receiver wants `total` bytes in all. The payload is the segments to put the range to.
    6 => Cts { send: OpId, receive: OpId, offset: usize, len: usize, base: usize, total: usize }
    /// Says that a tentative send has matched a receive of `total` bytes, and asks for its `Keys`.
    7 => Matched { send: OpId, receive: OpId, total: usize }
    /// Answers `Matched`. The payload is the segments from which the receiver may get.
    8 => Keys { receive: OpId }
    /// Bytes for a receive, a get, or an accumulate that fetches.
    9 => Data { op: OpId, offset: usize }
    /// Says that this many bytes of a receive have been put, and are visible.
    10 => Written { op: OpId, len: usize }
    /// Says that the receiver is done with a send.
    11 => Fin { send: OpId }
    /// Takes an RTS back if no receive has matched it. One that `is_final` does so in any case, and
    /// follows the last of the send's data.
    12 => Withdraw { send: OpId, is_final: u8 }
    /// Ends a send that was withdrawn before any match.
    13 => Withdrawn { send: OpId }
    /// Carries only the credit and the acknowledgement in its prefix.
    14 => Ack {}
    /// Asks for an `Ack`, so that the copies in the retransmit queue can be freed.
    15 => AckRequest {}
    /// The last fragment of a connection. The peer answers with its own.
    16 => Goodbye {}
    /// The epochs of the sender's lanes. This alone has no place in the sequence.
    17 => Epochs { epochs: Epochs }
    /// Asks to use a key. The payload is the digest of its packed bytes, if the origin has those.
    18 => Attach { op: OpId, key: KeyId }
    /// Answers an `Attach`. The payload is the packed key, or nothing if it is refused.
    19 => Attached { op: OpId }
    /// Ends an attachment, all of whose operations are complete.
    20 => Detach { key: KeyId }
    /// Asks the origin to detach.
    21 => Revoke { key: KeyId }
    /// Packed bytes for a site in a window, from `position` on.
    22 => Put { site: SiteWords, position: usize }
    /// Asks for `len` packed bytes of a site, from `position` on, as `Data`.
    23 => Get { site: SiteWords, position: usize, len: usize, op: OpId }
    /// Packed elements to combine with a site's. If it `is_fetching`, the old ones go to `op`.
    24 => Accumulate {
        site: SiteWords,
        position: usize,
        reduction: ReductionWords,
        op: OpId,
        is_fetching: u8
    }
    /// Gives back the credit of accumulates that have been applied.
    25 => Applied { cost: usize }
    /// Asks for a `Reply` once every earlier `Put` and `Accumulate` is applied.
    26 => Flush { op: OpId }
    /// Asks for a `Reply` once the origin holds a window's lock.
    27 => Lock { key: KeyId, op: OpId, kind: u8 }
    /// Gives up the lock that `op` asked for, whether or not it has been granted.
    28 => Unlock { key: KeyId, op: OpId }
    /// Answers a `Flush` or a `Lock`, or says that a `PutPages` or a `CopyPages` is done.
    29 => Reply { op: OpId }
    /// Asks for a batch of pages, as `Data`. The site has a page's layout, and the payload is the runs.
    30 => GetPages { site: SiteWords, position: usize, len: usize, op: OpId }
    /// The same, for a batch that the origin will send once there is `Room`.
    31 => PutPages { site: SiteWords, position: usize, len: usize, op: OpId }
    /// Answers a `PutPages` with the operation to which its `Data` goes.
    32 => Room { op: OpId, sink: OpId }
    /// Answers `Room` for a batch that has been aborted. No `Data` and no `Reply` follow.
    33 => Skip { sink: OpId }
    /// Asks the owner to move a batch by its own RDMA. The payload has both ends' runs.
    34 => CopyPages { site: SiteWords, position: usize, len: usize, op: OpId, is_read: u8 }
    /// Answers a `CopyPages` that the owner could not do.
    35 => Declined { op: OpId }
    /// Says that the group with this key is closed from a call on. The fault may name the member of a rank.
    36 => Notice { group: u64, call: u64, rank: u32, fault: u8 }
    /// As `Attach`, for whichever key to the same window as `key` covers this offset.
    37 => AttachCovering { op: OpId, key: KeyId, offset: usize }
    /// For telemetry, the bytes since the last report: of the sender's accesses to the receiver's
    /// windows, and those that it has `moved` on the lane to this `rail` of the receiver's.
    40 => Report { read: u64, written: u64, accumulated: u64, moved: Moved, rail: u8 }
}

impl Body {
    /// Whether the fragment names its own destination, and so need not wait for earlier ones.
    pub fn is_placed(&self) -> bool {
        matches!(self, Self::Data { .. } | Self::Put { .. })
    }
}
