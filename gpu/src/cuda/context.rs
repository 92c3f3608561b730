//! A GPU's primary context, and what Byway keeps in it for the life of the process.

use std::ffi::{CStr, c_int, c_uint};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use byway_btl::Error;
use byway_process::{Origin, Plugged, lock};

use super::library::{Driver, Fault, output, refusal};
use super::pinned::Arena;
use super::sys::*;

/// Queues share these, so that none is made while a gate is shut. Nothing on them waits for anything else.
const STREAMS: usize = 4;

pub const FORKED: &str = "a child of fork cannot use the GPUs that its parent has used; start it \
                          with exec (in Python, the `spawn` method), or fork before the first use";

/// The context of each GPU that has been used.
static OPEN: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());

pub struct Context {
    pub driver: &'static Driver,
    pub index: usize,
    pub handle: CUcontext,
    /// Pinned memory for the kernel's tables, and for gates.
    pub tables: Arena,
    /// Pinned memory for blocking copies, which tables must not be able to use up.
    pub bounces: Arena,
    /// That of our own streams, which is the highest.
    pub priority: c_int,
    /// The driver may be unable to compile it.
    pub gather: Result<CUfunction, Fault>,
    origin: Origin,
    streams: [CUstream; STREAMS],
    turn: AtomicUsize,
    events: Mutex<Vec<CUevent>>,
}

impl Context {
    /// Retains the primary context, which may wait for the work that is queued there.
    pub fn open(
        driver: &'static Driver,
        index: usize,
        device: CUdevice,
    ) -> Result<&'static Self, Error> {
        let _plugged = Plugged::streams();
        let open = || {
            // SAFETY: the calls only store their results, and the last two have a current context.
            let (handle, streams, priority, _current) = unsafe {
                let handle = output(|it| driver.cuDevicePrimaryCtxRetain(it, device))?;
                let current = Current::push(driver, handle)?;
                let mut streams = [CUstream::default(); STREAMS];
                let highest: c_int = output(|it| driver.cuCtxGetStreamPriorityRange(&mut 0, it))?;
                for stream in &mut streams {
                    driver.cuStreamCreateWithPriority(stream, CU_STREAM_NON_BLOCKING, highest)?;
                }
                (handle, streams, highest, current)
            };
            let text = concat!(include_str!("gather.ptx"), "\0");
            let context: &Self = Box::leak(Box::new(Self {
                driver,
                index,
                handle,
                tables: Arena::new(driver)?,
                bounces: Arena::new(driver)?,
                priority,
                gather: load_kernel(driver, text, c"byway_gather"),
                origin: Origin::here(),
                streams,
                turn: AtomicUsize::new(0),
                events: Mutex::default(),
            }));
            lock(&OPEN).push(context);
            Ok(context)
        };
        open().map_err(|fault| failure(index, "set up its context", fault))
    }

    /// Another GPU's context, if that has been opened.
    pub fn of(index: usize) -> Option<&'static Self> {
        lock(&OPEN).iter().copied().find(|context| context.index == index)
    }

    /// Whether this is still the process that opened it. A child must take none of its locks.
    pub fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    /// Makes calls with this context current. `action` is a verb phrase for the error.
    pub fn run<T>(
        &self,
        action: &str,
        calls: impl FnOnce(&Driver) -> Result<T, Fault>,
    ) -> Result<T, Error> {
        if !self.is_here() {
            return Err(refusal(FORKED));
        }
        Current::push(self.driver, self.handle)
            .and_then(|_current| calls(self.driver))
            .map_err(|fault| failure(self.index, action, fault))
    }

    /// The start and length of the mapping that holds an address. Managed memory may have none.
    pub fn extent(&self, address: CUdeviceptr) -> Result<(CUdeviceptr, usize), Error> {
        self.run("look an address up", |driver| {
            // SAFETY: it only stores the two numbers.
            output(|(base, len)| unsafe { driver.cuMemGetAddressRange_v2(base, len, address) })
        })
    }

    /// One of our own streams, each in its turn.
    pub fn stream(&self) -> CUstream {
        self.streams[self.turn.fetch_add(1, Ordering::Relaxed) % STREAMS]
    }

    /// This context must be current.
    pub fn event(&'static self) -> Result<Event, Fault> {
        let spare = lock(&self.events).pop();
        // SAFETY: it only stores the handle.
        let create =
            || output(|it| unsafe { self.driver.cuEventCreate(it, CU_EVENT_DISABLE_TIMING) });
        Ok(Event { context: self, handle: spare.map_or_else(create, Ok)? })
    }
}

fn failure(index: usize, action: &str, fault: Fault) -> Error {
    let remedy = match fault.code {
        Some(CUDA_ERROR_OUT_OF_MEMORY) => "; `nvidia-smi` shows what uses its memory",
        Some(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) if fault.function == "cuCtxRecordEvent" => {
            "; a stream was capturing a graph, and this has invalidated that capture, so give \
             operations a stream to come after while any thread may be capturing"
        }
        Some(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED | CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => {
            "; a stream is capturing a graph, so name another stream or wait for the capture's end"
        }
        Some(CUDA_ERROR_INVALID_HANDLE) if fault.function == "cuEventRecord" => {
            "; the stream must be of this GPU's primary context"
        }
        Some(_) if fault.function.starts_with("cuIpcOpen") => {
            "; the two GPUs need peer access, and two containers need one IPC namespace"
        }
        _ => "",
    };
    refusal(format!("GPU {index} cannot {action}: {fault}{remedy}"))
}

/// Compiles PTX, which must end in a null, into the current context. Asking for the function loads it even
/// under lazy loading, so its first launch has no need to wait for the context.
pub fn load_kernel(driver: &Driver, text: &str, name: &CStr) -> Result<CUfunction, Fault> {
    assert!(text.ends_with('\0'));
    // SAFETY: both are C strings.
    unsafe {
        let module = output(|it| driver.cuModuleLoadData(it, text.as_ptr().cast()))?;
        output(|it| driver.cuModuleGetFunction(it, module, name.as_ptr()))
    }
}

/// Queues a kernel whose one parameter has 64 bits.
///
/// # Safety
/// Its context must be current, and whatever it touches must stay valid while it runs.
pub unsafe fn launch(
    driver: &Driver,
    kernel: CUfunction,
    (grid, threads): (u32, u32),
    stream: CUstream,
    mut parameter: u64,
) -> Result<(), Fault> {
    let (list, none) = (&mut (&raw mut parameter).cast(), ptr::null_mut());
    // SAFETY: the driver copies the parameter, and the caller vouches for the rest.
    unsafe { driver.cuLaunchKernel(kernel, grid, 1, 1, threads, 1, 1, 0, stream, list, none) }
}

/// Keeps a context current on this thread, and then puts back what was there.
///
/// It also relaxes the thread's capture mode. Otherwise, merely polling an event here would ruin a graph that
/// any other thread is capturing.
struct Current<'a> {
    driver: &'a Driver,
    mode: Option<c_uint>,
    thread: PhantomData<*const ()>,
}

impl<'a> Current<'a> {
    fn push(driver: &'a Driver, context: CUcontext) -> Result<Self, Fault> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained for good.
        let relaxed = unsafe {
            driver.cuCtxPushCurrent_v2(context)?;
            driver.cuThreadExchangeStreamCaptureMode(&mut mode)
        };
        Ok(Self { driver, mode: relaxed.ok().map(|()| mode), thread: PhantomData })
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: these undo `push`, on its thread. They fail only as the process exits.
        unsafe {
            if let Some(mode) = &mut self.mode {
                let _ = self.driver.cuThreadExchangeStreamCaptureMode(mode);
            }
            let _ = self.driver.cuCtxPopCurrent_v2(&mut CUcontext::default());
        }
    }
}

/// An event from a context's pool. Recording it again forgets the last use, even if that has not passed.
pub struct Event {
    pub context: &'static Context,
    pub handle: CUevent,
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.context.is_here() {
            lock(&self.context.events).push(self.handle);
        }
    }
}
