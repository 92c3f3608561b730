//! The room for buffered sends.
//!
//! A message waits in a copy of the library's own. The buffer that the program has attached only limits how many may.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::arguments::Address;
use crate::error::{Result, require};
use crate::library::Library;
use crate::task;

/// That of the process, which serves each communicator that has none.
pub static SHARED: Mutex<Option<Allowance>> = Mutex::new(None);

/// An attached buffer.
#[derive(Clone)]
pub struct Allowance {
    pub address: Address,
    pub size: usize,
    used: Arc<AtomicUsize>,
}

/// The room that one message takes, until this is dropped.
pub struct Reservation(Arc<AtomicUsize>, usize);

impl Allowance {
    pub fn new(address: Address, size: usize) -> Self {
        let is_automatic = address.get::<u8>().addr() == MPI_BUFFER_AUTOMATIC;
        Self { address, size: if is_automatic { 0 } else { size }, used: Arc::default() }
    }

    pub fn reserve(&self, len: usize) -> Result<Reservation> {
        let is_automatic = self.address.get::<u8>().addr() == MPI_BUFFER_AUTOMATIC;
        // An empty message counts too, so that a flush waits for it.
        let (size, room, order) = (self.size, len.max(1), Ordering::Relaxed);
        let add = |used: usize| used.checked_add(room).filter(|&sum| is_automatic || sum <= size);
        let fits = self.used.fetch_update(order, order, add).is_ok();
        require!(
            fits,
            MPI_ERR_BUFFER,
            "the attached buffer of {size} bytes has no room for {len} more"
        );
        Ok(Reservation(self.used.clone(), room))
    }

    /// Waits until every message has been sent.
    pub async fn flush(self, library: Library) -> Result {
        let is_empty = || self.used.load(Ordering::Relaxed) == 0;
        Ok(task::until(library, |_| is_empty().then_some(())).await?)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}
