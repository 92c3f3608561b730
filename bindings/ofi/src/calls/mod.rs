//! An endpoint's tables. Each family's many calls come down to one or two of a [`Session`]'s.

pub mod atomic;
pub mod endpoint;
mod message;
mod rma;

use std::ffi::c_void;

use crate::domain::{Member, State};
use crate::endpoint::{Access, QUIET, Session};
use crate::errno::{Errno, Result};
use crate::info::TX_FLAGS;
use crate::sys::*;

/// Where an outbound operation's flags come from.
#[derive(Clone, Copy)]
enum Flags {
    /// The endpoint's.
    Default,
    /// Those that an inject call stands for.
    Inject,
    Given(u64),
}

impl Flags {
    #[inline(always)]
    fn resolve(self, session: &Session) -> Result<u64> {
        match self {
            Self::Default => Ok(session.books.tx.flags),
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
    work: impl FnOnce(&mut Session) -> Result<()>,
) -> Result<isize> {
    // SAFETY: passed on to the caller.
    unsafe {
        let Member { domain, key } = endpoint::Fid::inner(endpoint)?;
        domain.data(
            #[inline(always)]
            |State { endpoints, sinks, .. }| endpoints[*key].enter(sinks, work),
        )?;
    }
    Ok(0)
}

/// # Safety
/// As for [`enter`] and [`Session::access`].
unsafe fn access(endpoint: *mut fid_ep, access: Access, flags: Flags) -> Result<isize> {
    // SAFETY: passed on to the caller.
    unsafe { enter(endpoint, |session| session.access(access, flags.resolve(session)?)) }
}
