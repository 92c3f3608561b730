//! Lists of pages, and paged transfers.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use byway::{Pages, Peer, Tag};
use byway_pml::Started;

use crate::access::Remote;
use crate::arguments::{Layout, Out, Timeout, array, extent, given};
use crate::constants::{NO_REQUEST, READ, WRITE};
use crate::endpoint::{Child, Ending, Endpoint};
use crate::gpu::{Detector, Order, host_only};
use crate::numbers::with_type;
use crate::requests::plain_status;
use crate::result::{Code, Result, guarded};
use crate::windows::Window;

#[repr(C)]
pub struct Paging {
    pub offset: usize,
    pub stride: usize,
    pub page: Layout,
}

impl Paging {
    fn translate(&self) -> Result<byway::Paging> {
        Ok(byway::Paging::strided(self.offset, self.stride, &self.page.strided()?))
    }
}

#[repr(C)]
pub struct Range {
    pub local_offset: usize,
    pub remote_offset: usize,
    pub len: usize,
}

#[repr(C)]
pub struct Part<'a> {
    pub local: Option<&'a Child<Window>>,
    pub remote: Option<&'a Remote>,
    pub pages: Option<&'a Pages>,
}

impl<'a> Part<'a> {
    fn given(&self) -> Result<(&'a Child<Window>, &'a Remote, &'a Pages)> {
        let &Self { local, remote, pages } = self;
        Ok((given!(local), given!(remote), given!(pages)))
    }
}

#[repr(C)]
pub struct Notification {
    pub tag: u64,
    pub data: *const c_void,
    pub len: usize,
}

/// An array that the CPU is about to read, and that a program may well have made on a GPU.
///
/// # Safety
/// As for [`array`].
unsafe fn on_host<'a, T>(gpus: &Detector, list: (*const T, usize), name: &str) -> Result<&'a [T]> {
    // SAFETY: passed on to the caller.
    host_only(gpus, extent(list.0, list.1, name)?, name).map(|list| unsafe { &*list })
}

/// A transfer, the endpoint that is to run it, and the owner of its remote windows.
///
/// # Safety
/// There must be `count` parts, and the notification's data must be readable.
unsafe fn describe<'a>(
    direction: c_int,
    (parts, count): (*const Part<'a>, usize),
    notification: Option<&'a Notification>,
    timeout: Timeout,
) -> Result<(byway::Transfer<'a>, &'a Endpoint, Peer)> {
    // SAFETY: passed on to the caller.
    let parts = unsafe { array(parts, count, "parts") }?;
    let (first, rest) =
        parts.split_first().ok_or_else(|| Code::invalid("a transfer needs a part"))?;
    let (local, remote, pages) = first.given()?;
    let mut transfer = match direction {
        READ => byway::Transfer::read(&local.window, remote, pages),
        WRITE => byway::Transfer::write(&local.window, remote, pages),
        _ => {
            return Err(Code::invalid(format_args!(
                "the direction {direction} is neither BYWAY_READ nor BYWAY_WRITE"
            )));
        }
    };
    for part in rest {
        let (local, remote, pages) = part.given()?;
        transfer = transfer.and(&local.window, remote, pages);
    }
    if let Some(&Notification { tag, data, len }) = notification {
        let (gpus, bytes) = (&local.endpoint().gpus, (data.cast::<u8>(), len));
        // SAFETY: passed on to the caller.
        transfer =
            transfer.notify(Tag(tag), unsafe { on_host(gpus, bytes, "notification->data") }?);
    }
    if let Some(limit) = timeout.limit() {
        transfer = transfer.timeout(limit);
    }
    Ok((transfer, local.endpoint(), remote.owner()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_pages_by_index(
    local: Option<&Paging>,
    local_indices: *const c_void,
    remote: Option<&Paging>,
    remote_indices: *const c_void,
    count: usize,
    index_type: c_int,
    pages: Option<Out<*mut Pages>>,
) -> c_int {
    guarded(|| {
        let pages = given!(pages).preset(null_mut());
        let (local, remote) = (given!(local).translate()?, given!(remote).translate()?);
        let gpus = &Detector::always();
        // SAFETY: the caller has that many indices of that type in each array.
        let list = unsafe {
            with_type!(index_type, T => {
                let ours = on_host(gpus, (local_indices.cast::<T>(), count), "local_indices")?;
                let theirs = on_host(gpus, (remote_indices.cast::<T>(), count), "remote_indices")?;
                Ok(Pages::by_index((&local, ours), (&remote, theirs))?)
            }; INT32 i32, UINT32 u32, INT64 i64, UINT64 u64)
        };
        list.map(|list| pages.set(Box::into_raw(list.into())))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_pages_by_range(
    ranges: *const Range,
    count: usize,
    pages: Option<Out<*mut Pages>>,
) -> c_int {
    guarded(|| {
        let pages = given!(pages).preset(null_mut());
        // SAFETY: the caller has that many ranges.
        let ranges = unsafe { on_host(&Detector::always(), (ranges, count), "ranges") }?;
        let list =
            Pages::by_range(ranges.iter().map(|it| (it.local_offset, it.remote_offset, it.len)))?;
        pages.set(Box::into_raw(list.into()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_pages_len(pages: Option<&Pages>) -> usize {
    pages.map_or(0, Pages::len)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_pages_free(pages: Option<Box<Pages>>) {
    drop(pages);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_transfer(
    direction: c_int,
    parts: *const Part,
    count: usize,
    notification: Option<&Notification>,
    timeout: Timeout,
) -> c_int {
    guarded(|| {
        // SAFETY: the caller has its parts and its data.
        let (transfer, endpoint, _) =
            unsafe { describe(direction, (parts, count), notification, timeout) }?;
        Ok(endpoint.transfer(transfer)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_itransfer(
    direction: c_int,
    parts: *const Part,
    count: usize,
    notification: Option<&Notification>,
    timeout: Timeout,
    request: Option<Out<u64>>,
) -> c_int {
    let after = Order::default();
    // SAFETY: the rules are the same.
    unsafe { byway_itransfer_after(direction, parts, count, notification, after, timeout, request) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_itransfer_after(
    direction: c_int,
    parts: *const Part,
    count: usize,
    notification: Option<&Notification>,
    after: Order,
    timeout: Timeout,
    request: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        let request = given!(request).preset(NO_REQUEST);
        // SAFETY: the caller has its parts and its data.
        let (mut transfer, endpoint, owner) =
            unsafe { describe(direction, (parts, count), notification, timeout) }?;
        if after.is_given() {
            transfer = transfer.after(after);
        }
        // SAFETY: the ledger takes the outcome.
        let id = unsafe { transfer.start_in(endpoint) }?;
        request.run(endpoint, (plain_status(owner, 0), None), |_, _| Ok(Started::Pending(id)))
    })
}
