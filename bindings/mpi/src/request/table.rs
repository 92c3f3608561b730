//! The table of requests. The engine's lock guards it, so a request costs no lock or atomic of its own.

use std::cell::UnsafeCell;
use std::sync::Arc;

use super::{Active, Custom, Restart, Work};
use crate::abi::*;
use crate::buffer::Keep;
use crate::comm::Comm;
use crate::error::{Result, Subject, require};
use crate::handle::{Kept, Ref, invalid};
use crate::library::{Core, Library};

/// The handle of the first slot. The rest follow.
const FIRST: u32 = 3 << 30 | MPI_Request::KIND << 26;
const LIMIT: usize = 1 << 26;

/// The handle of every send that was done at once. It has no slot.
pub const COMPLETE: MPI_Request = MPI_Request::new(1 << 30 | MPI_Request::KIND << 26 | 1);

pub(super) struct Slot {
    pub work: Work,
    pub subject: Subject,
    /// Most requests have none. It must be dropped outside the engine.
    pub extra: Option<Box<Extra>>,
}

#[derive(Default)]
pub(super) struct Extra {
    pub keep: Keep,
    pub custom: Option<Arc<dyn Custom>>,
    pub restart: Option<Restart>,
    /// The subject, if the program has freed it.
    pub comm: Option<Kept<Comm>>,
}

impl Slot {
    /// Gives it other work, and gives back what it had.
    pub fn replace(&mut self, mut active: Active) -> Active {
        let extra = self.extra.get_or_insert_default();
        std::mem::swap(&mut self.work, &mut active.work);
        std::mem::swap(&mut extra.keep, &mut active.keep);
        std::mem::swap(&mut extra.custom, &mut active.custom);
        active
    }

    pub fn custom(&self) -> Option<&Arc<dyn Custom>> {
        self.extra.as_ref()?.custom.as_ref()
    }

    pub fn comm(&self) -> Option<Ref<'_, Comm>> {
        let Subject::Comm(handle) = self.subject else { return None };
        Ref::look_up(handle)
    }
}

pub(super) struct Table(slab::Slab<Slot>);

impl Table {
    #[inline(always)]
    fn key(handle: MPI_Request) -> usize {
        handle.bits().wrapping_sub(FIRST) as usize
    }

    #[inline(always)]
    pub fn add(
        &mut self,
        work: Work,
        subject: Subject,
        extra: Option<Box<Extra>>,
    ) -> Result<MPI_Request> {
        require!(self.0.vacant_key() < LIMIT, MPI_ERR_OTHER, "{LIMIT} requests exist already");
        Ok(MPI_Request::new(FIRST + self.0.insert(Slot { work, subject, extra }) as u32))
    }

    #[inline(always)]
    pub fn find(&mut self, handle: MPI_Request) -> Option<&mut Slot> {
        self.0.get_mut(Self::key(handle))
    }

    pub fn get(&mut self, handle: MPI_Request) -> Result<&mut Slot> {
        self.find(handle).ok_or_else(|| invalid(handle, &"request"))
    }

    #[inline(always)]
    pub fn remove(&mut self, handle: MPI_Request) -> Result<Option<Box<Extra>>> {
        let slot = self.0.try_remove(Self::key(handle));
        slot.map(|it| it.extra).ok_or_else(|| invalid(handle, &"request"))
    }
}

struct Guarded(UnsafeCell<Table>);

// SAFETY: it is reached only from inside the process's one engine.
unsafe impl Sync for Guarded {}

static TABLE: Guarded = Guarded(UnsafeCell::new(Table(slab::Slab::new())));

/// The table, for a caller that is inside the engine. Such calls must not be nested.
#[inline(always)]
pub(super) fn in_table<T>(core: &mut Core, work: impl FnOnce(&mut Core, &mut Table) -> T) -> T {
    // SAFETY: one thread at a time has a core, and only this module's parent calls this, never from `work`.
    work(core, unsafe { &mut *TABLE.0.get() })
}

pub(super) fn with_table<T>(
    library: Library,
    work: impl FnOnce(&mut Core, &mut Table) -> Result<T>,
) -> Result<T> {
    library.worker().with(|core| in_table(core, work))?
}

/// Makes a request of an operation that has nothing to keep, from inside the engine.
#[inline(always)]
pub fn add_in(core: &mut Core, work: Work, subject: impl Into<Subject>) -> Result<MPI_Request> {
    in_table(core, |_, table| table.add(work, subject.into(), None))
}

/// Has the requests on a communicator keep it, since the program is about to free it.
pub fn keep_for_requests(comm: Ref<Comm>) -> Result {
    with_table(comm.library, |_, Table(slots)| {
        let len = slots.len();
        let slots = slots.iter_mut().take(len).map(|it| it.1);
        for slot in slots.filter(|it| it.subject == comm.handle().into()) {
            slot.extra.get_or_insert_default().comm = Some(comm.keep());
        }
        Ok(())
    })
}
