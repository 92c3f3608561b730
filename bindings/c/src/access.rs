//! Attaching to a peer's window, and puts, gets, accumulates, atomics and flushes.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use byway::{Number, Op, Peer, Place, RemoteWindow};
use byway_btl::Convertor;
use byway_pml::{Access, Action, AttachmentId, Loan, Reduction, Started};

use crate::arguments::{Layout, Options, Out, Timeout, array, extent, given};
use crate::buffer::Buffer;
use crate::constants::{ANY_PEER, NO_REQUEST};
use crate::endpoint::{Child, Ending, Endpoint, worker_of};
use crate::gpu::{Detector, Order, host_only};
use crate::ledger::Core;
use crate::numbers::{no_scalar, operation, read, with_type};
use crate::requests::plain_status;
use crate::result::{Result, guarded};

pub type Remote = Child<RemoteWindow>;

#[derive(Default)]
#[repr(C)]
pub struct AccessOptions<'a> {
    pub size: usize,
    pub local: Option<&'a Layout>,
    pub remote: Option<&'a Layout>,
    pub scalar: *const c_void,
    pub old: *mut c_void,
    pub after: Order,
}

/// What every access is given: a window, an offset in it, and options.
type Site<'a> = (Option<&'a Remote>, usize, Options<AccessOptions<'a>>);

/// Runs an access whose local side is `local`.
#[inline(always)]
fn run(
    (remote, offset, layout): (&Remote, usize, Option<&Layout>),
    local: Buffer,
    ending: impl Ending,
    start: impl FnOnce(&mut Core, (AttachmentId, Place, Convertor), Loan) -> byway::Result<Started>,
) -> Result {
    let (endpoint, layout) = (remote.endpoint(), layout.map(Layout::strided).transpose()?);
    let place = layout.as_ref().map_or(offset.into(), |layout| (offset, layout).into());
    let access = (remote.id_at(worker_of(endpoint))?, place, local.convertor);
    let status = plain_status(remote.owner(), local.convertor.remaining());
    ending.run(endpoint, (status, local.description), |core, loan| start(core, access, loan))
}

/// # Safety
/// The data must be readable until the operation has ended.
#[inline(always)]
unsafe fn put(
    (remote, offset, options): Site,
    data: (*const c_void, usize),
    ending: impl Ending,
) -> Result {
    let (remote, options) = (given!(remote), options.read()?);
    let data = Buffer::source(data, (options.local, options.after), &remote.endpoint().gpus)?;
    // SAFETY: passed on to the caller.
    run((remote, offset, options.remote), data, ending, |core, (id, at, data), loan| unsafe {
        core.put(id, at, data, loan)
    })
}

/// # Safety
/// The buffer must be writable, and used by nothing else, until the operation has ended.
#[inline(always)]
unsafe fn get(
    (remote, offset, options): Site,
    buffer: (*mut c_void, usize),
    ending: impl Ending,
) -> Result {
    let (remote, options) = (given!(remote), options.read()?);
    let buffer = Buffer::target(buffer, (options.local, options.after), &remote.endpoint().gpus)?;
    // SAFETY: passed on to the caller.
    run((remote, offset, options.remote), buffer, ending, |core, (id, at, buffer), loan| unsafe {
        core.get(id, at, buffer, loan)
    })
}

/// The operands of an accumulate, how they are combined, and where the old numbers go.
///
/// # Safety
/// Any scalar must be a `T`.
unsafe fn accumulation<T: Number>(
    operands: (*const c_void, usize),
    op: c_int,
    options: &AccessOptions,
    gpus: &Detector,
) -> Result<(Buffer, Reduction, Option<Convertor>)> {
    // SAFETY: passed on to the caller.
    let op = operation::<T>(op, || unsafe { read(options.scalar, gpus, "options->scalar") })?;
    let operands = Buffer::operands::<T>(operands, options.local, gpus)?;
    let len = operands.convertor.remaining();
    let (count, name) = (len / size_of::<T>(), "options->old");
    let old = (!options.old.is_null())
        .then(|| host_only(gpus, extent(options.old.cast::<T>(), count, name)?, name));
    let old = old.transpose()?.map(|old| Convertor::contiguous(old.cast(), len));
    Ok((operands, Reduction::of(op)?, old))
}

/// # Safety
/// As for [`put`] with the operands, and as for [`get`] with the old numbers. Any scalar must be of the type.
unsafe fn accumulate(
    (remote, offset, options): Site,
    operands: (*const c_void, usize),
    (kind, op): (c_int, c_int),
    ending: impl Ending,
) -> Result {
    let (remote, options) = (given!(remote), options.read()?);
    let gpus = &remote.endpoint().gpus;
    // SAFETY: passed on to the caller.
    let (operands, reduction, old) =
        unsafe { with_type!(kind, T => accumulation::<T>(operands, op, &options, gpus)) }?;
    run((remote, offset, options.remote), operands, ending, |core, (id, at, operands), loan| {
        // SAFETY: as above.
        unsafe {
            core.access(Access::new(id, at, Action::Accumulate { reduction, operands, old }), loan)
        }
    })
}

/// # Safety
/// `old` must have room for a `T`.
unsafe fn fetch_op<T: Number>(
    (remote, offset): (&Remote, usize),
    (op, operand): (Op<T>, T),
    old: Out<c_void>,
    timeout: Timeout,
) -> Result {
    host_only(&remote.endpoint().gpus, old.start(), "old")?;
    let found =
        remote.endpoint().timed(timeout, |timed| timed.fetch_op(remote, offset, op, operand))?;
    // SAFETY: passed on to the caller.
    unsafe { old.cast() }.set(found);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_attach(
    endpoint: Option<&Endpoint>,
    key: *const c_void,
    len: usize,
    remote: Option<Out<*mut Remote>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (remote, endpoint) = (given!(remote).preset(null_mut()), given!(endpoint));
        // SAFETY: the caller has that many bytes.
        let key = unsafe { array(key.cast(), len, "key") }?;
        endpoint.adopt(endpoint.timed(timeout, |timed| timed.attach(key))?).map(|it| remote.set(it))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_attach_by_id(
    endpoint: Option<&Endpoint>,
    owner: u64,
    key_id: u64,
    remote: Option<Out<*mut Remote>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (remote, endpoint) = (given!(remote).preset(null_mut()), given!(endpoint));
        let window =
            endpoint.timed(timeout, |timed| timed.attach_by_id(Peer::from_bits(owner), key_id))?;
        endpoint.adopt(window).map(|it| remote.set(it))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_iattach(
    endpoint: Option<&Endpoint>,
    key: *const c_void,
    len: usize,
    remote: Option<Out<*mut Remote>>,
    request: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let (remote, request) =
            (remote.map(|it| it.preset(null_mut())), request.map(|it| it.preset(NO_REQUEST)));
        let (endpoint, remote, request) = (given!(endpoint), given!(remote), given!(request));
        // SAFETY: the caller has that many bytes.
        let key = unsafe { array(key.cast(), len, "key") }?;
        let (attachment, id) = endpoint.with(|core| core.attach(key))??;
        let window = RemoteWindow::new(worker_of(endpoint), attachment)?;
        request.run(endpoint, (plain_status(window.owner(), 0), None), |_, _| {
            Ok(Started::Pending(id))
        })?;
        endpoint.adopt(window).map(|it| remote.set(it))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_detach(remote: *mut Remote) -> c_int {
    // SAFETY: the caller is done with the remote window.
    guarded(|| unsafe { Child::free(remote, |_| Ok(())) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_remote_owner(remote: Option<&Remote>) -> u64 {
    remote.map_or(ANY_PEER, |remote| remote.owner().to_bits())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_remote_len(remote: Option<&Remote>) -> usize {
    // One from `byway_iattach` was made before its length was known, so the engine is asked.
    let ask = |remote: &Remote| {
        let worker = worker_of(remote.endpoint());
        let id = remote.id_at(worker).ok()?;
        worker.with(|core| core.describe_attachment(id).1).ok()
    };
    remote.and_then(ask).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_put(
    remote: Option<&Remote>,
    offset: usize,
    data: *const c_void,
    len: usize,
    options: Options<AccessOptions>,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its data.
    guarded(|| unsafe { put((remote, offset, options), (data, len), timeout) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_iput(
    remote: Option<&Remote>,
    offset: usize,
    data: *const c_void,
    len: usize,
    options: Options<AccessOptions>,
    request: Option<Out<u64>>,
) -> c_int {
    // SAFETY: the caller lends its data until it has taken the outcome.
    guarded(|| unsafe {
        put((remote, offset, options), (data, len), given!(request).preset(NO_REQUEST))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_get(
    remote: Option<&Remote>,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
    options: Options<AccessOptions>,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffer.
    guarded(|| unsafe { get((remote, offset, options), (buffer, len), timeout) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_iget(
    remote: Option<&Remote>,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
    options: Options<AccessOptions>,
    request: Option<Out<u64>>,
) -> c_int {
    // SAFETY: the caller lends its buffer until it has taken the outcome.
    guarded(|| unsafe {
        get((remote, offset, options), (buffer, len), given!(request).preset(NO_REQUEST))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_accumulate(
    remote: Option<&Remote>,
    offset: usize,
    operands: *const c_void,
    len: usize,
    r#type: c_int,
    op: c_int,
    options: Options<AccessOptions>,
    timeout: Timeout,
) -> c_int {
    // SAFETY: the caller lends its buffers.
    guarded(|| unsafe {
        accumulate((remote, offset, options), (operands, len), (r#type, op), timeout)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_iaccumulate(
    remote: Option<&Remote>,
    offset: usize,
    operands: *const c_void,
    len: usize,
    r#type: c_int,
    op: c_int,
    options: Options<AccessOptions>,
    request: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let request = given!(request).preset(NO_REQUEST);
        // SAFETY: the caller lends its buffers until it has taken the outcome.
        unsafe { accumulate((remote, offset, options), (operands, len), (r#type, op), request) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_fetch_op(
    remote: Option<&Remote>,
    offset: usize,
    r#type: c_int,
    op: c_int,
    operand: *const c_void,
    old: Option<Out<c_void>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (place, old) = ((given!(remote), offset), given!(old));
        let gpus = &place.0.endpoint().gpus;
        // SAFETY: both of the caller's numbers are of the type.
        unsafe {
            with_type!(r#type, T => {
                let op = operation(op, no_scalar)?;
                fetch_op::<T>(place, (op, read(operand, gpus, "operand")?), old, timeout)
            })
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_compare_swap(
    remote: Option<&Remote>,
    offset: usize,
    r#type: c_int,
    expected: *const c_void,
    desired: *const c_void,
    old: Option<Out<c_void>>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        let (place, old) = ((given!(remote), offset), given!(old));
        let gpus = &place.0.endpoint().gpus;
        // SAFETY: all three of the caller's numbers are of the type.
        unsafe {
            with_type!(r#type, T => {
                let op = Op::ReplaceIf(read(expected, gpus, "expected")?);
                fetch_op::<T>(place, (op, read(desired, gpus, "desired")?), old, timeout)
            })
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_flush(
    endpoint: Option<&Endpoint>,
    peer: u64,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        Ok(given!(endpoint).timed(timeout, |timed| match peer {
            ANY_PEER => timed.flush_all(),
            _ => timed.flush(Peer::from_bits(peer)),
        })?)
    })
}
