//! Protection domains and the registrations in them.

use std::ptr::NonNull;
use std::sync::Arc;
use std::{io, mem};

use super::context::Context;
use super::fork::{self, Withheld};
use super::object::{Object, check};
use super::sys;
use crate::{Access, LocalKey, RemoteKey};

/// A protection domain.
#[derive(Clone)]
pub struct Pd(Arc<Object<sys::ibv_pd, Context>>);

impl Pd {
    pub(super) fn new(context: &Context) -> io::Result<Self> {
        let library = context.library;
        // SAFETY: the context is open, and the new domain holds it.
        let pd = unsafe {
            Object::new(
                (library.ibv_alloc_pd)(context.raw()),
                library.ibv_dealloc_pd,
                context.clone(),
            )
        }?;
        Ok(Self(Arc::new(pd)))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.0.raw()
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.parents
    }

    /// # Safety
    ///
    /// As for [`Provider::register`](crate::Provider::register).
    pub(super) unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Mr, LocalKey, RemoteKey)> {
        let library = self.context().library;
        let (start, len) = (memory.as_ptr().cast(), memory.len());
        let required = access.bits() & !sys::IBV_ACCESS_OPTIONAL_RANGE;
        // SAFETY: the domain is alive, and the caller answers for the memory.
        let call = || unsafe {
            match library.ibv_reg_mr_iova2 {
                // Only a library that has this call drops the optional flags for an old kernel.
                Some(register) if required != access.bits() => {
                    register(self.raw(), start, len, start.addr() as u64, access.bits())
                }
                _ => (library.ibv_reg_mr)(self.raw(), start, len, required.cast_signed()),
            }
        };
        let register = || NonNull::new(call()).ok_or_else(io::Error::last_os_error);
        let (raw, withheld) = fork::guard(library, memory, register)?;
        // SAFETY: the registration was just made, and no one else has it.
        let &sys::ibv_mr { lkey, rkey, .. } = unsafe { raw.as_ref() };
        Ok((Mr { raw, pd: self.clone(), withheld }, LocalKey(lkey), RemoteKey(rkey)))
    }
}

/// A registration. It is no [`Object`], because its owner must learn whether it ended.
pub struct Mr {
    raw: NonNull<sys::ibv_mr>,
    pd: Pd,
    withheld: Option<Withheld>,
}

// SAFETY: libibverbs ties no object to the thread that made it.
unsafe impl Send for Mr {}
// SAFETY: nothing can be done through a shared reference.
unsafe impl Sync for Mr {}

impl Mr {
    pub(super) fn deregister(self) -> io::Result<()> {
        // SAFETY: this consumes the registration's only owner.
        let ended = check(unsafe { (self.pd.context().library.ibv_dereg_mr)(self.raw.as_ptr()) });
        // Pages that the device still has must stay this process's.
        ended.inspect_err(|_| mem::forget(self.withheld))
    }
}
