//! Keeping out of the program's signals: Byway's threads take none, and its messages raise none.

use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::thread::{Builder, JoinHandle};

use libc::{SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGXFSZ, c_int, sigset_t};

/// A thread raises these by its own instructions. Blocking one would only bypass its handler.
const FAULTS: [c_int; 6] = [SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set, and the second refuses a number that it dislikes.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Blocks signals in the calling thread until it is dropped. It holds the mask from before.
struct Blocked(sigset_t);

impl Blocked {
    fn new(signals: &sigset_t) -> Self {
        let mut before = set_of([]);
        // SAFETY: both sets are initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, signals, &mut before) };
        Self(before)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set is initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}

/// Starts a thread that is never chosen to take a signal, whatever the program later blocks.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A thread inherits its maker's mask, so it is not exposed even as it starts.
    let _blocked = Blocked::new(&set_of((1..=libc::SIGRTMAX()).filter(|it| !FAULTS.contains(it))));
    Builder::new().name(name.into()).spawn(work).map_err(|cause| {
        let remedy = "see `ulimit -u`, `ulimit -v` and the cgroup's pids.max";
        io::Error::new(cause.kind(), format!("cannot start a thread: {cause}; {remedy}"))
    })
}

/// Lets the calling thread take these signals, even if the process was started with them blocked.
pub fn unblock(signals: impl IntoIterator<Item = c_int>) {
    // SAFETY: the set is initialised.
    unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of(signals), null_mut()) };
}

/// Standard error, except that a closed pipe or a limit on file size kills nobody. What cannot be
/// written is dropped, since there is nowhere left to report that.
pub struct Stderr;

impl Stderr {
    /// Writes in one piece, so that the lines of ranks which share a terminal do not interleave.
    pub fn print(text: impl AsRef<[u8]>) {
        let _blocked = Blocked::new(&set_of([SIGPIPE, SIGXFSZ]));
        let raised = match io::stderr().write_all(text.as_ref()).map_err(|error| error.kind()) {
            Err(io::ErrorKind::BrokenPipe) => SIGPIPE,
            Err(io::ErrorKind::FileTooLarge) => SIGXFSZ,
            _ => return,
        };
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the set is initialised. The signal is pending for this thread, so this takes it.
        unsafe { libc::sigtimedwait(&set_of([raised]), null_mut(), &at_once) };
    }
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Self::print(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
