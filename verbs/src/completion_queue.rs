//! Completion queues, and sleeping until one has something.
//!
//! Each queue has a descriptor of its own, so a notification needs no look-up.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};

use crate::{Completion, Device, Provider, Result, Wake};

/// Where the outcomes of work requests arrive.
///
/// To sleep: [`arm`](Self::arm), [`poll`](Self::poll) once more, wait for the descriptor
/// ([`AsFd`]) to be readable, and [`acknowledge`](Self::acknowledge). The extra poll is needed
/// because a completion that came before arming notifies no one. A notification may be spurious.
pub struct CompletionQueue<P: Provider> {
    cq: P::Cq,
    device: Device<P>,
}

impl<P: Provider> CompletionQueue<P> {
    /// Makes a queue for `depth` completions.
    ///
    /// An overrun is fatal to the queue and its queue pairs. When a queue pair fails, every request
    /// on it completes, signalled or not, so leave room for all of them.
    ///
    /// # Errors
    ///
    /// If `depth` is beyond the device, or the queue's memory cannot be pinned.
    pub fn new(device: &Device<P>, depth: u32) -> Result<Self> {
        device.require("a completion queue's depth", depth, device.limits().completion_depth)?;
        let cq =
            device.pin("create a completion queue", || P::create_cq(device.context(), depth))?;
        Ok(Self { cq, device: device.clone() })
    }

    /// Makes room for `depth` completions, which must be more than before. None is lost.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), and if the device cannot resize a queue. The queue is unchanged.
    pub fn grow(&mut self, depth: u32) -> Result<()> {
        let device = &self.device;
        device.require("a completion queue's depth", depth, device.limits().completion_depth)?;
        device.pin("enlarge a completion queue", || P::grow_cq(&mut self.cq, depth))
    }

    /// Moves the oldest completions to the front of `batch`, and counts them. It never blocks.
    ///
    /// # Errors
    ///
    /// If the queue has overrun or the device has failed. Not every device reports these here; all
    /// raise an [`Event`](crate::Event).
    #[inline]
    pub fn poll(&mut self, batch: &mut [Completion]) -> Result<usize> {
        P::poll(&mut self.cq, batch).map_err(|cause| self.device.error("poll completions", cause))
    }

    /// Asks for the descriptor to become readable, once, on the next such completion.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn arm(&mut self, wake: Wake) -> Result<()> {
        P::arm(&mut self.cq, wake).map_err(|cause| self.device.error("ask to be notified", cause))
    }

    /// Makes the descriptor unreadable again, and says whether it was readable. It never blocks.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn acknowledge(&mut self) -> Result<bool> {
        P::acknowledge(&mut self.cq)
            .map_err(|cause| self.device.error("read a notification", cause))
    }

    pub(crate) fn handle(&self) -> &P::Cq {
        &self.cq
    }
}

impl<P: Provider> AsFd for CompletionQueue<P> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.cq.as_fd()
    }
}

impl<P: Provider> fmt::Debug for CompletionQueue<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.device).finish()
    }
}
