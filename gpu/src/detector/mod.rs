//! Which of a program's pointers are a GPU's, for interfaces that take plain addresses.

mod loader;
mod marker;

use std::ffi::c_void;
use std::ptr::{self, dangling_mut, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use self::loader::Library;
use crate::Gpu;

/// Knows whether a pointer may be a GPU's, which it cannot be while the process has no driver.
///
/// CUDA's runtime loads the driver on first use, and so often after an endpoint has been opened. Once any
/// further library has been loaded, each question goes to the loader, until some thousands have shown that
/// it was not the driver.
pub struct Detector {
    /// While the word that this points to is null, no pointer is a GPU's.
    doubt: AtomicPtr<AtomicPtr<c_void>>,
    /// The library whose word was the first. Any later one is a marker's.
    watched: Option<Library>,
    /// How many questions have found no driver.
    in_vain: AtomicU32,
}

/// So many questions cost several times as much as loading a marker.
const PATIENCE: u32 = 4096;

static NO_DOUBT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static DOUBT: AtomicPtr<c_void> = AtomicPtr::new(dangling_mut());

impl Detector {
    const fn on(word: &AtomicPtr<c_void>) -> Self {
        let doubt = AtomicPtr::new(ptr::from_ref(word).cast_mut());
        Self { doubt, watched: None, in_vain: AtomicU32::new(0) }
    }

    /// Takes every pointer for the host's.
    pub const fn never() -> Self {
        Self::on(&NO_DOUBT)
    }

    /// Asks about every pointer.
    pub const fn always() -> Self {
        Self::on(&DOUBT)
    }

    /// Asks about pointers if the driver is loaded, or may have been since. The library that was loaded last
    /// stays loaded until this is dropped.
    pub fn watching() -> Self {
        // In this order, a driver that another thread is loading is seen by one or the other.
        let Some(last) = Library::last().filter(|_| !Gpu::is_driver_loaded()) else {
            return Self::always();
        };
        let detector = Self::on(last.successor());
        Self { watched: Some(last), ..detector }
    }

    /// Whether no pointer can be a GPU's. If it says no, call [`is_on_gpu`](Self::is_on_gpu), which is also
    /// what lets it say yes again.
    #[inline(always)]
    pub fn rules_out_gpus(&self) -> bool {
        // SAFETY: the word is static, or a marker's, or its library is kept beside it.
        unsafe { &*self.doubt.load(Ordering::Acquire) }.load(Ordering::Relaxed).is_null()
    }

    /// Whether there are bytes, and a GPU has them.
    #[inline(always)]
    pub fn is_on_gpu<T>(&self, memory: *const [T]) -> bool {
        !self.rules_out_gpus() && self.ask(memory.addr(), memory.len())
    }

    #[inline(never)]
    fn ask(&self, address: usize, len: usize) -> bool {
        if Gpu::is_driver_loaded() {
            return len > 0 && Gpu::holding(address as u64).is_some();
        }
        if self.watched.is_some()
            && self.in_vain.fetch_add(1, Ordering::Relaxed) % PATIENCE == PATIENCE - 1
        {
            self.watch_again();
        }
        false
    }

    #[cold]
    fn watch_again(&self) {
        let Some(marker) = marker::load() else {
            return byway_process::warn_once("late library", || {
                "each call is slowed by a look for a GPU's driver, since libraries keep being \
                 loaded or /proc is not mounted; load them before Byway starts"
                    .into()
            });
        };
        if !Gpu::is_driver_loaded() {
            self.doubt.store(ptr::from_ref(marker.successor()).cast_mut(), Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::atomic::AtomicBool;

    use super::*;

    /// A fork in the middle of a `dlopen` would leave the child's loader locked.
    static LOADER: Mutex<()> = Mutex::new(());

    #[test]
    fn questions_start_when_a_library_is_loaded_and_stop_without_keeping_it() {
        let (_alone, gpus) = (LOADER.lock(), Detector::watching());
        // Two parts of the C library that nothing else here uses.
        for name in [c"libresolv.so.2", c"libanl.so.1"] {
            assert!(gpus.rules_out_gpus());
            // SAFETY: its initialisers ask nothing of us.
            let plug_in = unsafe { Library::open(name, 0) }.unwrap();
            assert!(Detector::watching().rules_out_gpus());
            for _ in 0..PATIENCE {
                assert!(!gpus.rules_out_gpus() && !gpus.is_on_gpu(b""));
            }
            assert!(gpus.rules_out_gpus());
            drop(plug_in);
            // SAFETY: nothing is loaded.
            assert!(unsafe { Library::open(name, libc::RTLD_NOLOAD) }.is_none());
        }
    }

    #[test]
    fn a_child_of_fork_can_look_for_the_driver_though_another_thread_was_looking() {
        let _alone = LOADER.lock();
        let (look, is_over) = (|| Detector::always().is_on_gpu(b"host"), AtomicBool::new(false));
        // SAFETY: the child only looks, and exits.
        let child_succeeds = || unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(10);
                libc::_exit(look().into());
            }
            libc::waitpid(child, &mut status, 0);
            status == 0
        };
        assert!(!look());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) && !look() {
                    std::hint::spin_loop()
                }
            });
            let all_succeed = (0..50).all(|_| child_succeeds());
            is_over.store(true, Ordering::Relaxed);
            assert!(all_succeed);
        });
    }
}
