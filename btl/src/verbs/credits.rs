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
    /// Frames that this end has sent, and whose credits have not come back.
    spent: u32,
    /// The window that the peer granted.
    outward: u32,
    /// Frames received and not yet credited.
    owed: u32,
    /// The window that this end granted, and half of it.
    inward: u32,
    update_at: u32,
}

impl Credits {
    /// Grants the peer a window. Nothing can be sent until it grants one too.
    pub(super) fn granting(inward: u32) -> Self {
        Self { spent: 0, outward: 0, owed: 0, inward, update_at: inward.div_ceil(2) }
    }

    pub(super) fn open(&mut self, outward: u32) {
        self.outward = outward;
    }

    #[inline(always)]
    pub(super) fn can_send(&self) -> bool {
        self.spent < self.outward
    }

    #[inline(always)]
    pub(super) fn spend(&mut self) {
        self.spent += 1;
    }

    /// The credits for an outgoing frame to return.
    #[inline(always)]
    pub(super) fn repay(&mut self) -> u32 {
        mem::take(&mut self.owed)
    }

    #[inline(always)]
    pub(super) fn is_update_due(&self) -> bool {
        self.owed >= self.update_at
    }

    /// Takes the credits that the peer returned, or says what is wrong with them.
    #[inline(always)]
    pub(super) fn take_back(&mut self, returned: u32) -> Result<(), &'static str> {
        self.spent = self.spent.checked_sub(returned).ok_or("credits that it did not owe")?;
        Ok(())
    }

    /// Counts an incoming frame that is not an update. Says whether an update is now due, or what
    /// is wrong with the frame.
    #[inline(always)]
    pub(super) fn count_frame(&mut self) -> Result<bool, &'static str> {
        self.owed += 1;
        if !self.is_update_due() {
            return Ok(false);
        }
        std::hint::cold_path();
        if self.owed > self.inward { Err("a frame for which it had no credit") } else { Ok(true) }
    }
}
