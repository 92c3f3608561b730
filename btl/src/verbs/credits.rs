//! Credits: a link's sender has at most a window of frames in its receiver's buffers.
//!
//! Every frame returns the credits that its sender owes. If there is no frame to carry them, an
//! update goes once half the window is owed. An update costs no credit, so it cannot deadlock, and
//! earns none, so it is never answered. Each returns half a window that the peer cannot spend
//! before it has read the update, so at most [`UNREAD_UPDATES`] take up buffers.

use std::mem;

/// The receive buffers that a link may fill beyond its window.
pub(super) const UNREAD_UPDATES: u32 = 2;

/// Both directions of one link.
pub(super) struct Credits {
    /// Frames that this end may send.
    available: u32,
    /// The window that the peer granted.
    outward: u32,
    /// Frames received and not yet credited.
    owed: u32,
    /// The window that this end granted.
    inward: u32,
}

impl Credits {
    /// Grants the peer a window. Nothing can be sent until it grants one too.
    pub(super) fn granting(inward: u32) -> Self {
        Self { available: 0, outward: 0, owed: 0, inward }
    }

    pub(super) fn open(&mut self, outward: u32) {
        (self.available, self.outward) = (outward, outward);
    }

    #[inline(always)]
    pub(super) fn can_send(&self) -> bool {
        self.available > 0
    }

    #[inline(always)]
    pub(super) fn spend(&mut self) {
        self.available -= 1;
    }

    /// The credits for an outgoing frame to return. The receive queue must not be low.
    #[inline(always)]
    pub(super) fn repay(&mut self) -> u32 {
        mem::take(&mut self.owed)
    }

    #[inline(always)]
    pub(super) fn is_update_due(&self) -> bool {
        2 * self.owed >= self.inward
    }

    /// Accounts for an incoming frame, or says what is wrong with it.
    #[inline(always)]
    pub(super) fn receive(&mut self, returned: u32, is_update: bool) -> Result<(), &'static str> {
        if returned > self.outward - self.available {
            return Err("credits that it did not owe");
        }
        if !is_update {
            if self.owed == self.inward {
                return Err("a frame for which it had no credit");
            }
            self.owed += 1;
        }
        self.available += returned;
        Ok(())
    }
}
