//! One rank's part of a window, as an origin knows it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use byway::{LockKind, Peer};
use byway_pml::{AttachmentId, KeyId, OpId, Started};

use crate::error::Result;
use crate::library::{Core, Library};
use crate::task;

/// The states of a gate. It is `OPENING` while a thread attaches or locks, and open in the two after that.
pub const CLOSED: u8 = 0;
pub const OPENING: u8 = 1;
pub const ACTIVE: u8 = 2;
pub const PASSIVE: u8 = 3;

pub struct Target {
    gate: AtomicU8,
    /// It is there whenever the gate is open.
    attachment: OnceLock<AttachmentId>,
    key: KeyId,
    pub peer: Peer,
    /// The bytes in a unit of displacement.
    pub unit: i64,
    pub size: usize,
}

impl Target {
    pub fn new(peer: Peer, [key, unit, size]: [u64; 3]) -> Self {
        let (gate, attachment) = (CLOSED.into(), OnceLock::new());
        Self { gate, attachment, key: KeyId(key), peer, unit: unit as i64, size: size as usize }
    }

    #[inline(always)]
    pub fn gate(&self) -> u8 {
        self.gate.load(Ordering::Acquire)
    }

    pub fn set_gate(&self, state: u8) {
        self.gate.store(state, Ordering::Release);
    }

    #[inline(always)]
    pub fn attachment(&self) -> Option<AttachmentId> {
        self.attachment.get().copied()
    }

    fn attach(&self, library: Library) -> Result<AttachmentId> {
        let (id, attaching) = library.with(|core| core.attach_by_id(self.peer, self.key))?;
        if let Err(error) = task::finish(library, attaching)? {
            library.worker().with(|core| core.release(id))?;
            return Err(error.into());
        }
        Ok(*self.attachment.get_or_init(|| id))
    }

    /// Gives the claim on the lock, if one is wanted. Only the thread that is opening the gate calls it.
    pub fn attach_and_lock(
        &self,
        library: Library,
        kind: Option<LockKind>,
    ) -> Result<Option<OpId>> {
        let id = self.attachment().map_or_else(|| self.attach(library), Ok)?;
        let Some(kind) = kind else { return Ok(None) };
        let claim = library.with(|core| core.lock(id, kind))?;
        // A lock is refused only when its attachment has ended, and then there is nothing to unlock.
        task::finish(library, claim)??;
        Ok(Some(claim))
    }

    /// A local flush does not say whether the gets before it have failed, but then the attachment has ended.
    #[inline(always)]
    pub fn check_attached(&self, core: &mut Core) -> byway::Result<()> {
        self.attachment().map_or(Ok(()), |it| core.check_attached(it))
    }

    #[inline(always)]
    pub fn start_flush(&self, core: &mut Core, is_local: bool) -> byway::Result<Started> {
        if !is_local {
            return core.flush(self.peer);
        }
        self.check_attached(core)?;
        core.flush_local(Some(self.peer))
    }
}
