//! What is kept, and for whom.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use byway_verbs::*;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::memory::*;
use crate::rig::Rig;

const MIB: usize = 1 << 20;

#[test]
fn a_heap_buffer_is_registered_once_as_source_and_destination() {
    alone(60, || {
        let (rig, mut buffer) = (Rig::new(None, |_| {}), vec![1u8; MIB]);
        let span = Span::at(buffer.as_mut_ptr().cast(), MIB);
        assert_eq!(rig.domain.caching(span.memory(), Access::empty()), Caching::Willing);
        for access in [Access::REMOTE_READ, Access::LOCAL_WRITE, Access::empty()].repeat(334) {
            span.lease(&rig.domain, access).release().unwrap();
        }
        assert!(rig.hits(span.part(1000, 5000)));
        assert_eq!(rig.domain.caching(span.memory(), Access::empty()), Caching::Cached);
        assert_eq!(rig.counters().registrations, 1);
    });
}

#[test]
fn more_rights_or_more_bytes_replace_a_registration() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(MIB));
        assert!(rig.keeps(span.part(0, 9000), Access::LOCAL_WRITE));
        assert!(!rig.hits(span.part(0, 9000)) && !rig.hits(span));
        assert!(!span.lease(&rig.domain, Access::LOCAL_WRITE).is_new());
        assert_eq!((rig.counters().registrations, rig.counters().live_regions), (3, 1));
        assert!(span.lease(&rig.domain, Access::RELAXED_ORDERING).is_new());
        assert!(span.lease(&rig.domain, Access::LOCAL_WRITE).is_new());
    });
}

#[test]
fn a_key_that_a_peer_can_write_through_ends_with_its_lease() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(9000));
        let rights = Arc::new(Mutex::new(Vec::new()));
        let noted = Arc::clone(&rights);
        rig.fabric.pin_with(move |_, _, access| {
            noted.lock().unwrap().push(access);
            Ok(Box::new(()))
        });
        assert!(rig.keeps(span, Access::LOCAL_WRITE));
        assert_eq!(*rights.lock().unwrap(), [Access::LOCAL_WRITE]);
        for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC, Access::all()] {
            let lease = span.lease(&rig.domain, access);
            assert!(lease.is_new());
            lease.release().unwrap();
            assert_eq!(rig.counters().live_regions, 1);
        }
        let lease = span.lease(&rig.domain, Access::REMOTE_WRITE);
        rig.fabric.refuse_deregistration(true);
        assert!(lease.release().is_err());
    });
}

#[test]
fn a_key_covers_no_byte_that_was_not_asked_for() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(9000));
        for part in [span.part(100, 50), span.part(200, 50), span.part(120, 100)] {
            let lease = part.lease(&rig.domain, Access::REMOTE_READ);
            let region = lease.region();
            assert_eq!((region.as_ptr().addr().get(), region.len()), (part.start, part.len));
        }
    });
}

#[test]
fn memory_that_cannot_be_written_is_kept_as_a_source() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(9000));
        rig.fabric.pin_with(|_, _, access| match access.contains(Access::LOCAL_WRITE) {
            true => Err(rustix::io::Errno::FAULT.into()),
            false => Ok(Box::new(())),
        });
        assert!(!rig.hits(span) && rig.hits(span));
        // SAFETY: the span is mapped.
        assert!(unsafe { Lease::new(&rig.domain, span.memory(), Access::LOCAL_WRITE) }.is_err());
    });
}

#[test]
fn files_and_shared_memory_are_never_kept() {
    alone(60, || {
        let (rig, len) = (Rig::sized(MIB), 2 * page());
        let (file, shared) = (tempfile::tempfile().unwrap(), memfd_create("", MemfdFlags::empty()));
        let files = [file.into(), shared.unwrap()];
        let mut kinds = vec![(libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1)];
        for file in &files {
            ftruncate(file, len as u64).unwrap();
            kinds.extend([libc::MAP_SHARED, libc::MAP_PRIVATE].map(|it| (it, file.as_raw_fd())));
        }
        for (flags, file) in kinds {
            // Only its second half is of that kind.
            let span = Span::map(len);
            span.part(page(), page()).mapped(flags | libc::MAP_FIXED, file);
            assert!(!rig.keeps(span, Access::REMOTE_READ));
            assert_eq!(rig.domain.caching(span.memory(), Access::empty()), Caching::Unwilling);
            assert!((0..100).all(|_| !rig.keeps(span, Access::REMOTE_READ)));
            span.mapped(PRIVATE | libc::MAP_FIXED, -1);
            assert!((0..100).any(|_| rig.keeps(span, Access::REMOTE_READ)));
        }
    });
}

#[test]
fn memory_that_changes_while_it_is_being_pinned_is_not_kept() {
    alone(60, || {
        let changes: [fn(Span); 2] = [
            |span| span.advise(libc::MADV_DONTNEED),
            |span| _ = span.mapped(PRIVATE | libc::MAP_FIXED, -1),
        ];
        for change in changes {
            let (rig, span) = (Rig::sized(MIB), Span::map(page()));
            let (other, bystander) = (Rig::sized(MIB), Span::map(page()));
            rig.fabric.pin_with(move |_, _, _| {
                change(span);
                // Another lease takes the change from the log before there is an entry to retire.
                other.hits(bystander);
                Ok(Box::new(()))
            });
            assert!(!rig.keeps(span, Access::REMOTE_READ));
        }
    });
}

#[test]
fn a_domain_has_its_own_registrations_which_go_with_it() {
    alone(60, || {
        let (rig, span) = (Rig::sized(MIB), Span::map(page()));
        let other = ProtectionDomain::new(rig.domain.device()).unwrap();
        assert!(!rig.hits(span));
        let held = span.lease(&other, Access::REMOTE_READ);
        assert!(held.is_new() && span.is_kept(&other, Access::RELAXED_ORDERING));
        drop(other);
        assert_eq!(rig.counters().live_regions, 2);
        drop(held);
        assert!(rig.hits(span) && rig.counters().live_regions == 1);
    });
}
