//! Memory to lease and to change, and a process of its own for each test.

use std::process::{Command, Output};
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use byway_verbs::{Access, Lease, ProtectionDomain, Provider};
use libc::{c_int, c_void};

pub const WRITABLE: c_int = libc::PROT_READ | libc::PROT_WRITE;
pub const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

pub fn page() -> usize {
    rustix::param::page_size()
}

/// Bytes that the test owns, and keeps mapped while it uses them.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn map(len: usize) -> Self {
        Self { start: 0, len }.mapped(PRIVATE, -1)
    }

    pub fn mapped(self, flags: c_int, file: c_int) -> Self {
        // SAFETY: it replaces nothing but this span.
        Self::at(
            unsafe { libc::mmap(self.pointer(), self.len, WRITABLE, flags, file, 0) },
            self.len,
        )
    }

    pub fn at(start: *mut c_void, len: usize) -> Self {
        assert!(start != libc::MAP_FAILED && !start.is_null(), "{}", io::Error::last_os_error());
        Self { start: start.expose_provenance(), len }
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { start: self.start + offset, len }
    }

    pub fn pointer(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.start)
    }

    pub fn memory(self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(NonNull::new(self.pointer().cast()).unwrap(), self.len)
    }

    pub fn lease<P: Provider>(self, domain: &ProtectionDomain<P>, access: Access) -> Lease<P> {
        // SAFETY: the span is mapped, and no reference to it is made.
        unsafe { Lease::new(domain, self.memory(), access) }.unwrap()
    }

    /// Fills it with new random bytes, and gives a copy.
    pub fn fill(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        fastrand::fill(&mut bytes);
        // SAFETY: the span is writable.
        unsafe { ptr::copy(bytes.as_ptr(), self.pointer().cast(), self.len) };
        bytes
    }

    /// Leases it, and says whether the cache has it then.
    pub fn is_kept<P: Provider>(self, domain: &ProtectionDomain<P>, access: Access) -> bool {
        let _lease = self.lease(domain, access);
        domain.caching(self.memory(), access) == byway_verbs::Caching::Cached
    }

    pub fn unmap(self) {
        // SAFETY: the span is not used again.
        assert_eq!(unsafe { libc::munmap(self.pointer(), self.len) }, 0);
    }

    pub fn advise(self, advice: c_int) {
        // SAFETY: nothing relies on what the span holds.
        assert_eq!(unsafe { libc::madvise(self.pointer(), self.len, advice) }, 0);
    }

    pub fn protect(self, rights: c_int) {
        // SAFETY: the span is used only within its rights.
        assert_eq!(unsafe { libc::mprotect(self.pointer(), self.len, rights) }, 0);
    }

    /// Moves or resizes it. Only `MREMAP_FIXED` heeds where `to` starts.
    pub fn remap(self, to: Self, flags: c_int) -> Self {
        // SAFETY: both spans are the test's.
        Self::at(
            unsafe { libc::mremap(self.pointer(), self.len, to.len, flags, to.pointer()) },
            to.len,
        )
    }
}

/// Runs `child` in a forked process, and fails if that does.
pub fn in_fork(child: impl FnOnce()) {
    // SAFETY: the child ends without returning, and glibc lets it allocate.
    unsafe {
        let id = libc::fork();
        if id == 0 {
            libc::alarm(60);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            libc::_exit(outcome.is_err().into());
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(id, &mut status, 0), status), (id, 0), "the child failed");
    }
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    for tries in (0..).take_while(|_| !holds()) {
        assert!(Instant::now() < deadline, "it never came true");
        thread::sleep(Duration::from_micros(tries.min(20) * 50));
    }
}

/// Runs the calling test again in a process of its own, since the cache is the whole process's. There
/// it runs `test` and gives `None`. Here it gives what that process wrote on standard error.
pub fn alone(seconds: u32, test: impl FnOnce()) -> Option<String> {
    const IS_ALONE: &str = "VERBS_TEST_IS_ALONE";
    if env::var_os(IS_ALONE).is_some() {
        // SAFETY: it only ends a test that hangs.
        unsafe { libc::alarm(seconds) };
        test();
        return None;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--include-ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
    let Output { status, stdout, stderr } = child.env(IS_ALONE, "1").output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
    print!("{stdout}{stderr}");
    assert!(status.success() && stdout.contains(" 1 passed"), "{status}");
    Some(stderr)
}
