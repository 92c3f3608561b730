//! Reliable-connection queue pairs: made, connected once, used, and at last failed or aborted.
//!
//! A queue pair takes receives from the moment it exists, so buffers can be in place before the
//! peer learns its address.

use std::time::Duration;
use std::{fmt, io};

use crate::provider::QpParts;
use crate::{
    Access, CompletionQueue, Connection, Device, Error, Operation, PostError, ProtectionDomain,
    Provider, QpAddress, QpNumber, ReceiveCapacity, Refusal, Result, SendCapacity, SendChain,
    SendFlags, Sge, SharedReceiveQueue, receive, send,
};

/// Where a queue pair's receives are posted.
#[non_exhaustive]
pub enum Receives<'a, P: Provider> {
    /// On a queue of its own, of this size.
    Own(ReceiveCapacity),
    /// On a queue that it shares.
    Shared(&'a SharedReceiveQueue<P>),
}

/// What a queue pair is made from. It keeps these queues alive.
#[non_exhaustive]
pub struct QueuePairConfig<'a, P: Provider> {
    /// Where its sends, writes, reads and atomics complete.
    pub send_completions: &'a CompletionQueue<P>,
    /// Where its receives complete. It may be the same queue.
    pub receive_completions: &'a CompletionQueue<P>,
    /// The size of its send queue.
    pub send: SendCapacity,
    /// Where its receives come from.
    pub receives: Receives<'a, P>,
}

impl<'a, P: Provider> QueuePairConfig<'a, P> {
    /// With one completion queue for both sends and receives.
    pub fn new(
        completions: &'a CompletionQueue<P>,
        send: SendCapacity,
        receives: Receives<'a, P>,
    ) -> Self {
        Self { send_completions: completions, receive_completions: completions, send, receives }
    }
}

/// One end of a reliable connection.
///
/// Dropping it stops it at once. Completions that it has already queued may or may not remain.
pub struct QueuePair<P: Provider> {
    qp: P::Qp,
    send: SendCapacity,
    /// `None` with a shared receive queue.
    receive: Option<ReceiveCapacity>,
    connection: Option<Connection>,
    patience: Duration,
    address: QpAddress,
    device: Device<P>,
}

impl<P: Provider> QueuePair<P> {
    /// Makes an unconnected queue pair on the device's port.
    ///
    /// # Errors
    ///
    /// If a size is beyond the device, a queue is on another device, or memory cannot be pinned.
    pub fn new(domain: &ProtectionDomain<P>, config: &QueuePairConfig<'_, P>) -> Result<Self> {
        let device = domain.device();
        let limits = device.limits();
        device.require("a send queue's depth", config.send.depth, limits.queue_depth)?;
        device.require("a send's entries", config.send.entries, limits.send_entries)?;
        let (receive, shared) = match config.receives {
            Receives::Own(capacity) => {
                device.require("a receive queue's depth", capacity.depth, limits.queue_depth)?;
                device.require("a receive's entries", capacity.entries, limits.send_entries)?;
                (Some(capacity), None)
            }
            Receives::Shared(srq) => (None, Some(srq.handle())),
        };
        let mut parts = QpParts {
            send_completions: config.send_completions.handle(),
            receive_completions: config.receive_completions.handle(),
            send: SendCapacity { inline: config.send.inline.min(limits.inline), ..config.send },
            receive: receive.unwrap_or_default(),
            shared,
        };
        // The limit was found on the smallest queue pair, and a larger one may get less.
        let (mut qp, number, granted) = loop {
            match device.pin("create a queue pair", || P::create_qp(domain.handle(), &parts)) {
                Ok(created) => break created,
                Err(_) if parts.send.inline > 0 => parts.send.inline /= 2,
                Err(error) => return Err(error),
            }
        };
        P::bind(
            &mut qp,
            device.port(),
            (Access::all() - Access::RELAXED_ORDERING).for_device(limits.atomics),
        )
        .map_err(|cause| device.error("put a queue pair on its port", cause))?;
        Ok(Self {
            qp,
            send: SendCapacity { inline: granted.min(parts.send.inline), ..parts.send },
            receive,
            connection: None,
            patience: Duration::ZERO,
            address: QpAddress::new(number, device.port(), limits),
            device: device.clone(),
        })
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device<P> {
        &self.device
    }

    /// Its number, which its completions and events carry.
    #[inline]
    pub fn number(&self) -> QpNumber {
        self.address.number()
    }

    /// What its send queue takes.
    #[inline]
    pub fn capacity(&self) -> SendCapacity {
        self.send
    }

    /// What the peer passes to its own [`connect`](Self::connect).
    pub fn address(&self) -> QpAddress {
        self.address
    }

    /// What was agreed with the peer, once connected.
    #[inline]
    pub fn connection(&self) -> Option<Connection> {
        self.connection
    }

    /// Has [`connect`](Self::connect) lengthen the retry interval until the retries outlast
    /// `patience`, within the port's [limit](crate::PortSettings::max_retry_exponent).
    pub fn set_patience(&mut self, patience: Duration) {
        self.patience = patience;
    }

    /// Connects to the queue pair at `peer`. Whatever is sent before the peer has done the same is
    /// lost, and sent again only after a [retry interval](crate::PortSettings::retry_interval).
    ///
    /// # Errors
    ///
    /// If the address is malformed or cannot be reached from this port, or the queue pair is
    /// already connected or aborted. On a RoCE card, a peer that does not answer ARP holds the
    /// caller for 2 s and gives [`Error::TimedOut`], after which this may be called again.
    pub fn connect(&mut self, peer: &QpAddress) -> Result<Connection> {
        let (device, port) = (&self.device, &self.device.port().with_patience(self.patience));
        let refuse = |reason| Error::Peer { device: device.name().into(), reason };
        if self.connection.is_some() {
            return Err(refuse(format!("queue pair {} is already connected", self.number())));
        }
        let route = self.address.route(port, peer).map_err(refuse)?;
        P::connect(&mut self.qp, port, &route).map_err(|cause| match cause.kind() {
            // On RoCE the kernel looks up the route and the next hop's MAC address here.
            io::ErrorKind::TimedOut => Error::TimedOut {
                device: device.name().into(),
                peer: peer.gid(),
                gid: port.gid.clone(),
            },
            io::ErrorKind::NetworkUnreachable | io::ErrorKind::HostUnreachable => refuse(format!(
                "{} cannot be reached from GID {}: {cause}; check the route, or choose another GID",
                peer.gid(),
                port.gid
            )),
            _ => device.error("connect a queue pair", cause),
        })?;
        self.connection = Some(route.connection);
        Ok(route.connection)
    }

    /// Moves to the error state, for good. The peer can then reach no memory through it, and every
    /// unfinished request completes as [`Flushed`](crate::Status::Flushed).
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn abort(&mut self) -> Result<()> {
        P::abort(&mut self.qp).map_err(|cause| self.device.error("abort a queue pair", cause))
    }

    /// Posts one request, whose completion will carry `id`, and rings the doorbell.
    ///
    /// # Errors
    ///
    /// If the request does not fit the queue. Bad keys and ranges are reported by completions.
    #[inline(always)]
    pub fn post(
        &mut self,
        id: u64,
        flags: SendFlags,
        operation: Operation<'_, '_>,
    ) -> Result<(), Refusal> {
        if self.connection.is_none() {
            return Err(Refusal::NotConnected);
        }
        send::post(
            id,
            flags,
            operation,
            &self.send,
            #[inline(always)]
            |request| P::post_send(&mut self.qp, request),
        )
    }

    /// Posts a chain's requests with one doorbell. The chain is left empty, even by an error.
    ///
    /// # Errors
    ///
    /// If the queue fills up part of the way; or, with nothing posted, if any request is too large.
    #[inline]
    pub fn post_chain(&mut self, chain: &mut SendChain<'_>) -> Result<(), PostError> {
        chain.post(&self.send, |requests| match self.connection {
            Some(_) => P::post_send(&mut self.qp, requests),
            None => Err(PostError { posted: 0, refusal: Refusal::NotConnected }),
        })
    }

    /// Posts receives on its own queue, as [`SharedReceiveQueue::post`] does on a shared one.
    ///
    /// # Errors
    ///
    /// If the queue fills up, or there is none.
    ///
    /// # Safety
    ///
    /// As for [`SharedReceiveQueue::post`].
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn post_receives<const N: usize>(
        &mut self,
        receives: impl IntoIterator<Item = (u64, [Sge; N])>,
    ) -> Result<(), PostError> {
        let capacity =
            self.receive.ok_or(PostError { posted: 0, refusal: Refusal::SharedReceives })?;
        receive::post(receives, capacity, |chain| P::post_receive(&mut self.qp, chain))
    }
}

impl<P: Provider> fmt::Debug for QueuePair<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({} on {})", self.number(), self.device.name())
    }
}
