//! Keeping registered pages with their process across a `fork`.
//!
//! Linux 5.13 and later give a child copies of pinned pages. An older kernel may share them, and then
//! the parent's next write moves it to a copy, which leaves the device with the child's. There the
//! pages are *withheld* from children for as long as they are registered.
//!
//! `ibv_fork_init` would have libibverbs do that, but it fails once any library has registered memory,
//! and makes registrations in huge pages fail unless an environment variable was set. So it is done
//! here, unless libibverbs has been told to already.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{io, mem};

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

use super::library::Library;
use super::sys;
use crate::per_process::PerProcess;

const FIRST_SAFE_KERNEL: (u32, u32) = (5, 13);
/// The largest huge page, which Arm has.
const LARGEST_PAGE: usize = 16 << 30;

/// Whether libibverbs has been found to withhold pages itself. It counts every library's
/// registrations, so only it knows when a page may go to children again.
static IS_LEFT_TO_LIBRARY: AtomicBool = AtomicBool::new(false);

/// Whether libibverbs says that the kernel copies pinned pages for a child.
pub(super) fn is_reported_safe(library: &Library) -> bool {
    // SAFETY: it takes nothing.
    library.ibv_is_fork_initialized.is_some_and(|ask| unsafe { ask() } == sys::IBV_FORK_UNNEEDED)
}

fn is_safe_release(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten()) >= Some(FIRST_SAFE_KERNEL)
}

/// Runs `register`, which must call `ibv_reg_mr` for `memory`, so that no fork can part the two. What
/// is withheld must be kept until the registration has ended.
pub(super) fn guard<T>(
    library: &Library,
    memory: NonNull<[u8]>,
    register: impl FnOnce() -> io::Result<T>,
) -> io::Result<(T, Option<Withheld>)> {
    static IS_SAFE: OnceLock<bool> = OnceLock::new();
    let is_safe = IS_SAFE.get_or_init(|| {
        is_safe_release(&rustix::system::uname().release().to_string_lossy())
            || is_reported_safe(library)
    });
    if *is_safe || IS_LEFT_TO_LIBRARY.load(Ordering::Relaxed) {
        return Ok((register()?, None));
    }
    let withheld = Withheld::new(memory)?;
    let registered = register();
    // After any registration this call changes nothing, and succeeds only if it was made before.
    // SAFETY: it takes nothing.
    if library.ibv_fork_init.is_some_and(|ask| unsafe { ask() } == 0) {
        IS_LEFT_TO_LIBRARY.store(true, Ordering::Relaxed);
        mem::forget(withheld);
        return Ok((registered?, None));
    }
    Ok((registered?, Some(withheld)))
}

/// Pages that no child gets. They may overlap others.
pub(super) struct Withheld(Range<usize>);

fn all_withheld() -> MutexGuard<'static, Vec<Range<usize>>> {
    static ALL: PerProcess<Mutex<Vec<Range<usize>>>> = PerProcess::new();
    ALL.get().lock().unwrap_or_else(PoisonError::into_inner)
}

fn advise(pages: &Range<usize>, advice: Advice) -> Result<(), Errno> {
    // SAFETY: the advice is only about children, and changes no byte here.
    unsafe { madvise(ptr::without_provenance_mut(pages.start), pages.len(), advice) }
}

impl Withheld {
    fn new(memory: NonNull<[u8]>) -> io::Result<Self> {
        let (start, mut all, mut page) = (memory.addr().get(), all_withheld(), page_size());
        loop {
            let end = start.saturating_add(memory.len()).checked_next_multiple_of(page);
            let pages = start / page * page..end.ok_or(Errno::FAULT)?;
            match advise(&pages, Advice::LinuxDontFork) {
                // The kernel does not split a huge page, and does not say how large it is.
                Err(Errno::INVAL) if page < LARGEST_PAGE => page *= 2,
                outcome => {
                    all.push(pages.clone());
                    drop(all);
                    // Even a call that fails may have withheld some, which the drop gives back.
                    let withheld = Self(pages);
                    return outcome.map(|()| withheld).map_err(|cause| {
                        io::Error::other(format!("it cannot be kept from a forked child: {cause}"))
                    });
                }
            }
        }
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        let mut all = all_withheld();
        let Some(own) = all.iter().position(|pages| *pages == self.0) else { return };
        all.swap_remove(own);
        for pages in uncovered(self.0.clone(), &all) {
            if let Err(error) = advise(&pages, Advice::LinuxDoFork) {
                tracing::debug!(%error, "cannot give deregistered pages to children again");
            }
        }
    }
}

/// The parts of `pages` that none of the `others` has.
fn uncovered(mut pages: Range<usize>, others: &[Range<usize>]) -> Vec<Range<usize>> {
    let overlaps = |it: &&Range<usize>| it.start < pages.end && pages.start < it.end;
    let mut others = Vec::from_iter(others.iter().filter(overlaps));
    others.sort_unstable_by_key(|other| other.start);
    let mut parts = Vec::new();
    for other in others {
        parts.push(pages.start..other.start);
        pages.start = pages.start.max(other.end);
    }
    parts.push(pages);
    parts.retain(|part| !part.is_empty());
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_safe_from_5_13_on() {
        for release in ["5.13.0", "5.15.0-91-generic", "6.1", "10.0.1"] {
            assert!(is_safe_release(release), "{release}");
        }
        for release in ["5.4.0-150-generic", "5.12.19", "4.18.0-553.el8_10.x86_64", "6", ""] {
            assert!(!is_safe_release(release), "{release}");
        }
    }

    #[test]
    #[cfg_attr(not(target_arch = "x86_64"), ignore = "an emulator ignores the advice")]
    fn a_huge_page_is_withheld_whole() {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        const HUGE: usize = 2 << 20;
        // It is never touched, so the system need have no huge page to give.
        let kind = MapFlags::PRIVATE | MapFlags::HUGETLB | MapFlags::HUGE_2MB | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), 3 * HUGE, ProtFlags::READ, kind) };
        let second = start.unwrap().cast::<u8>().wrapping_add(HUGE);
        let bytes =
            NonNull::slice_from_raw_parts(NonNull::new(second.wrapping_add(9000)).unwrap(), 8);
        assert_eq!(Withheld::new(bytes).unwrap().0, second.addr()..second.addr() + HUGE);
    }

    #[test]
    fn only_pages_that_no_other_registration_has_are_given_back() {
        let others = [30..50, 0..12, 20..40, 22..24, 90..95, 60..70];
        assert_eq!(uncovered(10..80, &others), [12..20, 50..60, 70..80]);
        assert_eq!(uncovered(25..45, &others), []);
        assert_eq!(uncovered(55..65, &others).pop(), Some(55..60));
    }
}
