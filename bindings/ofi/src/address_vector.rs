//! Address vectors. Both kinds are a table, and an `fi_addr_t` is an index in it.
//!
//! Each bound endpoint keeps the same table with its own names for the peers.

use std::collections::BTreeSet;

use byway::Address;

use crate::errno::{Errno, Result};

#[derive(Default)]
pub struct AddressVector {
    addresses: Vec<Option<Address>>,
    vacant: BTreeSet<usize>,
}

impl AddressVector {
    pub fn addresses(&self) -> &[Option<Address>] {
        &self.addresses
    }

    pub fn get(&self, index: usize) -> Result<Address> {
        self.addresses.get(index).copied().flatten().ok_or(Errno::INVAL)
    }

    /// Takes the lowest index that is free.
    pub fn insert(&mut self, address: Address) -> usize {
        let index = self.vacant.pop_first().unwrap_or(self.addresses.len());
        self.addresses.resize(self.addresses.len().max(index + 1), None);
        self.addresses[index] = Some(address);
        index
    }

    pub fn remove(&mut self, index: usize) -> Result<()> {
        self.addresses.get_mut(index).and_then(Option::take).ok_or(Errno::INVAL)?;
        self.vacant.insert(index);
        Ok(())
    }
}
