//! Living in a process that forks, has a userfaultfd of its own, or is refused one.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::{fs, thread};

use byway_verbs::*;
use io_uring::IoUring;
use linux_raw_sys::{general as sys, ioctl};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::memory::*;
use crate::rig::Rig;

const MIB: usize = 1 << 20;

fn has_watcher() -> bool {
    let mut links = fs::read_dir("/proc/self/fd").unwrap().map(|it| fs::read_link(it?.path()));
    links.any(|link| link.is_ok_and(|link| link.to_string_lossy().contains("userfaultfd")))
}

/// As Docker's default profile does.
fn refuse_userfaultfd() {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_userfaultfd as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    // SAFETY: the program outlives the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

/// The program's own userfaultfd, which holds up any discard or unmapping of the span until it is closed.
fn watch(span: Span) -> OwnedFd {
    let features = (sys::UFFD_FEATURE_EVENT_REMOVE | sys::UFFD_FEATURE_EVENT_UNMAP).into();
    let mut api = sys::uffdio_api { api: sys::UFFD_API.into(), features, ioctls: 0 };
    let range = sys::uffdio_range { start: span.start as u64, len: span.len as u64 };
    let mode = sys::UFFDIO_REGISTER_MODE_WP.into();
    let mut register = sys::uffdio_register { range, mode, ioctls: 0 };
    // SAFETY: each argument is its request's, and the descriptor is new.
    unsafe {
        let number = libc::syscall(libc::SYS_userfaultfd, sys::UFFD_USER_MODE_ONLY);
        let own = OwnedFd::from_raw_fd(number as i32);
        assert_eq!(libc::ioctl(own.as_raw_fd(), ioctl::UFFDIO_API as _, &mut api), 0);
        assert_eq!(libc::ioctl(own.as_raw_fd(), ioctl::UFFDIO_REGISTER as _, &mut register), 0);
        own
    }
}

#[test]
fn nothing_is_watched_until_a_registration_can_be_kept() {
    let warnings = alone(60, || {
        let span = Span::map(page());
        for rig in [
            Rig::sized(0),
            Rig::new(None, |model| model.info.pins_pages = false),
            Rig::new(Some(0), |model| model.info.is_fork_safe = false),
        ] {
            assert!(!rig.keeps(span, Access::empty()) && rig.counters().live_regions == 0);
            assert_eq!(rig.domain.caching(span.memory(), Access::empty()), Caching::Unwilling);
        }
        let rig = Rig::sized(MIB);
        assert_eq!(rig.domain.caching(span.memory(), Access::empty()), Caching::Willing);
        assert!(!rig.keeps(span, Access::REMOTE_WRITE) && !has_watcher());
        assert!(rig.keeps(span, Access::empty()) && has_watcher());
    });
    assert!(warnings.is_none_or(|text| text.is_empty()));
}

#[test]
fn a_host_that_is_not_safe_across_fork_has_no_cache_and_the_user_is_told_once() {
    let warnings = alone(60, || {
        for _ in 0..2 {
            let rig = Rig::new(None, |model| model.info.is_fork_safe = false);
            assert!(!rig.keeps(Span::map(page()), Access::empty()) && !has_watcher());
            assert_eq!(rig.counters().live_regions, 0);
        }
    });
    assert!(warnings.is_none_or(|text| text.matches("no registration cache").count() == 1));
}

#[test]
fn without_userfaultfd_each_lease_registers_and_the_user_is_told_once() {
    let warnings = alone(60, || {
        refuse_userfaultfd();
        let (rig, span) = (Rig::sized(MIB), Span::map(page()));
        assert!((0..3).all(|_| !rig.keeps(span, Access::LOCAL_WRITE)));
        assert_eq!((rig.counters().registrations, rig.counters().live_regions), (3, 0));
        assert_eq!(rig.domain.caching(span.memory(), Access::empty()), Caching::Unwilling);
    });
    assert!(warnings.is_none_or(|text| text.lines().count() == 1 && text.contains("seccomp")));
}

#[test]
fn without_userfaultfd_local_rights_are_paged_on_demand() {
    const ON_DEMAND: Access = Access::from_bits_retain(1 << 6);
    alone(60, || {
        refuse_userfaultfd();
        let rig = Rig::new(Some(MIB), |model| model.info.limits.on_demand_paging = true);
        let (span, refused) = (Span::map(page()), Span::map(page()));
        let rights = Arc::new(Mutex::new(Vec::new()));
        let noted = Arc::clone(&rights);
        rig.fabric.pin_with(move |_, memory, access| {
            if memory.addr().get() == refused.start && access.contains(ON_DEMAND) {
                return Err(rustix::io::Errno::NOTSUP.into());
            }
            noted.lock().unwrap().push(access);
            Ok(Box::new(()))
        });
        let (write, read) = (Access::LOCAL_WRITE, Access::REMOTE_READ);
        let kept = [write, write, Access::empty(), read].map(|access| rig.keeps(span, access));
        assert!(kept == [true, true, true, false] && !rig.keeps(refused, write));
        assert_eq!(*rights.lock().unwrap(), [write | ON_DEMAND, ON_DEMAND, read, write]);
    });
}

#[test]
fn what_the_program_watches_itself_is_not_kept() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(page()));
        let _own = watch(span);
        assert!((0..100).all(|_| !rig.keeps(span, Access::empty())));
    });
}

#[test]
fn discarded_memory_is_not_kept_while_any_thread_may_still_be_discarding() {
    alone(60, || {
        let (rig, trap) = (Rig::sized(MIB), Span::map(page()));
        let own = watch(trap);
        let (discarded, untouched) = (Span::map(page()), Span::map(page()));
        assert!(rig.keeps(discarded, Access::empty()));
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            // A thread that never sleeps, as one that polls, must not hold things up for ever.
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
            let (tell, told) = mpsc::channel();
            scope.spawn(move || {
                tell.send(fs::canonicalize("/proc/thread-self/stat").unwrap()).unwrap();
                trap.advise(libc::MADV_DONTNEED);
            });
            let stat = told.recv().unwrap();
            eventually(|| fs::read_to_string(&stat).unwrap().contains(") D "));
            discarded.advise(libc::MADV_DONTNEED);
            let was_kept = (0..100).any(|_| {
                thread::sleep(std::time::Duration::from_millis(1));
                rig.keeps(discarded, Access::empty())
            });
            drop(own);
            eventually(|| rig.keeps(untouched, Access::empty()));
            eventually(|| rig.keeps(discarded, Access::empty()));
            is_over.store(true, Ordering::Relaxed);
            assert!(!was_kept);
        });
    });
}

#[test]
fn a_thread_that_stays_in_madvise_is_named_and_outlasts_a_watcher() {
    alone(60, || {
        let (rig, trap) = (Rig::sized(MIB), Span::map(page()));
        let own = watch(trap);
        let span = Span::map(page());
        assert!(rig.keeps(span, Access::empty()));
        let (tell, told) = mpsc::channel();
        let stuck = thread::Builder::new().name("stuck".into()).spawn(move || {
            tell.send(fs::canonicalize("/proc/thread-self/stat").unwrap()).unwrap();
            trap.advise(libc::MADV_DONTNEED);
        });
        let stat = told.recv().unwrap();
        eventually(|| fs::read_to_string(&stat).unwrap().contains(") D "));
        span.advise(libc::MADV_DONTNEED);
        drop(rig);
        let rig = Rig::sized(MIB);
        let warnings = tempfile::NamedTempFile::new().unwrap();
        // SAFETY: it replaces only this process's standard error.
        assert_eq!(unsafe { libc::dup2(warnings.as_raw_fd(), 2) }, 2);
        eventually(|| {
            assert!(!rig.keeps(span, Access::empty()));
            fs::read_to_string(&warnings).unwrap().contains("(stuck)")
        });
        drop(own);
        stuck.unwrap().join().unwrap();
        eventually(|| rig.keeps(span, Access::empty()));
    });
}

#[test]
fn threads_that_stay_in_the_kernel_for_other_reasons_hold_nothing_up() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(page()));
        let mut ring: IoUring = IoUring::builder().setup_sqpoll(60_000).build(2).unwrap();
        // SAFETY: the request does nothing but wake the thread that polls.
        unsafe { ring.submission().push(&io_uring::opcode::Nop::new().build()) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        let trap = Span::map(page());
        let _own = watch(trap);
        let (tell, told) = mpsc::channel();
        thread::spawn(move || {
            tell.send(fs::canonicalize("/proc/thread-self/stat").unwrap()).unwrap();
            trap.unmap();
        });
        let stat = told.recv().unwrap();
        eventually(|| fs::read_to_string(&stat).unwrap().contains(") D "));
        assert!(rig.keeps(span, Access::empty()));
        span.advise(libc::MADV_DONTNEED);
        eventually(|| rig.keeps(span, Access::empty()));
    });
}

#[test]
fn a_shortage_of_descriptors_turns_the_cache_off_only_while_it_lasts() {
    let warnings = alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(page()));
        let limit = Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let hoard = || Vec::from_iter(std::iter::from_fn(|| fs::File::open("/").ok()));
        let files = hoard();
        assert!(!rig.keeps(span, Access::empty()));
        drop(files);
        assert!(rig.keeps(span, Access::empty()));
        let mut files = hoard();
        in_fork(|| {
            files.clear();
            assert!(!has_watcher());
        });
    });
    assert!(warnings.is_none_or(|text| text.contains("ulimit -n") && !text.contains("seccomp")));
}

#[test]
fn a_child_has_a_cache_of_its_own_whatever_its_parent_was_doing() {
    alone(120, || {
        let (busy, rig, span) = (Rig::sized(MIB), Rig::sized(MIB), Span::map(page()));
        assert!(rig.keeps(span, Access::REMOTE_READ));
        let is_over = Arc::new(AtomicBool::new(false));
        let told = Arc::clone(&is_over);
        let churn = thread::spawn(move || {
            while !told.load(Ordering::Relaxed) {
                let span = Span::map(page());
                busy.hits(span);
                span.unmap();
            }
        });
        for _ in 0..50 {
            in_fork(|| {
                assert!(!has_watcher() && !rig.hits(span) && rig.hits(span));
                span.mapped(PRIVATE | libc::MAP_FIXED, -1);
                assert!(!rig.hits(span));
            });
        }
        is_over.store(true, Ordering::Relaxed);
        churn.join().unwrap();
        assert!(rig.hits(span));
    });
}
