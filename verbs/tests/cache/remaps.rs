//! Every way to put new pages at an old address, against a device that keeps the pages it pinned.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Barrier, mpsc};
use std::thread;

use byway_verbs::{Access, Lease, ProtectionDomain, Provider};
use libc::{MADV_DONTNEED, MADV_FREE, MADV_PAGEOUT, MAP_FIXED, MREMAP_FIXED, MREMAP_MAYMOVE};

use super::memory::*;

pub trait Card: Sync {
    type Provider: Provider;

    fn domain(&self) -> &ProtectionDomain<Self::Provider>;

    /// The bytes that the device finds at a span, through a lease.
    fn see(&self, lease: &Lease<Self::Provider>, span: Span) -> Vec<u8>;

    /// Fills the span, checks every byte through a lease, and says whether that was a hit.
    #[track_caller]
    fn check(&self, span: Span) -> bool {
        let expected = span.fill();
        let access = if fastrand::u8(..8) == 0 { Access::LOCAL_WRITE } else { Access::REMOTE_READ };
        let lease = span.lease(self.domain(), access);
        assert!(self.see(&lease, span) == expected, "stale bytes at {span:x?}");
        !lease.is_new()
    }

    /// Checks the span until the cache has it.
    #[track_caller]
    fn warm(&self, span: Span) {
        eventually(|| self.check(span));
    }
}

/// Changes that leave the span mapped throughout. The first [`DISCARDS`] discard its pages.
const IN_PLACE: [fn(Span); 5] = [
    |span| span.advise(MADV_DONTNEED),
    |span| {
        span.advise(MADV_FREE);
        span.advise(MADV_PAGEOUT);
    },
    |span| _ = span.mapped(PRIVATE | MAP_FIXED, -1),
    |span| _ = Span::map(span.len).remap(span, MREMAP_MAYMOVE | MREMAP_FIXED),
    |span| span.remap(Span { start: 0, ..span }, MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP).unmap(),
];

const DISCARDS: usize = 2;

/// Changes that give up addresses, which any thread may get next. Each gives the span to go on with.
const MOVING: [fn(Span) -> Span; 3] = [
    |span| {
        span.unmap();
        Span::map(span.len)
    },
    |span| span.remap(Span::map(span.len), MREMAP_MAYMOVE | MREMAP_FIXED),
    |span| span.remap(span.part(0, page()), 0).remap(span, MREMAP_MAYMOVE),
];

/// With nothing else going on, each change to any one page, or to all, is noticed.
pub fn each_change_is_noticed(card: &impl Card) {
    let page = page();
    for change in IN_PLACE {
        for (offset, len) in [(0, 3), (0, 1), (1, 1), (2, 1)] {
            let mapping = Span::map(3 * page);
            // The first and last pages hold one byte each.
            let buffer = mapping.part(page - 1, page + 2);
            card.warm(buffer);
            change(mapping.part(offset * page, len * page));
            assert!(!card.check(buffer));
            card.warm(buffer);
            mapping.unmap();
        }
    }
    for change in MOVING {
        let old = Span::map(3 * page);
        card.warm(old);
        let new = change(old);
        assert!(!card.check(new));
        if new.start != old.start {
            assert!(!card.check(old.mapped(PRIVATE | libc::MAP_FIXED_NOREPLACE, -1)));
        }
    }
    card.warm(grow_heap());
    shrink_heap();
    assert!(!card.check(grow_heap()));
}

/// `shmat` replaces a mapping, and Linux raises no event for that.
pub fn a_segment_attached_over_a_buffer_is_noticed(card: &impl Card) {
    enum Then {
        Nothing,
        NeighbourIsLeased,
        WatchedMappingMovesIn,
    }
    for then in [Then::Nothing, Then::NeighbourIsLeased, Then::WatchedMappingMovesIn] {
        let (mapping, other) = (Span::map(2 * page()), Span::map(2 * page()));
        let buffer = mapping.part(0, page());
        card.warm(other);
        card.warm(buffer);
        // SAFETY: the segment replaces only the test's mapping, and goes when that does.
        unsafe {
            let id = libc::shmget(libc::IPC_PRIVATE, mapping.len, 0o600);
            assert_eq!(libc::shmat(id, mapping.pointer(), libc::SHM_REMAP), mapping.pointer());
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        }
        // The buffer's addresses may come to be watched again.
        match then {
            Then::Nothing => {}
            Then::NeighbourIsLeased => {
                mapping.mapped(PRIVATE | MAP_FIXED, -1);
                card.warm(mapping.part(page(), page()));
            }
            Then::WatchedMappingMovesIn => {
                // SAFETY: the segment is not used again.
                assert_eq!(unsafe { libc::shmdt(mapping.pointer()) }, 0);
                other.remap(mapping, MREMAP_MAYMOVE | MREMAP_FIXED);
            }
        }
        assert!(!card.check(buffer));
    }
}

/// What leaves the pages in place keeps a registration, and keeps it right.
pub fn pages_that_stay_are_still_hit(card: &impl Card) {
    let mut on_stack = [0u8; 9000];
    let span = Span::map(3 * page());
    for span in [span, Span::at(on_stack.as_mut_ptr().cast(), on_stack.len())] {
        drop(span.lease(card.domain(), Access::REMOTE_READ));
        assert!(card.check(span), "pages that were pinned before they were ever written");
        in_fork(|| _ = span.fill());
        assert!(card.check(span));
    }
    span.protect(libc::PROT_NONE);
    in_fork(|| {});
    span.protect(WRITABLE);
    assert!(card.check(span));
    span.advise(MADV_PAGEOUT);
    assert!(card.check(span));
    // It is three mappings now, and is kept all the same.
    span.part(page(), page()).advise(libc::MADV_DONTDUMP);
    card.warm(span);
}

fn grow_heap() -> Span {
    // SAFETY: it adds to the heap, whose other user is the first thread's `malloc`, now at rest.
    Span::at(unsafe { libc::sbrk(3 * page() as isize) }, 3 * page())
}

fn shrink_heap() {
    // SAFETY: it undoes `grow_heap`.
    unsafe { libc::sbrk(-3 * page() as isize) };
}

/// Threads change cached memory at least `remaps` times in all, take each other's addresses, and
/// check every byte after each change. Another thread forks.
pub fn race(card: &impl Card, remaps: usize) {
    let (done, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let start = Barrier::new(7);
    let repeat = |round: &mut dyn FnMut()| {
        // A thread that fails stops the rest.
        struct End<'a>(&'a AtomicBool);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let _end = End(&is_over);
        start.wait();
        while !is_over.load(Relaxed) && done.load(Relaxed) < remaps {
            round();
            done.fetch_add(1, Relaxed);
        }
    };
    let len = 2 * page();
    let mover = || {
        let mut span = Span::map(len);
        repeat(&mut || {
            card.warm(span);
            // It takes milliseconds to have memory cached again after a discard.
            match fastrand::usize(..64) {
                kind if kind < DISCARDS => IN_PLACE[kind](span),
                ..24 => fastrand::choice(&IN_PLACE[DISCARDS..]).unwrap()(span),
                _ => span = fastrand::choice(MOVING).unwrap()(span),
            }
            card.check(span);
        });
    };
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(mover));
        scope.spawn(|| {
            repeat(&mut || {
                card.warm(grow_heap());
                shrink_heap();
            });
        });
        scope.spawn(|| {
            // SAFETY: it only tunes `malloc`, so that each block here is mapped and unmapped.
            unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
            repeat(&mut || {
                let mut block = Vec::<u8>::with_capacity(256 << 10);
                card.warm(Span::at(block.as_mut_ptr().cast(), len));
                block.reserve(512 << 10);
                card.warm(Span::at(block.as_mut_ptr().cast(), len));
            });
        });
        // Here the change comes while the span is being leased. That transfer's bytes are anyone's
        // guess, but the next one's are not.
        scope.spawn(|| {
            let span = Span::map(len);
            let ((order, orders), (report, reports)) = (mpsc::channel(), mpsc::channel());
            scope.spawn(move || {
                orders.iter().try_for_each(|change: fn(Span)| {
                    change(span);
                    report.send(())
                })
            });
            repeat(&mut || {
                order.send(fastrand::choice(IN_PLACE).unwrap()).unwrap();
                while reports.try_recv() == Err(mpsc::TryRecvError::Empty) {
                    drop(span.lease(card.domain(), Access::REMOTE_READ));
                    thread::yield_now();
                }
                card.warm(span);
            });
        });
        start.wait();
        let mut next = 0;
        while !is_over.load(Relaxed) {
            if done.load(Relaxed) >= next {
                in_fork(|| {});
                next += 200;
            }
            thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    println!("{} remaps, and no stale byte", done.into_inner());
}
