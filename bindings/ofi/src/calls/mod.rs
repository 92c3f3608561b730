//! libfabric's tables of functions, in a module for each of its manual pages.
//!
//! An endpoint's many data calls come down to a few of [`Entered`]'s.

mod address_vector;
mod atomic;
mod completion_queue;
mod counter;
mod domain;
mod endpoint;
pub mod fabric;
mod message;
mod region;
mod rma;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::boundary::Object;
use crate::domain::{Domain, Handle};
use crate::endpoint::{Access, Action, Entered, QUIET};
use crate::errno::{Errno, Result};
use crate::info::TX_FLAGS;
use crate::sys::*;

type DomainFid = Object<fid_domain, Arc<Domain>>;
type EndpointFid = Object<fid_ep, Handle>;

/// The application can wait only through the provider's own calls.
fn check_wait_object(kind: fi_wait_obj) -> Result<()> {
    Errno::NOSYS.unless(matches!(kind, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD))
}

/// When a timeout ends. A negative one never does.
fn deadline(milliseconds: c_int) -> Option<Instant> {
    Some(Instant::now() + Duration::from_millis(milliseconds.try_into().ok()?))
}

/// Where an outbound operation's flags come from.
#[derive(Clone, Copy)]
enum Flags {
    /// The endpoint's.
    Default,
    /// Those that an inject call stands for.
    Inject,
    Given(u64),
}

/// The flags and the context of an inject call.
const INJECTED: (Flags, *mut c_void) = (Flags::Inject, std::ptr::null_mut());

impl Flags {
    #[inline(always)]
    fn resolve(self, endpoint: &Entered) -> Result<u64> {
        match self {
            Self::Default => Ok(endpoint.default_flags(FI_TRANSMIT)),
            Self::Inject => Ok(FI_INJECT | QUIET),
            Self::Given(flags) => {
                let known = TX_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE;
                Errno::BADFLAGS.unless(flags & !known == 0).map(|()| flags)
            }
        }
    }
}

#[inline(always)]
fn bytes(start: *const c_void, len: usize) -> iovec {
    iovec { iov_base: start.cast_mut(), iov_len: len }
}

/// A message's data counts only if its flags say so.
fn data_if(flags: u64, data: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

/// Does `work` inside an endpoint.
///
/// # Safety
/// It must be an open endpoint, used as its domain's threading model allows.
#[inline(always)]
unsafe fn enter(
    endpoint: *mut fid_ep,
    work: impl FnOnce(&mut Entered) -> Result<()>,
) -> Result<isize> {
    // SAFETY: passed on to the caller.
    unsafe {
        let Handle { domain, key } = EndpointFid::inner(endpoint)?;
        domain.data(
            #[inline(always)]
            |objects| objects.enter(*key, work),
        )?;
    }
    Ok(0)
}

/// # Safety
/// As for [`enter`] and [`Entered::access`].
unsafe fn access(
    endpoint: *mut fid_ep,
    (action, bytes): (Action, iovec),
    [to, offset, key]: [u64; 3],
    (flags, context): (Flags, *mut c_void),
) -> Result<isize> {
    let access = Access { action, bytes, to, offset, key, context: context.expose_provenance() };
    // SAFETY: passed on to the caller.
    unsafe { enter(endpoint, |endpoint| endpoint.access(access, flags.resolve(endpoint)?)) }
}
