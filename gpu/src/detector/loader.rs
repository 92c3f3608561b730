//! Tells by one load that the process has loaded no library since some moment.
//!
//! The loader appends each library to a list, whose links are public. So it is enough to watch the last
//! link, and to keep its library loaded. Asking the loader in every call would take a lock.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;

use byway_process::without_fork;

/// The start of `struct link_map`, from `<link.h>`.
#[repr(C)]
struct LinkMap {
    _address: usize,
    _name: *const c_char,
    _dynamic: *const c_void,
    next: AtomicPtr<c_void>,
}

/// A library in the list. It stays loaded until this is dropped.
pub struct Library {
    handle: NonNull<c_void>,
    entry: *const LinkMap,
}

// SAFETY: the loader's calls may be made on any thread, and of the entry only an atomic word is read.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// # Safety
    /// Unless `flags` forbids loading, its initialisers must be safe to run.
    pub unsafe fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: each call gets what it is documented to take, and the caller answers for the rest.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags);
            let mut it = Self { handle: NonNull::new(handle)?, entry: null_mut() };
            let result = libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut it.entry).cast());
            (result == 0).then_some(it)
        }
    }

    /// The last in the list. There is none if another thread unloads it meanwhile.
    pub fn last() -> Option<Self> {
        unsafe extern "C" fn note(it: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
            // SAFETY: the loader describes a library, and `to` is the name below.
            unsafe { *to.cast::<CString>() = CStr::from_ptr((*it).dlpi_name).into() };
            0
        }
        let mut name = CString::default();
        // SAFETY: each call gets what it is documented to take, and none loads anything.
        unsafe {
            without_fork(|| libc::dl_iterate_phdr(Some(note), (&raw mut name).cast()));
            Self::open(&name, libc::RTLD_NOLOAD)
        }
    }

    /// A word that is null while no later library is loaded.
    pub fn successor(&self) -> &AtomicPtr<c_void> {
        // SAFETY: the handle keeps the entry.
        unsafe { &(*self.entry).next }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no symbol was taken from it.
        unsafe { libc::dlclose(self.handle.as_ptr()) };
    }
}
