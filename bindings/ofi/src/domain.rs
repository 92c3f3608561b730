//! A domain: all of its objects, behind one lock.
//!
//! Control calls may come from any thread at any time, so they take the lock's mutex. Under
//! `FI_THREAD_DOMAIN` the application serialises the other calls, which then enter by the bias.
//!
//! A thread that waits holds the lock only while it polls. It is woken by its endpoints' activity, and
//! by any call on the domain that does more than read completions.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use byway::{Address, Config, Listen};
use byway_pml::{BiasedLock, KeyId, Watch, wait_on_workers};
use slab::Slab;

use crate::address_vector::AddressVector;
use crate::endpoint::{Completions, Endpoint, Entered};
use crate::errno::{Errno, Result};
use crate::region::Regions;
use crate::resources::Resources;
use crate::sys::*;

/// Each of a fabric's objects holds a clone, which keeps the fabric from being closed.
pub type FabricRef = Arc<()>;

pub struct Domain {
    lock: BiasedLock<Objects>,
    is_serialised: bool,
    config: Config,
    _fabric: FabricRef,
}

/// What a domain's lock guards.
#[derive(Default)]
pub struct Objects {
    pub endpoints: Slab<Endpoint>,
    pub completions: Completions,
    pub vectors: Resources<AddressVector>,
    regions: Regions,
    /// The endpoints that have left the slab and are still closing, with their keys alive.
    closing: usize,
    /// The threads that are asleep in a wait.
    sleepers: Vec<Waker>,
}

/// Names one of a domain's objects, by its key among those of its kind.
pub struct Handle {
    pub domain: Arc<Domain>,
    pub key: usize,
}

impl Domain {
    pub fn new(fabric: FabricRef, caps: u64, is_serialised: bool) -> Result<Self> {
        let mut config = Config::from_env().map_err(|error| Errno::INVAL.explained(error))?;
        // Unless the user, the program or its launcher says otherwise, the job may span hosts.
        let is_chosen = std::env::var("BYWAY_LISTEN").is_ok_and(|place| !place.trim().is_empty());
        if !is_chosen
            && caps & (FI_LOCAL_COMM | FI_REMOTE_COMM) != FI_LOCAL_COMM
            && !crate::launcher::has_one_host()
        {
            config.listen = Listen::Any;
        }
        Ok(Self {
            lock: BiasedLock::new(Objects::default()),
            is_serialised,
            config,
            _fabric: fabric,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Enters for a call that moves data or reads completions.
    ///
    /// # Safety
    /// The application must keep to the domain's threading model.
    #[inline(always)]
    pub unsafe fn data<T>(&self, work: impl FnOnce(&mut Objects) -> T) -> T {
        // SAFETY: passed on to the caller.
        let mut objects = unsafe {
            match self.is_serialised {
                true => self.lock.try_enter().unwrap_or_else(|| self.lock.enter()),
                false => self.lock.lock(),
            }
        };
        work(&mut objects)
    }

    /// Enters from any thread.
    pub fn control<T>(&self, work: impl FnOnce(&mut Objects) -> T) -> T {
        let mut objects = self.lock.lock();
        objects.wake_sleepers();
        work(&mut objects)
    }

    /// Adds an object, whose key `insert` gives.
    pub fn insert(self: &Arc<Self>, insert: impl FnOnce(&mut Objects) -> usize) -> Handle {
        Handle { domain: self.clone(), key: self.control(insert) }
    }

    fn close_deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.config.close_timeout)
    }

    /// Closes an endpoint. That may wait for peers, so it is done outside the lock.
    pub fn close_endpoint(&self, key: usize) {
        let endpoint = self.control(|objects| {
            objects.completions.queues.unbind(key);
            objects.completions.counters.unbind(key);
            objects.vectors.unbind(key);
            objects.closing += 1;
            objects.endpoints.remove(key)
        });
        endpoint.close(self.close_deadline());
        self.control(|objects| objects.closing -= 1);
    }

    /// Waits until no peer can touch a region's memory, which the application may then free.
    pub fn close_region(&self, id: KeyId) -> Result<()> {
        self.control(|objects| objects.revoke_region(id));
        let closed = wait_on_workers(self.close_deadline(), |watch| {
            let objects = &mut *self.lock.lock();
            watch.add_waker_to(&mut objects.sleepers);
            for (_, endpoint) in &objects.endpoints {
                watch.add(endpoint.worker());
                endpoint.with(|core| core.progress());
            }
            // An endpoint that is closing may have a key to the region until it is gone.
            (objects.closing == 0 && !objects.has_key(id)).then(|| objects.regions.remove(id))
        });
        closed.ok_or(Errno::BUSY)
    }
}

impl Objects {
    #[cold]
    pub fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(Waker::wake);
    }

    /// Enters an endpoint to start or cancel an operation, which may complete at once.
    #[inline(always)]
    pub fn enter<T>(&mut self, key: usize, work: impl FnOnce(&mut Entered) -> T) -> T {
        if !self.sleepers.is_empty() {
            self.wake_sleepers();
        }
        self.endpoints[key].enter(&mut self.completions, work)
    }

    /// Polls the endpoints that are `bound` to a queue or a counter.
    #[inline(always)]
    pub fn progress(&mut self, extra_polls: u32, bound: impl Fn(&Completions) -> &[usize]) {
        let mut next = 0;
        while let Some(&key) = bound(&self.completions).get(next) {
            self.endpoints[key].enter(
                &mut self.completions,
                #[inline(always)]
                |it| it.progress(extra_polls),
            );
            next += 1;
        }
    }

    /// Has a wait woken by the endpoints that are `bound` to a queue or a counter, and by other calls.
    pub fn watch(&mut self, watch: &mut Watch, bound: impl Fn(&Completions) -> &[usize]) {
        watch.add_waker_to(&mut self.sleepers);
        bound(&self.completions).iter().for_each(|&key| watch.add(self.endpoints[key].worker()));
    }

    pub fn enable(&mut self, key: usize) -> Result<()> {
        self.endpoints[key].enable()?;
        self.regions.expose_all(&self.endpoints[key])
    }

    pub fn insert_address(&mut self, vector: usize, address: Address) -> fi_addr_t {
        let index = self.vectors[vector].insert(address);
        self.set_peers(vector, index, Some(address));
        index as fi_addr_t
    }

    /// The connection stays: another index may name the peer, and it may still send.
    pub fn remove_address(&mut self, vector: usize, index: fi_addr_t) -> Result<()> {
        self.vectors[vector].remove(index as usize)?;
        self.set_peers(vector, index as usize, None);
        Ok(())
    }

    fn set_peers(&mut self, vector: usize, index: usize, address: Option<Address>) {
        for &key in self.vectors.endpoints(vector) {
            self.endpoints[key].set_peer(index, address);
        }
    }

    /// # Safety
    /// The range must stay mapped, for what `access` allows, until the region is closed.
    pub unsafe fn open_region(
        &mut self,
        id: KeyId,
        range: Range<usize>,
        access: u64,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.regions.insert(id, range, access)? };
        let exposed = self.endpoints.iter().try_for_each(|(_, it)| self.regions.expose(id, it));
        if exposed.is_err() {
            self.revoke_region(id);
            (!self.has_key(id)).then(|| self.regions.remove(id));
        }
        exposed
    }

    fn revoke_region(&mut self, id: KeyId) {
        self.regions.begin_closing(id);
        for (_, endpoint) in &self.endpoints {
            endpoint.with(|core| {
                let started = core.revoke(&[id]);
                core.forget(started);
            });
        }
    }

    fn has_key(&self, id: KeyId) -> bool {
        self.endpoints.iter().any(|(_, it)| it.with(|core| core.has_key(id)))
    }
}
