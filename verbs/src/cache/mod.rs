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
mod threads;
mod userfaultfd;
mod watcher;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, mem};

use byway_process::{explained, lock, warn_once};

use self::admission::Refusals;
use self::discards::{Discards, GracePeriod};
use self::table::Table;
use self::tenant::overlap;
pub(crate) use self::tenant::{Request, Tenant};
use self::threads::Threads;
use self::userfaultfd::Probe;
use self::watcher::Watcher;
use crate::per_process::PerProcess;
use crate::provider::Backend;

/// What a cache of registrations would probably do if it were asked for some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// It would find a registration that it has kept, at next to no cost.
    Cached,
    /// It would register the memory, and keep the registration.
    Willing,
    /// It would register the memory for this once.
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

#[derive(Default)]
pub(crate) struct Cache {
    /// Whether the system has been found to allow no watcher.
    is_blind: AtomicBool,
    /// Held while a watcher starts or stops, so that there are never two. Its threads never take it.
    threads: Mutex<Option<Threads>>,
    /// The reader of events never takes this, so its holder may allocate and free.
    state: Mutex<State>,
    /// Held while retired regions are deregistered, so that others can wait for the room.
    disposal: Mutex<()>,
    grace_period: Mutex<GracePeriod>,
}

#[derive(Default)]
struct State {
    /// The tenants that have leased in this process. The watcher stops when the last one goes.
    tenants: BTreeSet<u64>,
    watcher: Option<Arc<Watcher>>,
    /// By [`Backend::memlock_account`].
    tables: BTreeMap<usize, Table>,
    /// How much of the watcher's log has been applied.
    position: u64,
    discards: Discards,
    refusals: Refusals,
    /// Regions that have left their tables, to be dropped outside the lock.
    retired: Vec<Region>,
}

impl State {
    fn table(&mut self, tenant: &Tenant) -> (&mut Table, &mut Vec<Region>) {
        (self.tables.entry(tenant.account).or_default(), &mut self.retired)
    }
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
    /// This process's.
    pub(crate) fn get() -> &'static Self {
        static CACHE: PerProcess<Cache> = PerProcess::new();
        CACHE.get()
    }

    /// Whether memory can be watched. If so, the watcher runs for as long as the tenant lives.
    pub(crate) fn can_watch(&'static self, tenant: &Tenant) -> bool {
        let state = lock(&self.state);
        if state.tenants.contains(&tenant.id) && (state.watcher.is_some() || self.is_blind()) {
            return state.watcher.is_some();
        }
        drop(state);
        let mut threads = lock(&self.threads);
        lock(&self.state).tenants.insert(tenant.id);
        if threads.is_none() && !self.is_blind() {
            *threads = self.start().inspect_err(|cause| self.note_failure(cause)).ok();
        }
        threads.is_some()
    }

    fn start(&'static self) -> io::Result<Threads> {
        let watcher = Arc::new(Watcher::new()?);
        let threads = Threads::start(&watcher, || self.dispose())?;
        lock(&self.state).watcher = Some(watcher);
        Ok(threads)
    }

    /// After a shortage, the next lease tries again.
    fn note_failure(&self, cause: &io::Error) {
        let is_lasting = cause.kind() == io::ErrorKind::Unsupported;
        self.is_blind.store(is_lasting, Ordering::Relaxed);
        let when = if is_lasting { "" } else { " for now" };
        warn_once(&format!("registration cache{when}"), || {
            format!(
                "large buffers are slow on RDMA{when}, because their registrations cannot be kept: \
                 {}. BYWAY_VERBS_CACHE=0 silences this",
                explained(cause)
            )
        });
    }

    fn is_blind(&self) -> bool {
        self.is_blind.load(Ordering::Relaxed)
    }

    /// Locks the state, and applies to it every change that has been logged.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut guard = lock(&self.state);
        let State { watcher, position, tables, retired, discards, .. } = &mut *guard;
        if let Some(watcher) = watcher {
            *position = watcher.log().read(*position, |change| {
                tables.values_mut().for_each(|table| table.invalidate(&change.pages, retired));
                if change.is_discard {
                    discards.add(change.pages);
                }
            });
        }
        guard
    }

    /// Deregisters what was kept of pages that have gone with no event.
    fn forget(&self, pages: &Range<usize>) {
        let mut state = self.state();
        let State { tables, retired, .. } = &mut *state;
        tables.values_mut().for_each(|table| table.invalidate(pages, retired));
        self.dispose_of(state);
    }

    fn guess(&self, request: &Request<'_>) -> Caching {
        let mut state = self.state();
        if state.table(request.tenant).0.covers(request) {
            Caching::Cached
        } else if state.refusals.recalls(&request.pages()) {
            Caching::Unwilling
        } else if state.table(request.tenant).0.admits(request) {
            Caching::Willing
        } else {
            drop(state);
            request.tenant.turn_away();
            Caching::Unwilling
        }
    }

    /// A registration that serves the request, and is certainly not stale.
    pub(crate) fn find(&self, request: &Request<'_>) -> Option<Region> {
        let mut state = self.state();
        let (key, region, pieces) = state.table(request.tenant).0.find(request)?;
        let watcher = state.watcher.clone();
        drop(state);
        for piece in &*pieces {
            match watcher.as_ref()?.probe(piece, request.patience()) {
                Probe::Watched => {}
                Probe::Changing => return None,
                Probe::Unwatched => {
                    self.forget(piece);
                    return None;
                }
            }
        }
        // Every change that began before the probe is now in the log.
        self.state().table(request.tenant).0.touch(key).then_some(region)
    }

    /// Watches the memory and makes room for it, if it is to be kept.
    pub(crate) fn prepare(&self, request: &Request<'_>) -> Option<Ticket> {
        let pages = request.pages();
        let watcher = lock(&self.state).watcher.clone();
        // The unmapping that freed these addresses must not count against the new registration.
        if watcher.as_ref().is_some_and(|watcher| !watcher.log().settle(request.patience())) {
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
        let forget = |mapping: &Range<usize>| self.forget(mapping);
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
    pub(crate) fn keep(&self, request: &Request<'_>, ticket: Ticket, region: Region) {
        let pages = request.pages();
        let mut state = self.state();
        let mut has_changed = false;
        if let Some(watcher) = &state.watcher {
            watcher.log().read(ticket.position, |it| has_changed |= overlap(&it.pages, &pages));
        }
        let (table, retired) = state.table(request.tenant);
        if !has_changed {
            table.insert(request, ticket.pieces, region, retired);
        }
        self.dispose_of(state);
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

    /// Deregisters all that a domain has here, and stops the watcher if no other needs it.
    ///
    /// The reaper never comes here, and so never joins itself: the regions that it drops hold no tenant.
    fn dismiss(&self, tenant: &Tenant) {
        let mut state = self.state();
        let (table, retired) = state.table(tenant);
        if table.dismiss(tenant, retired) {
            state.tables.remove(&tenant.account);
        }
        drop(state);
        self.dispose();

        let mut threads = lock(&self.threads);
        let mut state = lock(&self.state);
        if state.tenants.remove(&tenant.id) && state.tenants.is_empty() {
            drop(state);
            *threads = None;
            // The discards stay, with the last that were logged, since one may outlast the watcher.
            let mut state = self.state();
            (state.watcher, state.position, state.refusals) = Default::default();
        }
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
