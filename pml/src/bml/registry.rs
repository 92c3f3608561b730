//! Memory that stays registered, and that any transfer from or to it finds by its address.
//!
//! This is no cache: an entry belongs to memory that Byway owns, and goes before the memory does.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use byway_btl::{Access, Btl, Error, Region};

use super::{Grant, Rails};

/// Each file that is kept for peers to map takes a descriptor.
const MAX_FILES: usize = 128;

struct Entry {
    len: usize,
    grant: Grant,
    file: Option<OwnedFd>,
}

#[derive(Default)]
pub struct Registry {
    by_start: BTreeMap<usize, Entry>,
    files: usize,
}

impl Registry {
    fn entry(&self, memory: *mut [u8]) -> Option<(&Entry, usize)> {
        let (start, entry) = self.by_start.range(..=memory.addr()).next_back()?;
        let offset = memory.addr() - start;
        (offset + memory.len() <= entry.len).then_some((entry, offset))
    }

    /// The registrations of the range that holds `memory`, and where in that range it lies.
    pub fn find(&self, memory: *mut [u8]) -> Option<(&Grant, usize)> {
        self.entry(memory).map(|(entry, offset)| (&entry.grant, offset))
    }

    /// Whether `memory` lies in a file that a local peer can map.
    pub fn is_mappable(&self, memory: *mut [u8]) -> bool {
        self.entry(memory).is_some_and(|(entry, _)| entry.file.is_some())
    }
}

impl<B: Btl> Rails<B> {
    /// # Safety
    /// The memory must be writable, and overlap no other entry, until it is
    /// [unregistered](Self::unregister).
    pub unsafe fn register(
        &mut self,
        memory: *mut [u8],
        file: Option<OwnedFd>,
    ) -> Result<(), Error> {
        let access = Access {
            local_write: true,
            remote_read: true,
            remote_write: true,
            remote_atomic: false,
        };
        if !memory.is_empty() {
            let file = file.filter(|_| self.registry.files < MAX_FILES);
            let region = Region::new(memory, file.as_ref().map(|it| (it.as_fd(), 0)), access);
            // SAFETY: passed on to the caller.
            let grant = unsafe { Grant::everywhere(self, region)? };
            self.registry.files += usize::from(file.is_some());
            self.registry.by_start.insert(memory.addr(), Entry { len: memory.len(), grant, file });
        }
        Ok(())
    }

    pub fn unregister(&mut self, memory: *mut [u8]) {
        if !memory.is_empty()
            && let Some(mut entry) = self.registry.by_start.remove(&memory.addr())
        {
            entry.grant.revoke(self);
            self.registry.files -= usize::from(entry.file.is_some());
        }
    }
}
