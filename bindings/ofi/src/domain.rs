//! A domain: the state of all its objects, behind one gate.
//!
//! Control calls may come from any thread at any time, so they take the gate's lock. Under
//! `FI_THREAD_DOMAIN` the application serialises the other calls, which then enter by the bias.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway::{Config, Listen};
use byway_pml::Gate;
use slab::Slab;

use crate::address_vector::{self, AddressVector};
use crate::boundary::{Object, PLAIN, Unsupported, header, table, zeroed};
use crate::calls;
use crate::completion_queue::{self, CompletionQueue};
use crate::counter::{self, Counter};
use crate::endpoint::Endpoint;
use crate::errno::{Errno, Result};
use crate::fabric::Tie;
use crate::region::{self, Regions};
use crate::sys::*;

pub struct Domain {
    gate: Gate<State>,
    is_serialised: bool,
    pub config: Config,
    _fabric: Tie,
}

#[derive(Default)]
pub struct State {
    pub endpoints: Slab<Endpoint>,
    /// The endpoints that have left the slab and are still closing, with their keys alive.
    pub closing: usize,
    pub sinks: Sinks,
    pub vectors: Slab<AddressVector>,
    pub regions: Regions,
}

/// Where completions go.
#[derive(Default)]
pub struct Sinks {
    pub queues: Slab<CompletionQueue>,
    pub counters: Slab<Counter>,
}

/// Where one of a domain's objects is: its key in its kind's slab.
pub struct Member {
    pub domain: Arc<Domain>,
    pub key: usize,
}

impl Domain {
    /// Enters for a call that moves data or reads completions.
    ///
    /// # Safety
    /// The application must keep to the domain's threading model.
    #[inline(always)]
    pub unsafe fn data<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: passed on to the caller.
        let mut state = unsafe {
            match self.is_serialised {
                true => self.gate.try_enter().unwrap_or_else(|| self.gate.enter()),
                false => self.gate.lock(),
            }
        };
        work(&mut state)
    }

    /// Enters from any thread.
    pub fn control<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut self.gate.lock())
    }

    /// How many milliseconds closing an object may wait for peers.
    pub fn patience(&self) -> c_int {
        self.config.close_timeout.as_millis().try_into().unwrap_or(-1)
    }

    /// Adds an object, whose key `insert` gives.
    pub fn admit(self: &Arc<Self>, insert: impl FnOnce(&mut State) -> usize) -> Member {
        Member { domain: self.clone(), key: self.control(insert) }
    }
}

impl State {
    /// Moves on the endpoints that are bound to one of the sinks.
    #[inline(always)]
    pub fn progress(&mut self, extra_polls: u32, bound: impl Fn(&Sinks) -> &[usize]) {
        let mut next = 0;
        while let Some(&key) = bound(&self.sinks).get(next) {
            self.endpoints[key].enter(
                &mut self.sinks,
                #[inline(always)]
                |it| it.progress(extra_polls),
            );
            next += 1;
        }
    }
}

/// The only waits are the provider's own.
pub fn check_wait_object(kind: fi_wait_obj) -> Result<()> {
    Errno::NOSYS.unless(matches!(kind, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD))
}

/// Looks until there is something, or some milliseconds have passed unless they are negative. The
/// gate is open between two looks.
pub fn wait<T>(milliseconds: c_int, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    const EAGER: Duration = Duration::from_millis(1);
    const NAP: Duration = Duration::from_micros(200);
    let (start, timeout) = (Instant::now(), u64::try_from(milliseconds).map(Duration::from_millis));
    loop {
        let (waited, found) = (start.elapsed(), look());
        if found.is_some() || timeout.is_ok_and(|timeout| waited >= timeout) {
            return found;
        }
        if waited < EAGER { std::thread::yield_now() } else { std::thread::sleep(NAP) }
    }
}

pub type Fid = Object<fid_domain, Arc<Domain>>;

static FID: fi_ops = fi_ops {
    close: call!(|domain| Fid::close(domain, |it| Errno::BUSY.unless(Arc::strong_count(it) == 1))),
    // No event is ever reported, so there is nothing to remember.
    bind: call!(|_domain, to, flags| {
        Errno::INVAL.unless(to.as_ref().is_some_and(|it| it.fclass as u32 == FI_CLASS_EQ))?;
        Errno::BADFLAGS.unless(flags == 0).map(|()| 0)
    }),
    ..PLAIN
};

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: call!(|domain, attributes, out, context| {
        address_vector::open(
            Fid::inner(domain)?,
            attributes.as_mut().ok_or(Errno::INVAL)?,
            out,
            context,
        )
    }),
    cq_open: call!(|domain, attributes, out, context| {
        completion_queue::open(
            Fid::inner(domain)?,
            attributes.as_mut().ok_or(Errno::INVAL)?,
            out,
            context,
        )
    }),
    cntr_open: call!(|domain, attributes, out, context| {
        counter::open(Fid::inner(domain)?, attributes.as_ref().ok_or(Errno::INVAL)?, out, context)
    }),
    endpoint: call!(|domain, info, out, context| {
        calls::endpoint::open(Fid::inner(domain)?, info.as_ref().ok_or(Errno::INVAL)?, out, context)
    }),
    query_atomic: call!(|_domain, datatype, op, attributes, flags| {
        calls::atomic::query(datatype, op, flags, attributes.as_mut().ok_or(Errno::INVAL)?)
    }),
    scalable_ep: Unsupported::CALL,
    poll_open: Unsupported::CALL,
    stx_ctx: Unsupported::CALL,
    srx_ctx: Unsupported::CALL,
    query_collective: Unsupported::CALL,
    ..zeroed()
};

/// # Safety
/// As fi_domain(3) says.
pub unsafe fn open(
    fabric: &Tie,
    info: &fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> Result<c_int> {
    let mut config = Config::from_env().map_err(|error| Errno::INVAL.explained(error))?;
    // Unless the user, the program or its launcher says otherwise, the job may span hosts.
    let is_chosen = std::env::var("BYWAY_LISTEN").is_ok_and(|place| !place.trim().is_empty());
    if !is_chosen
        && info.caps & (FI_LOCAL_COMM | FI_REMOTE_COMM) != FI_LOCAL_COMM
        && !crate::launcher::has_one_host()
    {
        config.listen = Listen::Any;
    }
    // SAFETY: the caller vouches for the attributes.
    let threading = unsafe { info.domain_attr.as_ref() }.map(|domain| domain.threading);
    let domain = Domain {
        gate: Gate::new(State::default()),
        is_serialised: threading == Some(FI_THREAD_DOMAIN),
        config,
        _fabric: fabric.clone(),
    };
    let fid = header(FI_CLASS_DOMAIN, &FID, context);
    let face = fid_domain { fid, ops: table(&OPS), mr: table(&region::OPS) };
    // SAFETY: passed on to the caller.
    unsafe { Fid::open(face, domain.into(), out) }
}
