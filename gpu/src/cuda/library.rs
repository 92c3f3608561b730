//! Loading the driver, calling it, and putting its errors into words.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, ptr};

use byway_btl::Error;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::sys::*;

/// The loader looks for it in the usual places, `LD_LIBRARY_PATH` first.
pub const NAME: &str = "libcuda.so.1";

/// Declares a table of the driver's functions. Each becomes a method, which fails if the driver lacks it.
/// The enums of `cuda.h` are given as `c_uint`.
macro_rules! functions {
    ($table:ident: $(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_uint>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            fn find(library: &libloading::os::unix::Library) -> Self {
                Self {$(
                    // SAFETY: this is its signature in the header, as `tools/test-cuda` checks.
                    $name: unsafe { library.get(stringify!($name).as_bytes()) }.map_or(None, |it| *it),
                )*}
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Fault> {
                // SAFETY: passed on to the caller.
                match self.$name.map(|function| unsafe { function($($argument),*) }) {
                    Some(CUDA_SUCCESS) => Ok(()),
                    code => Err(Fault { function: stringify!($name), code }),
                }
            })*
        }
    };
}
#[cfg(feature = "testing")]
pub(super) use functions;

functions! { Driver:
    fn cuInit(flags: c_uint);
    fn cuGetErrorName(code: c_uint, name: *mut *const c_char);
    fn cuGetErrorString(code: c_uint, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceGetPCIBusId(address: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceTotalMem_v2(size: *mut usize, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);

    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);
    fn cuCtxSynchronize();
    fn cuCtxRecordEvent(context: CUcontext, event: CUevent);
    fn cuCtxGetFlags(flags: *mut c_uint);
    fn cuCtxSetFlags(flags: c_uint);
    fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    fn cuStreamGetPriority(stream: CUstream, priority: *mut c_int);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    fn cuStreamWaitValue32_v2(stream: CUstream, word: CUdeviceptr, value: u32, flags: c_uint);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared: c_uint, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );

    fn cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    fn cuMemFree_v2(address: CUdeviceptr);
    fn cuMemsetD8Async(address: CUdeviceptr, byte: u8, len: usize, stream: CUstream);
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemHostAlloc(address: *mut *mut c_void, len: usize, flags: c_uint);
    fn cuMemHostRegister_v2(address: *mut c_void, len: usize, flags: c_uint);
    fn cuMemHostUnregister(address: *mut c_void);
    fn cuMemGetAddressRange_v2(base: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr);
    fn cuPointerGetAttributes(
        count: c_uint, attributes: *mut c_uint, values: *mut *mut c_void, address: CUdeviceptr
    );
    fn cuPointerSetAttribute(value: *const c_void, attribute: c_uint, address: CUdeviceptr);

    fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    fn cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    fn cuIpcCloseMemHandle(address: CUdeviceptr);
    fn cuMemGetHandleForAddressRange(
        handle: *mut c_void, address: CUdeviceptr, len: usize, kind: c_uint, flags: u64
    );
    fn cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint);
}

static DRIVER: OnceLock<(Driver, Library)> = OnceLock::new();

/// Loads the driver, for good, but does not initialise it.
pub fn load() -> Result<&'static Driver, Error> {
    if let Some((driver, _)) = DRIVER.get() {
        return Ok(driver);
    }
    // SAFETY: the driver's constructors ask nothing of their caller.
    let library = unsafe { Library::open(Some(NAME), RTLD_NOW | RTLD_LOCAL) }.map_err(|cause| {
        refusal(format!(
            "there is no GPU: cannot load NVIDIA's driver ({cause}); install it, or give the \
             container a GPU"
        ))
    })?;
    Ok(&DRIVER.get_or_init(|| (Driver::find(&library), library)).0)
}

/// Whether anything has loaded the driver. `dlopen` would search the file system to say no.
pub fn is_loaded() -> bool {
    const FOUND: c_int = 1;
    const UNCHANGED: c_int = 2;
    /// How many libraries had ever been loaded when the driver was last found absent.
    static ABSENT_AT: AtomicU64 = AtomicU64::new(0);

    unsafe extern "C" fn visit(it: *mut libc::dl_phdr_info, _: usize, loads: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `loads` is the variable below.
        let (object, loads) = unsafe { (&*it, &mut *loads.cast::<u64>()) };
        *loads = object.dlpi_adds;
        if *loads == ABSENT_AT.load(Ordering::Relaxed) {
            return UNCHANGED;
        }
        // SAFETY: its name is null or a C string.
        let path =
            (!object.dlpi_name.is_null()).then(|| unsafe { CStr::from_ptr(object.dlpi_name) });
        let file = path.and_then(|path| path.to_bytes().rsplit(|&byte| byte == b'/').next());
        if file.is_some_and(|file| file.starts_with(b"libcuda.so")) { FOUND } else { 0 }
    }
    DRIVER.get().is_some()
        || byway_process::without_fork(|| {
            let mut loads = 0_u64;
            // SAFETY: the callback only reads its record, and writes `loads`.
            let result = unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut loads).cast()) };
            if result != FOUND {
                ABSENT_AT.store(loads, Ordering::Relaxed);
            }
            result == FOUND
        })
}

/// A call that failed.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub function: &'static str,
    /// There is none if the driver lacks the function.
    pub code: Option<c_uint>,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let function = self.function;
        let Some(code) = self.code else {
            return write!(f, "this {NAME} has no {function}; install a newer NVIDIA driver");
        };
        let (mut name, mut text) = (ptr::null(), ptr::null());
        // SAFETY: on success, each call has stored a static C string.
        unsafe {
            if let Some((driver, _)) = DRIVER.get()
                && driver.cuGetErrorName(code, &mut name).is_ok()
                && driver.cuGetErrorString(code, &mut text).is_ok()
            {
                let [name, text] = [name, text].map(|it| CStr::from_ptr(it).to_string_lossy());
                return write!(f, "{function} gave {name} ({text})");
            }
        }
        write!(f, "{function} gave error {code}")
    }
}

/// An error whose text names the cause and the remedy.
pub fn refusal(text: impl Into<String>) -> Error {
    Error::Device(text.into().into())
}

/// Turns a query's answer into whether the work is done.
pub fn is_done(answer: Result<(), Fault>) -> Result<bool, Fault> {
    match answer {
        Err(Fault { code: Some(CUDA_ERROR_NOT_READY), .. }) => Ok(false),
        answer => answer.map(|()| true),
    }
}

/// Gives the value that a call stores.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<(), Fault>) -> Result<T, Fault> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
