//! The keys of this process's communicators.
//!
//! A key is a hash of 47 bits. If two ever came out alike, their messages would be mixed up, so the second is refused.

use std::collections::BTreeSet;
use std::sync::Mutex;

use byway::Group;
use byway_process::lock;

use crate::abi::MPI_ERR_INTERN;
use crate::error::{Result, require};
use crate::library::Library;

static IN_USE: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// A group's key, which no other can have until this is dropped.
pub struct Key(u64);

impl Key {
    pub fn claim(library: Library, group: &Group) -> Result<Self> {
        let key = library.with(|core| core.group_key(group))?;
        let is_new = lock(&IN_USE).insert(key);
        require!(
            is_new,
            MPI_ERR_INTERN,
            "by a rare chance, the new communicator's hash is another's"
        );
        Ok(Self(key))
    }

    pub fn get(&self) -> u64 {
        self.0
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        lock(&IN_USE).remove(&self.0);
    }
}
