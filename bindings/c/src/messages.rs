//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use byway::{Envelope, Error, Message, Pattern, Peer, Source, Tag, Target};
use byway_btl::Convertor;
use byway_pml::{Loan, Mode, Started};

use crate::arguments::{Layout, Options, Out, Timeout, allocate, check_flags, given};
use crate::buffer::{Buffer, Description};
use crate::constants::*;
use crate::endpoint::{Ending, Endpoint, worker_of};
use crate::gpu::Order;
use crate::requests::{Status, plain_status, report};
use crate::result::{Code, Result, guarded};

#[derive(Default)]
#[repr(C)]
pub struct SendOptions<'a> {
    pub size: usize,
    pub flags: u64,
    pub data: u64,
    pub layout: Option<&'a Layout>,
    pub after: Order,
}

impl SendOptions<'_> {
    #[inline(always)]
    fn message(
        &self,
        endpoint: &Endpoint,
        (peer, tag): (u64, u64),
        bytes: (*const c_void, usize),
    ) -> Result<(Envelope, Buffer)> {
        check_flags(self.flags, SYNCHRONOUS | CONFIRMED | WITH_DATA)?;
        let mut envelope = Envelope::new(Peer::from_bits(peer), Tag(tag));
        if self.flags & SYNCHRONOUS != 0 {
            envelope = envelope.synchronous();
        }
        if self.flags & CONFIRMED != 0 {
            envelope = envelope.confirmed();
        }
        if self.flags & WITH_DATA != 0 {
            envelope = envelope.with_data(self.data);
        }
        Ok((envelope, Buffer::source(bytes, (self.layout, self.after), &endpoint.gpus)?))
    }
}

#[derive(Default)]
#[repr(C)]
pub struct RecvOptions<'a> {
    pub size: usize,
    pub ignore: u64,
    pub layout: Option<&'a Layout>,
    pub after: Order,
}

#[inline(always)]
fn pattern(peer: u64, tag: u64, ignore: u64) -> Pattern {
    Pattern::from((Peer::from_bits(peer), Tag(tag))).ignoring(ignore)
}

/// A message of up to this many bytes is short. Told so, the compiler leaves much out of its path.
const SHORT: usize = 32;

/// A short message from the host with no timeout takes a path that is all inline, as it would be in a Rust program.
#[unsafe(no_mangle)]
unsafe extern "C" fn byway_send(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    data: *const c_void,
    len: usize,
    timeout: Timeout,
) -> c_int {
    let is_plain = !data.is_null() && len <= SHORT && timeout.limit().is_none();
    let Some(endpoint) = endpoint.filter(|it| is_plain && it.gpus.rules_out_gpus()) else {
        // SAFETY: the rules are the same.
        return unsafe { byway_send_with(endpoint, peer, tag, data, len, Options::NONE, timeout) };
    };
    // SAFETY: the caller lends its data.
    let data =
        unsafe { Source::from_convertor(Convertor::contiguous(data.cast_mut().cast(), len)) };
    guarded(
        #[inline(always)]
        || Ok(endpoint.send((Peer::from_bits(peer), Tag(tag)), data)?),
    )
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn byway_send_with(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    data: *const c_void,
    len: usize,
    options: Options<SendOptions>,
    timeout: Timeout,
) -> c_int {
    guarded(
        #[inline(always)]
        || {
            let endpoint = given!(endpoint);
            let (envelope, data) = options.read()?.message(endpoint, (peer, tag), (data, len))?;
            // SAFETY: the caller lends its data, and `data` keeps the description.
            let source = unsafe { Source::from_convertor(data.convertor) };
            Ok(endpoint.timed(timeout, |timed| timed.send(envelope, source))?)
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_isend(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    data: *const c_void,
    len: usize,
    options: Options<SendOptions>,
    request: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let (request, endpoint) = (given!(request).preset(NO_REQUEST), given!(endpoint));
        let (envelope, Buffer { convertor, description }) =
            options.read()?.message(endpoint, (peer, tag), (data, len))?;
        request.run(endpoint, (envelope.status(convertor.remaining()), description), |core, _| {
            // SAFETY: the caller lends its data until it has taken the outcome.
            unsafe { core.send(envelope, convertor, Mode::NonBlocking, Loan::Cancellable) }
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_send_copy(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    data: *const c_void,
    len: usize,
) -> c_int {
    guarded(|| {
        let endpoint = given!(endpoint);
        let (envelope, mut data) =
            SendOptions::default().message(endpoint, (peer, tag), (data, len))?;
        // The wait for the GPU must be outside the engine, on which a held stream depends.
        let copy;
        if let Some(Description::Gpu(buffer)) = &data.description {
            copy = Allocation(allocate(len)?);
            data.convertor = Convertor::contiguous(copy.0.cast(), len);
            // SAFETY: the memory is new, and that long.
            buffer.read(unsafe { Target::from_convertor(data.convertor) })?;
        }
        endpoint.enter(|core, _| {
            // SAFETY: the data is readable now, and an injected send has no later use for it.
            let started = unsafe { core.send(envelope, data.convertor, Mode::Inject, Loan::Firm) }?;
            // It has failed already if there was no memory for the copy.
            let outcome = if let Started::Pending(id) = started { core.take(id) } else { None };
            outcome.is_none().then(|| core.forget(Ok(started)));
            Ok(outcome.transpose().map(drop)?)
        })
    })
}

/// With no timeout, this too takes a path that is all inline.
#[unsafe(no_mangle)]
unsafe extern "C" fn byway_recv(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    status: Option<Out<Status>>,
    timeout: Timeout,
) -> c_int {
    let is_plain = !buffer.is_null() && len <= isize::MAX as usize && timeout.limit().is_none();
    let Some(endpoint) = endpoint.filter(|it| is_plain && it.gpus.rules_out_gpus()) else {
        // SAFETY: the rules are the same.
        return unsafe {
            byway_recv_with(endpoint, peer, tag, buffer, len, Options::NONE, status, timeout)
        };
    };
    // SAFETY: the caller lends its buffer.
    let target = unsafe { Target::from_convertor(Convertor::contiguous(buffer.cast(), len)) };
    let (worker, pattern) = (worker_of(endpoint), pattern(peer, tag, 0));
    // Each arm is a copy of that path, and the first reads no status.
    guarded(
        #[inline(always)]
        || match status {
            None => report(worker.receive_inline(pattern, target), None),
            Some(_) => report(worker.receive_inline(pattern, target), status),
        },
    )
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn byway_recv_with(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    options: Options<RecvOptions>,
    status: Option<Out<Status>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (endpoint, RecvOptions { ignore, layout, after, .. }) =
            (given!(endpoint), options.read()?);
        let pattern = pattern(peer, tag, ignore);
        let buffer = Buffer::target((buffer, len), (layout, after), &endpoint.gpus)?;
        // SAFETY: the caller lends its buffer, and `buffer` keeps the description.
        let target = unsafe { Target::from_convertor(buffer.convertor) };
        report(endpoint.timed(timeout, |timed| timed.recv(pattern, target)), status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_irecv(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    options: Options<RecvOptions>,
    request: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let (request, endpoint) = (given!(request).preset(NO_REQUEST), given!(endpoint));
        let RecvOptions { ignore, layout, after, .. } = options.read()?;
        let Buffer { convertor, description } =
            Buffer::target((buffer, len), (layout, after), &endpoint.gpus)?;
        let kept = (plain_status(Peer::from_bits(peer), 0), description);
        request.run(endpoint, kept, |core, loan| {
            // SAFETY: the caller lends its buffer until it has taken the outcome.
            unsafe { core.receive(pattern(peer, tag, ignore), convertor, loan) }
                .map(Started::Pending)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_probe(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    ignore: u64,
    status: Option<Out<Status>>,
    timeout: Timeout,
) -> c_int {
    let pattern = pattern(peer, tag, ignore);
    guarded(|| report(given!(endpoint).look(timeout, |core, _| core.probe(pattern))?, status))
}

/// Memory from `malloc`, which is freed unless the caller gets it.
struct Allocation(*mut c_void);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: nobody else has the pointer.
        unsafe { libc::free(self.0) }
    }
}

/// Receives a claimed message into new memory.
fn receive_whole(
    message: Message,
    limit: usize,
) -> Result<byway::Result<(Allocation, byway::Status)>> {
    let status = message.status();
    if status.len > limit {
        return Ok(Err(Error::Truncated { status, capacity: limit }));
    }
    let memory = Allocation(allocate(status.len)?);
    // SAFETY: the memory is new, and that long.
    let target =
        unsafe { Target::from_convertor(Convertor::contiguous(memory.0.cast(), status.len)) };
    Ok(message.recv(target).map(|status| (memory, status)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_recv_alloc(
    endpoint: Option<&Endpoint>,
    peer: u64,
    tag: u64,
    ignore: u64,
    limit: usize,
    data: Option<Out<*mut c_void>>,
    status: Option<Out<Status>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (data, pattern) = (given!(data).preset(null_mut()), pattern(peer, tag, ignore));
        let outcome = given!(endpoint).timed(timeout, |timed| {
            loop {
                let claimed = if timeout.is_zero() {
                    timed.try_claim(pattern)
                } else {
                    timed.claim(pattern).map(Some)
                };
                match receive_whole(
                    claimed.map_err(Code::of_looking)?.ok_or(Code::PENDING)?,
                    limit,
                )? {
                    Err(Error::Withdrawn(_)) => {}
                    Err(Error::TimedOut) => return Err(Code::PENDING),
                    outcome => return Ok(outcome),
                }
            }
        })?;
        let hand_over = |(memory, status): (Allocation, _)| {
            data.set(ManuallyDrop::new(memory).0);
            status
        };
        report(outcome.map(hand_over), status)
    })
}
