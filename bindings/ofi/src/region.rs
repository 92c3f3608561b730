//! Memory regions. One that peers may reach is a key, under the application's id, at each of the
//! domain's endpoints. Any other needs nothing, since Byway registers buffers as it uses them.
//!
//! All the keys are to one window, which spans the address space. So atomics are aligned by their
//! address, and take the same lock whatever region and endpoint they come through.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use byway::{Atomics, Rights};
use byway_pml::{KeyId, Memory};
use foldhash::HashMap;

use crate::boundary::{Object, PLAIN, header, only, zeroed};
use crate::domain::{self, Domain, State, wait};
use crate::endpoint::{Endpoint, Engine};
use crate::errno::{Errno, Result};
use crate::info::{REMOTE_WAYS, TX_WAYS};
use crate::sys::*;

#[derive(Default)]
pub struct Regions {
    window: Option<Arc<Memory>>,
    /// One that is being closed has no rights, and keeps its id until its keys have ended.
    open: HashMap<KeyId, (Range<usize>, Rights)>,
}

impl Regions {
    /// Makes a key for a region, within what the endpoint's capabilities allow.
    fn expose(&self, id: KeyId, endpoint: &Endpoint) -> Result<()> {
        let (range, rights) = &self.open[&id];
        let rights = *rights & rights_of(endpoint.exposure());
        let Some(window) = self.window.as_ref().filter(|_| !rights.is_empty()) else {
            return Ok(());
        };
        let key = endpoint.engine().open_key_as(id, window, range.clone(), rights);
        key.map(drop).map_err(|error| Errno::NOMEM.explained(error))
    }

    /// Opens every region through an endpoint that has just been enabled.
    pub fn expose_all(&self, endpoint: &Endpoint) -> Result<()> {
        let mut missing = self.open.keys().filter(|&&id| !endpoint.engine().has_key(id));
        missing.try_for_each(|&id| self.expose(id, endpoint))
    }
}

/// To libfabric, any atomic but a read is a write.
fn rights_of(access: u64) -> Rights {
    let mut rights = Rights::empty();
    rights.set(Rights::READ, access & FI_REMOTE_READ != 0);
    rights.set(Rights::WRITE | Rights::ATOMIC, access & FI_REMOTE_WRITE != 0);
    rights
}

impl State {
    /// # Safety
    /// The range must stay mapped, for what the rights allow, until the region is closed.
    unsafe fn open_region(&mut self, id: KeyId, range: Range<usize>, rights: Rights) -> Result<()> {
        let regions = &mut self.regions;
        Errno::NOKEY.unless(!regions.open.contains_key(&id))?;
        if regions.window.is_none() {
            let start = std::ptr::with_exposed_provenance_mut(0);
            let everything = std::ptr::slice_from_raw_parts_mut(start, isize::MAX as usize);
            // SAFETY: the window is used only through its keys, whose ranges are vouched for.
            let window = unsafe { Memory::adopt(everything, Box::new(()), Atomics::Lock) };
            regions.window = Some(window.map_err(|error| Errno::NOMEM.explained(error))?.into());
        }
        regions.open.insert(id, (range, rights));
        let exposed = self.endpoints.iter().try_for_each(|(_, it)| regions.expose(id, it));
        if exposed.is_err() && self.revoke_region(id) {
            self.regions.open.remove(&id);
        }
        exposed
    }

    /// Forgets a region if its keys have all ended. A closing endpoint may have one until it is gone.
    fn close_region(&mut self, id: KeyId) -> Option<()> {
        (self.revoke_region(id) && self.closing == 0).then(|| _ = self.regions.open.remove(&id))
    }

    /// Revokes a region's keys at the open endpoints, and says whether those have all ended.
    fn revoke_region(&mut self, id: KeyId) -> bool {
        self.regions.open.entry(id).and_modify(|(_, rights)| *rights = Rights::empty());
        let is_left = |engine: &mut Engine| {
            engine.revoke(id);
            engine.progress();
            engine.has_key(id)
        };
        self.endpoints.iter().filter(|(_, it)| is_left(&mut it.engine())).count() == 0
    }
}

struct Registration {
    domain: Arc<Domain>,
    /// If peers may reach it.
    id: Option<KeyId>,
}

impl Registration {
    /// Waits until no peer can touch the memory, which the application may then free.
    fn close(&self) -> Result<()> {
        let Some(id) = self.id else { return Ok(()) };
        let patience = self.domain.patience();
        wait(patience, || self.domain.control(|state| state.close_region(id))).ok_or(Errno::BUSY)
    }
}

type Fid = Object<fid_mr, Registration>;

static FID: fi_ops = fi_ops {
    close: call!(|region| Fid::close(region, Registration::close)),
    // A region is enabled from the start.
    control: call!(|_region, command, _argument| {
        Errno::NOSYS.unless(command as u32 == FI_ENABLE).map(|()| 0)
    }),
    ..PLAIN
};

pub static OPS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: call!(|domain, start, len, access, offset, key, flags, out, context| {
        let bytes = iovec { iov_base: start.cast_mut(), iov_len: len };
        register(domain, bytes, [access, offset, key, flags], out, context)
    }),
    regv: call!(|domain, list, count, access, offset, key, flags, out, context| {
        register(domain, only(list, count)?, [access, offset, key, flags], out, context)
    }),
    regattr: call!(|domain, attributes, flags, out| {
        Errno::INVAL.unless(!attributes.is_null() && (*attributes).auth_key_size == 0)?;
        // The list comes first, but later headers put it in a union.
        let bytes = only(*attributes.cast::<*const iovec>(), (*attributes).iov_count)?;
        let fi_mr_attr { access, offset, requested_key, context, .. } = *attributes;
        register(domain, bytes, [access, offset, requested_key, flags], out, context)
    }),
    ..zeroed()
};

/// # Safety
/// As fi_mr(3) says.
unsafe fn register(
    domain: *mut fid,
    bytes: iovec,
    [access, offset, key, flags]: [u64; 4],
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> Result<c_int> {
    Errno::BADFLAGS.unless(flags == 0)?;
    let start = bytes.iov_base.expose_provenance();
    let end = start.checked_add(bytes.iov_len).filter(|&end| end <= isize::MAX as usize);
    let end = end.filter(|&end| start != 0 || end == 0).ok_or(Errno::INVAL)?;
    Errno::INVAL.unless(offset == 0 && access & !(TX_WAYS | FI_RECV | REMOTE_WAYS) == 0)?;
    let id = (access & REMOTE_WAYS != 0).then_some(KeyId(key));
    let face = fid_mr { fid: header(FI_CLASS_MR, &FID, context), key, ..zeroed() };
    // SAFETY: passed on to the caller.
    unsafe {
        let domain = domain::Fid::inner(domain)?.clone();
        if let Some(id) = id {
            domain.control(|state| state.open_region(id, start..end, rights_of(access)))?;
        }
        Fid::open(face, Registration { domain, id }, out)
    }
}
