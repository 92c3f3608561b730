//! Closing: what it delivers, that it ends, and that the process is left as it was found.

use std::time::Duration;

use byway::{Endpoint, Group, Rank, Rights, Tag};

use crate::rig::isolation::{alone, alone_under};
use crate::rig::{Network, eventually, noise};

on!([sm, tcp, udp]:
    staggered_barriers_and_closes_all_end_in_good_order,
    closing_returns_every_descriptor_mapping_and_thread_and_no_signal_is_touched,
);
between_endpoints!(closing_delivers_what_was_sent);

fn closing_delivers_what_was_sent(network: Network) {
    let [near, far] = [0, 1].map(|n| network.open(n));
    let (to_far, from_near) = (near.add_peer(&far.address()), far.add_peer(&near.address()));
    let lengths = network.lengths().repeat(5);
    let post = |&len| far.start_recv((from_near, Tag(1)), vec![0_u8; len]);
    let receives: Vec<_> = lengths.iter().map(post).collect();
    lengths.iter().for_each(|&len| drop(near.start_send((to_far, Tag(1)), noise(len))));
    near.send((to_far, Tag(2)), "unasked").unwrap();
    near.close().unwrap();
    for (receive, len) in receives.into_iter().zip(lengths) {
        assert!(
            matches!(receive.finish(), (Ok(_), bytes) if bytes == noise(len)),
            "at {len} bytes"
        );
    }
    assert_eq!(far.recv_vec(from_near, 8).unwrap().0, b"unasked");
}

/// `SHUTDOWN_RUNS` sets their number.
fn staggered_barriers_and_closes_all_end_in_good_order(network: Network) {
    let runs = std::env::var("SHUTDOWN_RUNS").map_or(100, |count| count.parse().unwrap());
    let dawdle = || {
        std::thread::sleep(Duration::from_micros(
            u64::from(fastrand::bool()) * fastrand::u64(..1500),
        ))
    };
    for _ in 0..runs {
        let ends: Vec<_> = (0..fastrand::u8(2..=4)).map(|n| network.open(n)).collect();
        let addresses = &Vec::from_iter(ends.iter().map(Endpoint::address));
        std::thread::scope(|threads| {
            for (rank, end) in (0..).map(Rank).zip(ends) {
                let members = addresses.iter().map(|address| end.add_peer(address)).collect();
                threads.spawn(move || {
                    dawdle();
                    end.barrier(&Group::new(0, members, rank).unwrap()).unwrap();
                    dawdle();
                    end.close().unwrap();
                });
            }
        });
    }
}

/// Messages of every protocol and a window, left for the closing to clear up.
fn use_and_close(network: &Network) {
    let [near, far] = &network.pair();
    network.lengths().into_iter().for_each(|len| near.carry(far, len));
    let (window, _pool) = (far.window(1 << 20).unwrap(), near.allocate::<u8>(1 << 16).unwrap());
    let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    near.put(&remote, 0, &noise(1 << 20)).unwrap();
    near.say(8);
}

/// What the process holds. Private mappings are left out, since the allocator keeps some.
fn holdings() -> (usize, Vec<String>) {
    let read = |path| std::fs::read_to_string(path).unwrap();
    // The signal mask is this thread's: the harness's own is full while it starts a thread.
    let (maps, status) = (read("/proc/self/maps"), read("/proc/thread-self/status"));
    let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
    let names = ["Threads", "VmPin", "VmLck", "SigIgn", "SigCgt", "SigBlk"];
    let counts = status.lines().filter(|line| names.iter().any(|name| line.starts_with(name)));
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
    (descriptors, shared.chain(counts).map(String::from).collect())
}

fn closing_returns_every_descriptor_mapping_and_thread_and_no_signal_is_touched(network: Network) {
    alone(|| {
        let handlers = |(_, lines): (usize, Vec<String>)| {
            Vec::from_iter(lines.into_iter().filter(|line| line.starts_with("Sig")))
        };
        let before = holdings();
        let pair = network.pair();
        assert!(holdings().0 > before.0);
        assert_eq!(handlers(holdings()), handlers(before.clone()));
        drop(pair);
        (0..3).for_each(|_| use_and_close(&network));
        // The kernel counts a thread for a moment after it has been joined.
        let start = std::time::Instant::now();
        eventually(|| holdings() == before || start.elapsed().as_secs() > 10);
        assert_eq!(holdings(), before);
    });
}

#[test]
fn shared_memory_needs_no_room_in_dev_shm() {
    let fill = "mount -t tmpfs -o size=4k tmpfs /dev/shm && head -c 4096 /dev/zero > /dev/shm/full";
    let script = format!("{fill} && exec \"$@\"");
    alone_under(&["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"], || {
        assert!(std::fs::write("/dev/shm/more", "x").is_err());
        use_and_close(&Network::sm());
    });
}
