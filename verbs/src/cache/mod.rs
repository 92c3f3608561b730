//! The registration cache: one for the process, since a range of memory takes one userfaultfd.
//!
//! A registration pins pages, and goes stale when other pages take their addresses. It is kept only
//! while these hold:
//!
//! - Its memory was watched, and nothing was about to discard it, from before it was pinned.
//! - No change to its pages has been logged since then.
//! - At each hit, the kernel says that it is still watched and that no change waits to be logged.
//!
//! Whatever is in doubt is registered for the one lease. `docs/registration.md` is the manual.

mod admission;
mod discards;
mod log;
mod maps;
mod table;
mod tenant;
mod userfaultfd;
mod watcher;

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use byway_process::{Origin, warn_once};

use self::admission::Refusals;
use self::discards::{Discards, GracePeriod};
use self::table::Table;
use self::tenant::overlap;
pub(crate) use self::tenant::{Request, Tenant};
use self::userfaultfd::Probe;
use self::watcher::Watcher;
use crate::provider::Backend;

/// How long the thread that deregisters lets changes gather.
const REAPER_PAUSE: Duration = Duration::from_millis(10);

/// What the registration cache would probably do with a [`Lease`](crate::Lease) of some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// It has a registration that covers the memory.
    Cached,
    /// It would register the memory, and keep the registration.
    Willing,
    /// The memory would be registered for the one lease.
    Unwilling,
}

/// A `MemoryRegion` of any provider. Its last holder deregisters it.
type Region = Arc<dyn Any + Send + Sync>;

/// A registration's pages, cut at the ends of their mappings. Memory paged on demand has none.
type Pieces = Arc<[Range<usize>]>;

/// Leave to keep a registration that is about to be made.
pub(crate) struct Ticket {
    /// Where the log stood before the memory was found to be watched.
    position: u64,
    pieces: Pieces,
}

pub(crate) struct Cache {
    origin: Origin,
    watcher: OnceLock<Option<Watcher>>,
    /// The reader of events never takes this, so its holder may allocate and free.
    state: Mutex<State>,
    /// Held while retired regions are deregistered, so that others can wait for the room.
    disposal: Mutex<()>,
    grace_period: Mutex<GracePeriod>,
}

#[derive(Default)]
struct State {
    /// By [`Backend::memlock_account`].
    tables: BTreeMap<usize, Table>,
    /// How much of the log has been applied.
    position: u64,
    discards: Discards,
    refusals: Refusals,
    /// Regions that have left their tables, to be dropped outside the lock.
    retired: Vec<Region>,
}

impl State {
    fn invalidate(&mut self, pages: &Range<usize>) {
        self.tables.values_mut().for_each(|table| table.invalidate(pages, &mut self.retired));
    }

    fn table(&mut self, tenant: &Tenant) -> (&mut Table, &mut Vec<Region>) {
        (self.tables.entry(tenant.account).or_default(), &mut self.retired)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes a call that pins memory, and evicts registrations for as long as it fails for want of room.
pub(crate) fn evicting<P: Backend, T>(
    context: &P::Context,
    mut call: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let mut count = 1;
    loop {
        match call() {
            Err(cause) if cause.raw_os_error() == Some(libc::ENOMEM) => {}
            outcome => return outcome,
        }
        if !Cache::get().evict(P::memlock_account(context), count) {
            // Retired regions have gone, and another thread may have evicted the rest.
            return call();
        }
        count = count.saturating_mul(2);
    }
}

impl Cache {
    /// This process's. A forked child leaves its parent's alone, whose locks may be held for ever.
    pub(crate) fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Cache> = AtomicPtr::new(ptr::null_mut());
        loop {
            let current = CURRENT.load(Ordering::Acquire);
            // SAFETY: only leaked caches are stored.
            if let Some(cache) = unsafe { current.as_ref() }.filter(|it| it.origin.is_here()) {
                return cache;
            }
            let new = Box::into_raw(Box::new(Self {
                origin: Origin::here(),
                watcher: OnceLock::new(),
                state: Mutex::default(),
                disposal: Mutex::default(),
                grace_period: Mutex::default(),
            }));
            if CURRENT.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).is_err()
            {
                // SAFETY: it was just made, and never shared.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    /// The watcher, which the first call starts.
    fn watcher(&'static self) -> Option<&'static Watcher> {
        let reap = || {
            loop {
                thread::park();
                self.dispose();
                thread::sleep(REAPER_PAUSE);
            }
        };
        let warn = |cause: &io::Error| {
            warn_once("registration cache", || {
                format!(
                    "large buffers are slow on RDMA, because their registrations cannot be kept: \
                     {cause}. BYWAY_VERBS_CACHE=0 silences this"
                )
            });
        };
        self.watcher.get_or_init(|| Watcher::start(reap).inspect_err(warn).ok()).as_ref()
    }

    /// Whether memory can be watched. The first call finds out.
    pub(crate) fn can_watch(&'static self) -> bool {
        self.watcher().is_some()
    }

    /// Whether the watcher has been found not to start.
    fn is_blind(&self) -> bool {
        matches!(self.watcher.get(), Some(None))
    }

    /// Locks the state, and applies to it every change that has been logged.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        if let Some(Some(watcher)) = self.watcher.get() {
            state.position = watcher.log().read(state.position, |change| {
                state.invalidate(&change.pages);
                if change.is_discard {
                    state.discards.add(change.pages);
                }
            });
        }
        state
    }

    fn guess(&self, request: &Request<'_>) -> Caching {
        let mut state = self.state();
        if state.table(request.tenant).0.covers(request) {
            Caching::Cached
        } else if !state.refusals.recalls(&request.pages())
            && state.table(request.tenant).0.admits(request)
        {
            Caching::Willing
        } else {
            Caching::Unwilling
        }
    }

    /// A registration that serves the request, and is certainly not stale.
    pub(crate) fn find(&'static self, request: &Request<'_>) -> Option<Region> {
        let (key, region, pieces) = self.state().table(request.tenant).0.find(request)?;
        for piece in &*pieces {
            match self.watcher()?.probe(piece, request.patience()) {
                Probe::Watched => {}
                Probe::Changing => return None,
                Probe::Unwatched => {
                    self.state().invalidate(piece);
                    return None;
                }
            }
        }
        // Every change that began before the probe is now in the log.
        self.state().table(request.tenant).0.touch(key).then_some(region)
    }

    /// Watches the memory and makes room for it, if it is to be kept.
    pub(crate) fn prepare(&'static self, request: &Request<'_>) -> Option<Ticket> {
        let pages = request.pages();
        let watcher = self.watcher();
        // The unmapping that freed these addresses must not count against the new registration.
        if watcher.is_some_and(|watcher| !watcher.log().settle(request.patience())) {
            return None;
        }
        let mut state = self.state();
        if state.refusals.recalls(&pages) || !state.table(request.tenant).0.admits(request) {
            return None;
        }
        if state.discards.threaten(&pages) {
            drop(state);
            self.outlast_discards();
            state = self.state();
            (!state.discards.threaten(&pages)).then_some(())?;
        }
        let position = state.position;
        drop(state);

        // A mapping that is not watched, where a registration is, came there with no event.
        let forget = |mapping: &Range<usize>| self.state().invalidate(mapping);
        let pieces = match watcher.map(|it| it.watch(&pages, request.patience(), forget)) {
            None => Arc::default(),
            Some(Ok(pieces)) => pieces?.into(),
            Some(Err(refused)) => {
                self.state().refusals.add(refused);
                return None;
            }
        };
        let mut state = self.state();
        let (table, retired) = state.table(request.tenant);
        let has_room = table.make_room(request, retired);
        self.dispose_of(state);
        has_room.then_some(Ticket { position, pieces })
    }

    /// Keeps a new registration, which has the request's rights, unless its memory has changed.
    pub(crate) fn keep(&self, request: &Request<'_>, ticket: Ticket, region: Region) -> bool {
        let pages = request.pages();
        let mut state = self.state();
        let mut has_changed = false;
        if let Some(Some(watcher)) = self.watcher.get() {
            watcher.log().read(ticket.position, |it| has_changed |= overlap(&it.pages, &pages));
        }
        let (table, retired) = state.table(request.tenant);
        let is_kept = !has_changed && table.insert(request, ticket.pieces, region, retired);
        self.dispose_of(state);
        is_kept
    }

    /// Forgets the discards that are known to be over. It waits for no thread.
    fn outlast_discards(&self) {
        let Ok(mut period) = self.grace_period.try_lock() else { return };
        let count = self.state().discards.count();
        if let Some(count) = period.advance(count) {
            self.state().discards.forget(count);
        }
    }

    /// Deregisters up to `count` idle regions, and says whether there were any.
    fn evict(&self, account: usize, count: usize) -> bool {
        let mut state = self.state();
        let State { tables, retired, .. } = &mut *state;
        let evicted = tables
            .get_mut(&account)
            .map_or(0, |table| (0..count).take_while(|_| table.evict(retired)).count());
        drop(state);
        self.dispose();
        evicted > 0
    }

    /// Deregisters all that a domain has here.
    fn dismiss(&self, tenant: &Tenant) {
        let mut state = self.state();
        let (table, retired) = state.table(tenant);
        if table.dismiss(tenant, retired) {
            state.tables.remove(&tenant.account);
        }
        drop(state);
        self.dispose();
    }

    fn dispose_of(&self, state: MutexGuard<'_, State>) {
        if !state.retired.is_empty() {
            drop(state);
            self.dispose();
        }
    }

    /// Returns once every region that has been retired, and that no lease holds, is deregistered.
    fn dispose(&self) {
        let _disposal = lock(&self.disposal);
        let retired = mem::take(&mut self.state().retired);
        drop(retired);
    }
}
