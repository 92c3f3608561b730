//! libpmix, loaded at run time. Its client interface has been stable since version 2.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::{ptr, slice};

const NAME: &str = "libpmix.so.2";

/// Constants of pmix_common.h.
pub const EVERY_RANK: u32 = u32::MAX - 1;
const NOT_FOUND: c_int = -46;
const GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process {
    namespace: [c_char; 256],
    pub rank: u32,
}

impl Process {
    /// Another rank of the same job.
    pub fn beside(self, rank: u32) -> Self {
        Self { rank, ..self }
    }
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    bytes: Bytes,
    _largest: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *const u8,
    len: usize,
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn flag(name: &CStr) -> Self {
        let mut key = [0; 512];
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        Self { key, flags: 0, value: Value { kind: BOOL, data: Data { flag: true } } }
    }
}

/// What a key holds.
pub enum Entry {
    Missing,
    Number(u32),
    Bytes(Vec<u8>),
    Other,
}

/// Every call may block for as long as the launcher likes. An error is the library's name for it.
pub struct Library {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *mut Process, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _loaded: libloading::os::unix::Library,
}

impl Library {
    /// It is never unloaded, since it starts threads.
    pub fn load() -> Result<&'static Self, String> {
        static LIBRARY: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(Library::open);
        LIBRARY.as_ref().map_err(ToString::to_string)
    }

    fn open() -> Result<Self, libloading::Error> {
        use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
        // SAFETY: its initialisers ask nothing of us, and these are the signatures of pmix.h.
        unsafe {
            // Its plug-ins look for its symbols among the program's.
            let library = Library::open(Some(NAME), RTLD_NOW | RTLD_GLOBAL)?;
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                abort: *library.get(b"PMIx_Abort")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                error_string: *library.get(b"PMIx_Error_string")?,
                _loaded: library,
            })
        }
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        Err(unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy().into())
    }

    /// Connects to the launcher, which says who this process is.
    pub fn init(&self) -> Result<Process, String> {
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: it fills in the process, and takes an empty list of directives.
        self.check(unsafe { (self.init)(&raw mut own, ptr::null_mut(), 0) }).map(|()| own)
    }

    pub fn put(&self, key: &CString, bytes: &[u8]) -> Result<(), String> {
        let bytes = Bytes { start: bytes.as_ptr(), len: bytes.len() };
        let mut value = Value { kind: BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: it only copies the key and the value.
        self.check(unsafe { (self.put)(GLOBAL, key.as_ptr(), &raw mut value) })?;
        // SAFETY: it takes nothing.
        self.check(unsafe { (self.commit)() })
    }

    /// Waits for the whole job, and has the launcher bring what was put to this host.
    pub fn fence(&self) -> Result<(), String> {
        let collect = Info::flag(c"pmix.collect");
        // SAFETY: no list of processes means all of them, and there is one directive.
        self.check(unsafe { (self.fence)(ptr::null(), 0, &raw const collect, 1) })
    }

    /// Does not wait for a key that has not been put.
    pub fn get(&self, owner: &Process, key: &CString) -> Result<Entry, String> {
        let (immediate, mut found) = (Info::flag(c"pmix.immediate"), ptr::null_mut());
        // SAFETY: it reads the first three, and stores a pointer in the last.
        match unsafe { (self.get)(owner, key.as_ptr(), &raw const immediate, 1, &raw mut found) } {
            NOT_FOUND => return Ok(Entry::Missing),
            status => self.check(status)?,
        }
        // SAFETY: the value is ours, its kind says which field it has, and `malloc` gave both it
        // and its bytes. What a value of any other kind points to is leaked.
        unsafe {
            let entry = match found.as_ref() {
                Some(&Value { kind: UINT32, data: Data { number } }) => Entry::Number(number),
                Some(&Value { kind: BYTE_OBJECT, data: Data { bytes } })
                    if !bytes.start.is_null() =>
                {
                    let copy = slice::from_raw_parts(bytes.start, bytes.len).to_vec();
                    libc::free(bytes.start as *mut c_void);
                    Entry::Bytes(copy)
                }
                _ => Entry::Other,
            };
            libc::free(found.cast());
            Ok(entry)
        }
    }

    pub fn abort(&self, status: u8) -> Result<(), String> {
        let message = c"a rank aborted the job".as_ptr();
        // SAFETY: it copies the message, and no list of processes means all of them.
        self.check(unsafe { (self.abort)(status.into(), message, ptr::null_mut(), 0) })
    }

    pub fn finalize(&self) -> Result<(), String> {
        // SAFETY: it takes an empty list of directives.
        self.check(unsafe { (self.finalize)(ptr::null(), 0) })
    }
}
