//! The PML's wire format. Every fragment's header is a [`Prefix`] and then a body, whose fields
//! lie end to end in little-endian order.
//!
//! A message that fits one fragment has the shortest body, and its own code path: a tag, and the
//! user data if there is any. Every other kind is a [`Body`].

use byway_btl::MAX_HEADER;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::bml::Epochs;
use crate::window::{ReductionWords, SiteWords};
use crate::{KeyId, Peer, RequestId, Status, Tag};

/// The start of every header.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Prefix {
    pub kind: u8,
    /// Of the message that this fragment opens, if it opens one.
    pub context: u8,
    pub reserved: u16,
    /// All the credit that the sender has ever given back, wrapping.
    pub released: u32,
    /// This fragment's place among all that go to this peer, on any rail.
    pub sequence: u32,
    /// The sequence number that the sender expects next.
    pub acknowledged: u32,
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
    pub fn new(prefix: Prefix, tag: Tag, data: Option<u64>) -> Self {
        Self { prefix: Prefix { kind: EAGER, ..prefix }, tag, data: data.unwrap_or(0) }
    }

    #[inline(always)]
    pub fn as_header(&self, has_data: bool) -> &[u8] {
        &self.as_bytes()[..size_of::<Self>() - if has_data { 0 } else { size_of::<u64>() }]
    }

    #[inline(always)]
    pub fn parse(header: &[u8]) -> Option<(Prefix, Tag, Option<u64>)> {
        let (prefix, rest) = Prefix::read_from_prefix(header).ok()?;
        let (tag, rest) = Tag::read_from_prefix(rest).ok()?;
        (prefix.kind == EAGER).then(|| (prefix, tag, u64::read_from_bytes(rest).ok()))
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
        /// The body of any header but an eager one.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Body {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl Body {
            /// Makes a header of this body and `prefix`, whose kind it sets.
            #[inline(always)]
            pub fn encode(&self, prefix: Prefix) -> Header {
                let mut header = Header { bytes: [0; MAX_HEADER], len: 0 };
                match self {
                    $(Self::$name { $($field),* } => {
                        header.push(&Prefix { kind: $kind, ..prefix });
                        $(header.push($field);)*
                    })*
                }
                header
            }

            /// Reads a header, which must be exactly as long as its kind.
            #[inline]
            pub fn decode(header: &[u8]) -> Option<(Prefix, Self)> {
                let (prefix, rest) = Prefix::read_from_prefix(header).ok()?;
                match prefix.kind {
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
    /// The next bytes of the message that `First` opened.
    3 => More {}
    /// Opens a rendezvous. The payload is the segments from which the receiver may get. The
    /// data's `reach` is 0 if it must be packed, 1 if it is contiguous, and 2 if it can be mapped.
    4 => Announce { label: Label, send: RequestId, reach: u8 }
    /// Asks for a range of an announced message, for a buffer that starts at offset `base` of it.
    /// The payload is the segments to which it may be put.
    5 => Clear { send: RequestId, receive: RequestId, offset: usize, len: usize, base: usize }
    /// Bytes for a receive or a get.
    6 => Data { request: RequestId, offset: usize }
    /// This many bytes of a receive have been put, and are visible.
    7 => Written { request: RequestId, len: usize }
    /// The peer is done with a send, has carried out a flush, or answers a `Lock`.
    8 => Finished { request: RequestId }
    /// Takes an announcement back, if no receive has matched it.
    9 => Withdraw { send: RequestId }
    /// Agrees to a `Withdraw`.
    10 => Withdrawn { send: RequestId }
    /// Only the prefix matters: credit and acknowledgement.
    11 => Ack {}
    /// The last fragment of a connection. The peer answers by hanging up.
    12 => Goodbye {}
    /// Asks to use a key, whose packed bytes have this digest.
    13 => Attach { request: RequestId, key: KeyId, digest: [u8; 16] }
    /// Answers an `Attach`.
    14 => Attached { request: RequestId, is_granted: u8 }
    /// Ends an attachment, all of whose operations are complete.
    15 => Detach { key: KeyId }
    /// Asks the peer to detach.
    16 => Revoke { key: KeyId }
    /// Packed bytes for a site in a window, from `position` on.
    17 => Put { site: SiteWords, position: usize }
    /// Asks for `len` packed bytes of a site, from `position` on, as `Data`.
    18 => Get { site: SiteWords, position: usize, len: usize, request: RequestId }
    /// Asks for a `Finished` once every earlier `Put` and `Accumulate` is applied.
    19 => Flush { request: RequestId }
    /// Packed elements to combine with a site's, whose old values may be wanted as `Fetched`.
    20 => Accumulate {
        site: SiteWords,
        position: usize,
        reduction: ReductionWords,
        reply: RequestId,
        is_fetching: u8
    }
    /// Old values for a fetching accumulate.
    21 => Fetched { request: RequestId, offset: usize }
    /// Asks for a `Finished` once the peer holds a window's lock.
    22 => Lock { key: KeyId, request: RequestId, is_exclusive: u8 }
    /// Gives up the lock that `request` asked for, whether or not it has been granted.
    23 => Unlock { key: KeyId, request: RequestId }
    /// As `First`, and asks for a `Finished` once the message is whole.
    24 => Confirm { label: Label, send: RequestId }
    /// Asks to use a key, of which only the id is known.
    25 => Find { request: RequestId, key: KeyId }
    /// Answers a `Find`. The payload is the packed key, or nothing if there is none.
    26 => Found { request: RequestId }
    /// Asks for an acknowledgement, so that copies can be freed.
    27 => Ask {}
    /// The epochs of the sender's lanes. This alone has no place in the sequence.
    28 => Epochs { epochs: Epochs }
}

impl Body {
    /// Whether the fragment names its own destination, and so need not wait for earlier ones.
    pub fn is_placed(&self) -> bool {
        matches!(self, Self::Data { .. } | Self::Put { .. })
    }
}
