//! Memory regions. One that peers may reach is a key, under the application's id, at each of the
//! domain's endpoints. Any other needs nothing, since Byway registers buffers as it uses them.
//!
//! All the keys are to one window, which spans the address space. So atomics are aligned by their
//! address, and take the same lock whatever region and endpoint they come through.

use std::ops::Range;
use std::sync::Arc;

use byway::{Atomics, Rights};
use byway_pml::{KeyId, Memory};
use foldhash::HashMap;

use crate::endpoint::Endpoint;
use crate::errno::{Errno, Result};
use crate::sys::*;

#[derive(Default)]
pub struct Regions {
    window: Option<Arc<Memory>>,
    /// One that is being closed has no rights, and keeps its id until its keys have ended.
    open: HashMap<KeyId, (Range<usize>, Rights)>,
}

impl Regions {
    /// Adds a region, which is yet to be [exposed](Self::expose).
    ///
    /// # Safety
    /// The range must stay mapped, for what `access` allows, until the region is removed.
    pub unsafe fn insert(&mut self, id: KeyId, range: Range<usize>, access: u64) -> Result<()> {
        Errno::NOKEY.unless(!self.open.contains_key(&id))?;
        if self.window.is_none() {
            let start = std::ptr::with_exposed_provenance_mut(0);
            let everything = std::ptr::slice_from_raw_parts_mut(start, isize::MAX as usize);
            // SAFETY: the window is used only through its keys, whose ranges are vouched for.
            let window = unsafe { Memory::adopt(everything, Box::new(()), Atomics::Lock) };
            self.window = Some(window.map_err(|error| Errno::NOMEM.explained(error))?.into());
        }
        self.open.insert(id, (range, rights_of(access)));
        Ok(())
    }

    /// Keeps a region from being exposed at any more endpoints.
    pub fn begin_closing(&mut self, id: KeyId) {
        self.open.entry(id).and_modify(|(_, rights)| *rights = Rights::empty());
    }

    /// Frees the id of a region whose keys have all ended.
    pub fn remove(&mut self, id: KeyId) {
        self.open.remove(&id);
    }

    /// Makes a key for a region, within what the endpoint's capabilities allow.
    pub fn expose(&self, id: KeyId, endpoint: &Endpoint) -> Result<()> {
        let (range, rights) = &self.open[&id];
        let rights = *rights & rights_of(endpoint.remote_access());
        let Some(window) = self.window.as_ref().filter(|_| !rights.is_empty()) else {
            return Ok(());
        };
        let key = endpoint.with(|core| core.open_key(Some(id), window, range.clone(), rights));
        key.map(drop).map_err(|error| Errno::NOMEM.explained(error))
    }

    /// Opens every region through an endpoint that has just been enabled.
    pub fn expose_all(&self, endpoint: &Endpoint) -> Result<()> {
        let mut missing = self.open.keys().filter(|&&id| !endpoint.with(|core| core.has_key(id)));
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
