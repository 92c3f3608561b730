//! The cache's threads and descriptors: where they run, and when they end.

use std::{fs, thread};

use byway_verbs::Access;
use libc::{MAP_FIXED, pid_t};
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::memory::*;
use crate::rig::Rig;

const MIB: usize = 1 << 20;

/// How many threads and descriptors there are.
fn census() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|path| fs::read_dir(path).unwrap().count())
}

fn named(name: &str) -> Option<pid_t> {
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let task = tasks.find(|it| fs::read_to_string(it.path().join("comm")).unwrap().trim() == name);
    task?.file_name().to_str()?.parse().ok()
}

/// Has a span cached, replaces its pages, and sees that noticed.
fn use_cache(rig: &Rig, span: Span) {
    eventually(|| rig.hits(span));
    span.mapped(PRIVATE | MAP_FIXED, -1);
    assert!(!rig.hits(span));
}

#[test]
fn threads_and_descriptors_go_with_the_last_domain_and_come_back_with_the_next() {
    alone(60, || {
        let (before, span) = (census(), Span::map(page()));
        for _ in 0..3 {
            let (first, last) = (Rig::sized(MIB), Rig::sized(MIB));
            use_cache(&first, span);
            use_cache(&last, span);
            drop(first);
            use_cache(&last, span);
            assert_eq!(census()[0], before[0] + 2);

            let lease = span.lease(&last.domain, Access::REMOTE_READ);
            assert!(last.hits(span));
            let Rig { fabric, domain } = last;
            drop(domain);
            // Linux lists a thread for a moment after it has been joined.
            eventually(|| census()[0] == before[0]);
            assert_eq!(fabric.counters("fake0").unwrap().live_regions, 1);
            lease.release().unwrap();
            assert_eq!(fabric.counters("fake0").unwrap().live_regions, 0);
            drop(fabric);
            assert_eq!(census(), before);
        }
    });
}

#[test]
fn domains_may_come_while_others_go() {
    alone(120, || {
        let before = census();
        let churn = || (0..30).for_each(|_| use_cache(&Rig::sized(MIB), Span::map(page())));
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(churn)));
        eventually(|| census() == before);
    });
}

#[test]
fn a_child_that_drops_a_domain_stops_only_its_own_threads() {
    alone(60, || {
        let (mut rig, span) = (Some(Rig::sized(MIB)), Span::map(page()));
        use_cache(rig.as_ref().unwrap(), span);
        in_fork(|| drop(rig.take()));
        in_fork(|| {
            use_cache(&rig.take().unwrap(), span);
            eventually(|| census()[0] == 1);
        });
        use_cache(&rig.unwrap(), span);
    });
}

#[test]
fn a_copy_of_the_userfaultfd_holds_up_no_unmapping_afterwards() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(page()));
        eventually(|| rig.hits(span));
        // As a child has that was made with no fork handler.
        // SAFETY: it only makes new descriptors.
        (3..100).for_each(|number| _ = unsafe { libc::fcntl(number, libc::F_DUPFD, 100) });
        drop(rig);
        span.mapped(PRIVATE | MAP_FIXED, -1);
        use_cache(&Rig::sized(MIB), span);
    });
}

#[test]
fn the_threads_do_not_inherit_a_pinned_threads_place() {
    alone(60, || {
        let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        one.set(sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        // Real time takes a privilege. Without it, another policy shows what is inherited.
        let policy =
            [(libc::SCHED_FIFO, 1), (libc::SCHED_BATCH, 0)].into_iter().find(|&(it, n)| {
                // SAFETY: it changes only how this thread is scheduled.
                unsafe {
                    libc::sched_setscheduler(0, it, &libc::sched_param { sched_priority: n }) == 0
                }
            });
        let rig = Rig::sized(MIB);
        use_cache(&rig, Span::map(page()));
        for (name, policy) in
            [("byway-watch", policy.unwrap().0), ("byway-unpin", libc::SCHED_OTHER)]
        {
            eventually(|| named(name).is_some());
            let id = named(name).unwrap();
            let mask = sched_getaffinity(Pid::from_raw(id)).unwrap();
            assert!((0..CpuSet::MAX_CPU).all(|cpu| mask.is_set(cpu) || !allowed.is_set(cpu)));
            // SAFETY: it only asks.
            assert_eq!(unsafe { libc::sched_getscheduler(id) }, policy);
        }
    });
}
