//! How much is kept, and what gives way.

use byway_verbs::*;

use crate::memory::*;
use crate::rig::Rig;

const LEN: usize = 64 << 10;

fn buffers(count: usize) -> Vec<Span> {
    (0..count).map(|_| Span::map(LEN)).collect()
}

#[test]
fn the_least_recently_used_idle_buffer_gives_way_to_one_that_is_reused() {
    alone(60, || {
        let (rig, spans) = (Rig::sized(3 * LEN), buffers(4));
        let held = spans[0].lease(&rig.domain, Access::REMOTE_READ);
        assert_eq!([1, 2, 1].map(|n| rig.hits(spans[n])), [false, false, true]);
        // It is kept at its fourth use.
        assert_eq!([3; 5].map(|n| rig.hits(spans[n])), [false, false, false, false, true]);
        drop(held);
        assert_eq!([0, 1, 2, 3].map(|n| rig.hits(spans[n])), [true, true, false, true]);
        assert_eq!(rig.counters().pinned, 3 * LEN as u64);
    });
}

#[test]
fn a_cycle_that_is_too_large_keeps_its_share_of_hits_until_it_is_left() {
    alone(60, || {
        let rig = Rig::sized(8 * LEN);
        // As a caller that would copy, and not lease, what the cache is unwilling to keep.
        let transfer = |span: &&Span| {
            let guesses = [(); 2].map(|()| rig.domain.caching(span.memory(), Access::empty()));
            guesses[1] != Caching::Unwilling && rig.hits(**span)
        };
        for spans in [buffers(9), buffers(40)] {
            let hits: Vec<_> = (0..12).map(|_| spans.iter().filter(transfer).count()).collect();
            assert_eq!(hits[4..], [8; 8], "{hits:?}");
        }
        assert!(rig.counters().registrations <= 20, "{:?}", rig.counters());
    });
}

#[test]
fn the_entries_are_bounded_and_split_no_mapping() {
    alone(60, || {
        let (rig, span) = (Rig::sized(1 << 40), Span::map(10_000 * page()));
        let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        rig.hits(span.part(0, 1));
        let before = mappings();
        (1..5000).for_each(|n| _ = rig.hits(span.part(2 * n * page(), 1)));
        assert_eq!(rig.counters().live_regions, 4096);
        assert!(mappings() < before + 10);
    });
}

#[test]
fn the_limit_is_half_of_what_may_be_locked() {
    alone(60, || {
        let rig = Rig::new(None, |model| model.memlock = Some(8 * LEN as u64));
        let span = Span::map(4 * LEN + 1);
        assert_eq!(rig.domain.caching(span.memory(), Access::empty()), Caching::Unwilling);
        assert!(!rig.keeps(span, Access::empty()));
        assert!(rig.keeps(span.part(0, 4 * LEN), Access::empty()));
    });
}

#[test]
fn whatever_needs_locked_memory_evicts_before_it_fails() {
    alone(60, || {
        let rig = Rig::new(Some(usize::MAX), |model| model.memlock = Some(16 * LEN as u64));
        let (device, domain, spans) = (rig.domain.device(), &rig.domain, buffers(16));
        let cq = CompletionQueue::new(device, 1).unwrap();
        let capacity = ReceiveCapacity { depth: 8192, entries: 1 };
        let send = SendCapacity { depth: 1, entries: 1, inline: 0 };
        let config = QueuePairConfig::new(&cq, send, Receives::Own(capacity));
        let makers: [&dyn Fn() -> Result<()>; 6] = [
            &|| MemoryRegion::new(domain, 9 * LEN, Access::all()).map(drop),
            &|| CompletionQueue::new(device, 8192).map(drop),
            &|| CompletionQueue::new(device, 1)?.grow(8192),
            &|| SharedReceiveQueue::new(domain, capacity).map(drop),
            &|| QueuePair::new(domain, &config).map(drop),
            &|| Span::map(2 * LEN).lease(domain, Access::REMOTE_WRITE).release(),
        ];
        for make in makers {
            spans.iter().for_each(|&span| _ = rig.hits(span));
            assert_eq!(rig.counters().live_regions, 15);
            make().unwrap();
            assert!(rig.counters().live_regions < 15);
        }
        let _held = spans[0].lease(domain, Access::REMOTE_READ);
        let refused = MemoryRegion::new(domain, 15 * LEN, Access::all());
        assert!(matches!(refused, Err(Error::Memlock { .. })) && rig.hits(spans[0]));
    });
}

#[test]
fn freed_memory_is_unpinned_with_no_further_call() {
    alone(60, || {
        let (rig, spans) = (Rig::sized(8 * LEN), buffers(3));
        spans.iter().for_each(|&span| assert!(rig.keeps(span, Access::empty())));
        spans[0].unmap();
        spans[1].advise(libc::MADV_DONTNEED);
        eventually(|| rig.counters().live_regions == 1);
        assert_eq!(rig.domain.caching(spans[2].memory(), Access::empty()), Caching::Cached);
    });
}

/// Buffers that are mapped one after another would merge into one mapping if none were watched.
#[test]
fn watching_leaves_most_mappings_to_the_program() {
    const MOST: &str = "/proc/sys/vm/max_map_count";
    let warnings = alone(300, || {
        let most: usize = std::fs::read_to_string(MOST).unwrap().trim().parse().unwrap();
        let (rig, ballast) = (Rig::sized(1 << 40), Span::map(most / 4 * page()));
        (0..most / 8).for_each(|n| ballast.part(2 * n * page(), page()).protect(libc::PROT_NONE));
        let is_kept = |_: &usize| {
            let span = Span::map(page());
            span.fill();
            rig.keeps(span, Access::empty())
        };
        assert!((1000..1100).contains(&(0..1500).filter(is_kept).count()));
    });
    assert!(warnings.is_none_or(|text| text.contains("vm.max_map_count")));
}
