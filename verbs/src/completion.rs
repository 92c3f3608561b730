//! Completions: what became of a work request.
//!
//! A [`Completion`] has the layout of `ibv_wc` and only integer fields, so rdma-core fills the
//! caller's batch directly, and a field is decoded only if it is asked for.

use std::fmt;

use crate::QpNumber;

/// Which completions notify an armed queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wake {
    /// Any.
    Always,
    /// Failures, and receives of what was sent with [`SOLICITED`](crate::SendFlags::SOLICITED).
    /// A device that cannot tell these from others, such as MANA, notifies of any.
    Solicited,
}

/// The outcome of one work request.
///
/// After a failure only [`id`](Self::id), [`status`](Self::status), [`qp`](Self::qp) and
/// [`vendor_error`](Self::vendor_error) mean anything, so the id must tell a send from a receive.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Completion {
    pub(crate) id: u64,
    pub(crate) status: u32,
    pub(crate) opcode: u32,
    pub(crate) vendor_error: u32,
    pub(crate) len: u32,
    /// In network byte order.
    pub(crate) immediate: u32,
    pub(crate) qp: QpNumber,
    _source_qp: u32,
    pub(crate) flags: u32,
    _datagram_source: [u16; 3],
}

impl Completion {
    pub(crate) const WITH_IMMEDIATE: u32 = 1 << 1;

    /// For providers: a request that succeeded.
    pub fn success(
        id: u64,
        qp: QpNumber,
        opcode: Opcode,
        len: u32,
        immediate: Option<u32>,
    ) -> Self {
        let flags = if immediate.is_some() { Self::WITH_IMMEDIATE } else { 0 };
        let immediate = immediate.unwrap_or(0).to_be();
        Self { id, qp, opcode: opcode as u32, len, immediate, flags, ..Self::default() }
    }

    /// For providers: a request that failed.
    pub fn failure(id: u64, qp: QpNumber, status: Status) -> Self {
        Self { id, qp, status: status as u32, opcode: Opcode::Other as u32, ..Self::default() }
    }

    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether the status is [`Status::Success`], in one comparison.
    #[inline]
    pub fn succeeded(&self) -> bool {
        self.status == Status::Success as u32
    }

    /// How the request ended. After any failure its queue pair is in the error state.
    pub fn status(&self) -> Status {
        Status::KNOWN
            .into_iter()
            .find(|&known| known as u32 == self.status)
            .unwrap_or(Status::Other)
    }

    /// What kind of request it was.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        match self.opcode {
            0 => Opcode::Send,
            1 => Opcode::Write,
            2 => Opcode::Read,
            3 => Opcode::CompareSwap,
            4 => Opcode::FetchAdd,
            128 => Opcode::Receive,
            129 => Opcode::ReceiveWrite,
            _ => Opcode::Other,
        }
    }

    /// The bytes that arrived. Devices leave it undefined for sends and writes.
    #[inline]
    pub fn byte_len(&self) -> u32 {
        self.len
    }

    /// The local queue pair.
    #[inline]
    pub fn qp(&self) -> QpNumber {
        self.qp
    }

    /// The immediate value that came with a received message or write.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.flags & Self::WITH_IMMEDIATE != 0).then_some(u32::from_be(self.immediate))
    }

    /// The device's own code for a failure, which its vendor will ask for.
    pub fn vendor_error(&self) -> u32 {
        self.vendor_error
    }
}

/// The kind of request that completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)] // As `ibv_wc_opcode`.
#[non_exhaustive]
pub enum Opcode {
    /// A send.
    Send = 0,
    /// An RDMA write.
    Write = 1,
    /// An RDMA read.
    Read = 2,
    /// A compare-and-swap.
    CompareSwap = 3,
    /// A fetch-and-add.
    FetchAdd = 4,
    /// A receive that holds a message.
    Receive = 128,
    /// A receive used up by a peer's write with an immediate value. Its buffer is untouched.
    ReceiveWrite = 129,
    /// None of these.
    Other = 255,
}

/// How a work request ended. It displays with its likely cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)] // As `ibv_wc_status`.
#[expect(missing_docs, reason = "`likely_cause` describes each")]
#[non_exhaustive]
pub enum Status {
    Success = 0,
    LocalLength = 1,
    LocalOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    BadResponse = 7,
    LocalAccess = 8,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
    RemoteAborted = 16,
    Fatal = 19,
    ResponseTimeout = 20,
    Other = 21,
}

impl Status {
    const KNOWN: [Self; 15] = [
        Self::Success,
        Self::LocalLength,
        Self::LocalOperation,
        Self::LocalProtection,
        Self::Flushed,
        Self::BadResponse,
        Self::LocalAccess,
        Self::RemoteInvalidRequest,
        Self::RemoteAccess,
        Self::RemoteOperation,
        Self::RetryExceeded,
        Self::RnrRetryExceeded,
        Self::RemoteAborted,
        Self::Fatal,
        Self::ResponseTimeout,
    ];

    /// What usually lies behind it.
    pub fn likely_cause(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Success => ("success", "nothing went wrong"),
            Self::LocalLength => (
                "local length error",
                "the message is longer than the receive buffer or the port's largest message",
            ),
            Self::LocalOperation => (
                "local operation error",
                "the device does not support the request, or on soft-RoCE a local key is bad",
            ),
            Self::LocalProtection => (
                "local protection error",
                "a buffer's region is gone, is in another protection domain, or lacks a right",
            ),
            Self::Flushed => (
                "flushed",
                "the queue pair had already failed or been stopped; see what came first",
            ),
            Self::BadResponse => ("bad response", "the peer's device broke the protocol"),
            Self::LocalAccess => {
                ("local access error", "the peer wrote outside a key's range or rights")
            }
            Self::RemoteInvalidRequest => (
                "remote invalid request",
                "the peer's receive buffer is too small, or its device does not serve the request",
            ),
            Self::RemoteAccess => (
                "remote access error",
                "the remote key is wrong or revoked, or the range or right is not covered by it",
            ),
            Self::RemoteOperation => {
                ("remote operation error", "the peer posted a receive buffer that it cannot use")
            }
            Self::RetryExceeded => (
                "retries exceeded",
                "the peer is gone, a link is down, or the GID, partition or MTU is wrong",
            ),
            Self::RnrRetryExceeded => ("receiver not ready", "the peer has posted no receive"),
            Self::RemoteAborted => ("remote abort", "the peer gave up the operation"),
            Self::Fatal => ("fatal error", "the device failed; see the kernel log"),
            Self::ResponseTimeout => ("response timeout", "the peer stopped answering"),
            Self::Other => ("general error", "the device did not say; see the kernel log"),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.words()) {
            (Self::Success, (name, _)) => f.write_str(name),
            (_, (name, cause)) => write!(f, "{name} (likely cause: {cause})"),
        }
    }
}
