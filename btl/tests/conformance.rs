//! The conformance suite on `self`, `sm`, Byway's own RoCE engine and the mocks.

use std::time::Instant;

use byway_btl::own::Own;
use byway_btl::sm::{DEFAULT_SLOTS, Sm};
use byway_btl::testing::{Bench, Mock, Probe, Quirks};
use byway_btl::verbs::{PortOptions, Verbs};
use byway_btl::{Armed, Btl, Path, conformance};
use byway_verbs::roce::{Progress, Roce};

fn this_process() -> Path {
    Path::Unix { pid: Some(std::process::id()) }
}

fn sm(slots: u32) -> Bench<Sm> {
    // SAFETY: a bench gives each card to the other end alone.
    let open = || unsafe { Sm::open(slots) }.unwrap();
    Bench::new(open(), open(), this_process())
}

fn engine() -> Bench<Verbs<Roce>> {
    let open = || {
        let roce = Roce::open(&"udp/lo".parse().unwrap(), Progress::Thread).unwrap();
        Verbs::open(&roce, None, &PortOptions::default()).unwrap()
    };
    Bench::new(open(), open(), this_process())
}

fn mock<const KEY: usize>(quirks: Quirks) -> Bench<Mock<KEY>> {
    Bench::new(Mock::new(quirks.clone()), Mock::new(quirks), this_process())
}

fn slow_to_quiesce() -> Quirks {
    let probe = Probe { quiesce_refusals: 5.into(), ..Probe::default() };
    Quirks { probe: probe.into(), ..Quirks::default() }
}

conformance!(own, Bench::own(Own::default()));
conformance!(shared_memory, sm(DEFAULT_SLOTS));
conformance!(two_slot_rings, sm(2));
conformance!(own_engine, engine());
conformance!(no_key, mock::<0>(Quirks::default()));
conformance!(key_of_64_bytes, mock::<64>(Quirks { put: false, ..Quirks::default() }));
conformance!(key_of_256_bytes, mock::<256>(Quirks { get: false, ..Quirks::default() }));
conformance!(in_place, mock::<8>(Quirks { in_place: true, ..Quirks::default() }));
conformance!(slow_quiescence, mock::<8>(slow_to_quiesce()));
conformance!(no_rdma, mock::<0>(Quirks { put: false, get: false, ..Quirks::default() }));

/// Makes `membarrier` fail on the calling thread, as a sandbox may at any time.
fn deny_membarrier() {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_membarrier as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ];
    let filter = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter is valid for the call, and restricts only this thread.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(prctl(PR_SET_SECCOMP, u64::from(SECCOMP_MODE_FILTER), &raw const filter), 0);
    }
}

#[test]
fn sm_still_sleeps_and_wakes_when_membarrier_is_denied_after_it_has_linked() {
    let test = || {
        let mut bench = sm(DEFAULT_SLOTS);
        deny_membarrier();
        // It may ask for a timer, to look once more for a store that no barrier has flushed.
        let far = bench.far();
        let timers = std::iter::from_fn(|| match far.btl.arm() {
            Armed::Until(timer) => timer,
            Armed::Busy => panic!("an idle link has no work"),
        });
        for (count, timer) in timers.enumerate() {
            assert!(count < 2, "it never stops asking for timers");
            std::thread::sleep(timer.saturating_duration_since(Instant::now()));
        }
        byway_btl::testing::conformance::a_sleeper_is_woken_by_a_fragment(bench);
    };
    std::thread::spawn(test).join().unwrap();
}
