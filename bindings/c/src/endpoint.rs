//! An endpoint: opening and closing one, the objects that it owns, and the ways to run an operation on it.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ffi::{OsStr, c_char, c_int};
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;
use std::time::Duration;

use byway::zerocopy::transmute;
use byway::{Config, Status, Timed, Transports, secret_from_text};
use byway_pml::{Loan, Started, Worker};
use foldhash::HashMap;

use crate::arguments::{Options, Out, Text, Timeout, allocate_text, check_flags, given};
use crate::buffer::Description;
use crate::constants::*;
use crate::gpu::Detector;
use crate::ledger::{Core, Ledger};
use crate::result::{Code, Result, guarded};

#[derive(Default)]
#[repr(C)]
pub struct OpenOptions {
    pub size: usize,
    pub flags: u64,
    pub defaults: Option<NonNull<Option<Text>>>,
    pub settings: Option<NonNull<Option<Text>>>,
    pub secret: Option<Text>,
}

impl OpenOptions {
    /// # Safety
    /// Each list must end with a null.
    pub unsafe fn config(&self) -> Result<Config> {
        check_flags(self.flags, SHARED | IGNORE_ENVIRONMENT | HOST_BUFFERS)?;
        let mut config = Config::default();
        // SAFETY: passed on to the caller.
        unsafe { apply(&mut config, self.defaults) }?;
        if self.flags & IGNORE_ENVIRONMENT == 0 {
            config = config.with_env()?;
        }
        // SAFETY: as above.
        unsafe { apply(&mut config, self.settings) }?;
        if let Some(phrase) = self.secret {
            let secret = secret_from_text(phrase.bytes());
            config.secret = Some(secret.map_err(|why| Code::new(ERR_SETTING, &why))?);
        }
        Ok(config)
    }
}

/// # Safety
/// The list must end with a null.
unsafe fn apply(config: &mut Config, list: Option<NonNull<Option<Text>>>) -> Result {
    // SAFETY: passed on to the caller.
    for setting in (0..).map_while(|n| unsafe { list?.add(n).read() }) {
        let mut parts = setting.bytes().splitn(2, |&byte| byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let no_value =
            || Code::new(ERR_SETTING, &format_args!("`{name}` is not of the form NAME=value"));
        let value = parts.next().ok_or_else(no_value)?;
        config.set(&name.trim().to_ascii_uppercase(), OsStr::from_bytes(value))?;
    }
    Ok(())
}

/// An object that C has a pointer to.
struct Owned(NonNull<dyn Any>);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `adopt` made it of a box, and whoever frees an object is its last user.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// What the binding keeps beside Byway's endpoint. The engine's lock guards it too.
struct State {
    ledger: Ledger,
    /// By their addresses.
    objects: HashMap<usize, Owned>,
}

pub struct Endpoint {
    /// A view of `_owner` that has no deadline. It is the same for both kinds, and saves a load in each call.
    view: Timed<'static>,
    /// The endpoint, for one thread or shared.
    _owner: Box<dyn Deref<Target = byway::Endpoint>>,
    state: UnsafeCell<State>,
    pub gpus: Detector,
}

#[inline(always)]
pub fn worker_of(endpoint: &byway::Endpoint) -> &Worker<Transports> {
    // SAFETY: each request's operation is ended only through its handle, and C has no fences.
    unsafe { endpoint.worker() }
}

impl Deref for Endpoint {
    type Target = byway::Endpoint;

    #[inline(always)]
    fn deref(&self) -> &byway::Endpoint {
        &self.view
    }
}

impl Endpoint {
    /// Makes the endpoint that C holds, until `byway_close`.
    pub fn wrap(inner: byway::Endpoint, options: &OpenOptions) -> Result<NonNull<Self>> {
        // The caller frees its buffers once it has closed the endpoint.
        worker_of(&inner).with(|core| core.note_foreign_memory())?;
        let [random, _]: [u32; 2] = transmute!(inner.address().incarnation());
        let state = State { ledger: Ledger::new(random), objects: HashMap::default() };
        let owner: Box<dyn Deref<Target = byway::Endpoint>> = match options.flags & SHARED {
            0 => Box::new(Rc::new(inner)),
            _ => Box::new(inner.share()),
        };
        // SAFETY: the endpoint stays where it is for as long as the view is kept beside it.
        let view =
            unsafe { &*std::ptr::from_ref::<byway::Endpoint>(&**owner) }.within(Duration::MAX);
        // This comes last, since opening an endpoint may load libraries.
        let gpus = if options.flags & HOST_BUFFERS == 0 {
            Detector::watching()
        } else {
            Detector::never()
        };
        Ok(Box::leak(Box::new(Self { view, _owner: owner, state: state.into(), gpus })).into())
    }

    /// Fails in a forked child, for the calls that would not otherwise enter the engine.
    pub fn check_origin(&self) -> Result {
        self.with(|_| ())
    }

    /// Makes a call whose waits end at the timeout.
    #[inline(always)]
    pub fn timed<T>(&self, timeout: Timeout, call: impl FnOnce(&byway::Endpoint) -> T) -> T {
        let timed;
        call(match timeout.limit() {
            None => self,
            Some(limit) => {
                std::hint::cold_path();
                timed = self.within(limit);
                &timed
            }
        })
    }

    #[inline(always)]
    fn with_state<T>(&self, work: impl FnOnce(&mut Core, &mut State) -> T) -> Result<T> {
        // SAFETY: the state is reached only inside the engine, which one thread at a time enters.
        Ok(worker_of(self).with(|core| work(core, unsafe { &mut *self.state.get() }))?)
    }

    /// Enters the engine for some calls.
    pub fn with<T>(&self, work: impl FnOnce(&mut Core) -> T) -> Result<T> {
        self.with_state(|core, _| work(core))
    }

    /// The same, for calls that need the ledger too.
    #[inline(always)]
    pub fn enter<T>(&self, work: impl FnOnce(&mut Core, &mut Ledger) -> Result<T>) -> Result<T> {
        self.with_state(|core, state| work(core, &mut state.ledger))?
    }

    /// Drives the engine until `find` yields something. At the timeout the result is `BYWAY_PENDING`.
    #[inline(always)]
    pub fn look<T>(
        &self,
        timeout: Timeout,
        mut find: impl FnMut(&mut Core, &mut Ledger) -> Option<T>,
    ) -> Result<T> {
        // SAFETY: as in `with_state`.
        let find = |core: &mut Core| find(core, unsafe { &mut (*self.state.get()).ledger });
        if timeout.is_zero() {
            return worker_of(self).test(find)?.ok_or(Code::PENDING);
        }
        self.timed(timeout, |timed| worker_of(timed).wait(find)).map_err(Code::of_looking)
    }

    /// Makes an object that C holds, until it is [freed](Child::free) or the endpoint is closed.
    pub fn adopt<T: 'static>(&self, inner: T) -> Result<*mut Child<T>> {
        let child = NonNull::from(Box::leak(Box::new(Child { endpoint: self.into(), inner })));
        let owned = Owned(child);
        self.with_state(|_, state| state.objects.insert(child.addr().get(), owned))?;
        Ok(child.as_ptr())
    }
}

/// An object that came from an endpoint, and does not outlive it.
pub struct Child<T> {
    endpoint: NonNull<Endpoint>,
    inner: T,
}

impl<T> Deref for Child<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> Child<T> {
    #[inline(always)]
    pub fn endpoint(&self) -> &Endpoint {
        // SAFETY: an endpoint frees its objects before itself.
        unsafe { self.endpoint.as_ref() }
    }

    /// Frees an object unless it is null, or `release` fails.
    ///
    /// # Safety
    /// It must have been [adopted](Endpoint::adopt), and nobody may use it once this has succeeded.
    pub unsafe fn free(child: *mut Self, release: impl FnOnce(&Self) -> Result) -> Result {
        // SAFETY: passed on to the caller.
        let Some(object) = (unsafe { child.as_ref() }) else { return Ok(()) };
        release(object)?;
        // Dropping it may enter the engine, so that is done outside.
        object.endpoint().with_state(|_, state| state.objects.remove(&child.addr())).map(drop)
    }
}

/// How a call sees its operation to the end: it waits, or it gives out a request.
pub trait Ending {
    /// Starts an operation that has `status` if it is done at once, and whose buffer has a description.
    fn run(
        self,
        endpoint: &Endpoint,
        kept: (Status, Option<Description>),
        start: impl FnOnce(&mut Core, Loan) -> byway::Result<Started>,
    ) -> Result;
}

impl Ending for Timeout {
    #[inline(always)]
    fn run(
        self,
        endpoint: &Endpoint,
        _kept: (Status, Option<Description>),
        start: impl FnOnce(&mut Core, Loan) -> byway::Result<Started>,
    ) -> Result {
        Ok(endpoint.timed(self, |timed| worker_of(timed).run(start))?)
    }
}

impl Ending for Out<u64> {
    #[inline(always)]
    fn run(
        self,
        endpoint: &Endpoint,
        (status, kept): (Status, Option<Description>),
        start: impl FnOnce(&mut Core, Loan) -> byway::Result<Started>,
    ) -> Result {
        let handle = endpoint
            .enter(|core, ledger| Ok(ledger.add(start(core, Loan::Firm)?, status, kept)))?;
        self.set(handle);
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_open(
    options: Options<OpenOptions>,
    endpoint: Option<Out<*mut Endpoint>>,
) -> c_int {
    guarded(|| {
        let (endpoint, options) = (given!(endpoint).preset(null_mut()), options.read()?);
        // SAFETY: the caller ends its lists.
        let inner = byway::Endpoint::open(&unsafe { options.config() }?)?;
        endpoint.set(Endpoint::wrap(inner, &options)?.as_ptr());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_shutdown(endpoint: Option<&Endpoint>) -> c_int {
    guarded(|| Ok(worker_of(given!(endpoint)).close()?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_close(endpoint: *mut Endpoint) -> c_int {
    guarded(|| {
        // SAFETY: the caller's endpoint is open.
        let Some(open) = (unsafe { endpoint.as_ref() }) else { return Ok(()) };
        let outcome = worker_of(open).close();
        // A forked child returns here, and leaves its copy alone.
        drop(open.with_state(|_, state| std::mem::take(&mut state.objects))?);
        // SAFETY: `wrap` made it of a box, and the caller is its last user.
        drop(unsafe { Box::from_raw(endpoint) });
        Ok(outcome?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_get_close_timeout(
    endpoint: Option<&Endpoint>,
    timeout: Option<Out<i64>>,
) -> c_int {
    guarded(|| {
        let (endpoint, timeout) = (given!(endpoint), given!(timeout));
        let limit = endpoint.with(|core| core.settings().close_timeout)?;
        timeout.set(limit.as_nanos().try_into().unwrap_or(-1));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_telemetry(
    endpoint: Option<&Endpoint>,
    text: Option<Out<*mut c_char>>,
) -> c_int {
    guarded(|| {
        let text = given!(text).preset(null_mut());
        let telemetry = given!(endpoint).with(|core| core.telemetry())?;
        text.set(allocate_text(telemetry.prometheus())?);
        Ok(())
    })
}
