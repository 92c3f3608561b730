//! A forked child: dropping what it has inherited harms nobody, and any other use is an error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use byway::{Error, Group, Listen, LockKind, Op, Placement, Rank, Rights, Tag};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::rig::isolation::alone;
use crate::rig::{Network, noise};

on!([sm, tcp, udp]:
    a_child_that_drops_everything_and_exits_leaves_its_parent_whole,
    every_call_in_a_child_fails_and_it_can_open_an_endpoint_of_its_own,
    a_child_keeps_no_port_open,
);

/// Runs `work` in a child, which then leaves by `exit`, as a program that returns from `main` does.
fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: the test has its process to itself, and glibc's allocator works in a child.
    match unsafe { libc::fork() } {
        0 => std::process::exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()),
        child => Pid::from_raw(child).unwrap(),
    }
}

fn assert_succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

fn a_child_that_drops_everything_and_exits_leaves_its_parent_whole(network: Network) {
    alone(|| {
        let mut sides = Some(network.pair());
        let [near, far] = sides.as_ref().unwrap();
        let window = far.window(8).unwrap();
        let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
        let mut buffer = near.allocate::<u8>(1 << 20).unwrap();
        buffer.copy_from_slice(&noise(1 << 20));
        near.say(8);
        let mut borrowers = Some((
            near.lock(&remote, LockKind::Exclusive).unwrap(),
            far.claim(far.peer).unwrap(),
            far.start_recv(far.tag(1), vec![0_u8; 5]),
        ));
        assert_succeeds(fork(|| drop(borrowers.take())));
        let (lock, claimed, receive) = borrowers.take().unwrap();
        assert_eq!((lock.unlock(), claimed.recv(&mut [0_u8; 8]).map(drop)), (Ok(()), Ok(())));
        let receive = receive.into_future();
        drop(borrowers);

        let mut owned = Some((window, remote, buffer, receive));
        assert_succeeds(fork(|| drop((owned.take(), sides.take()))));
        let ([near, far], (window, remote, buffer, receive)) = (&sides.unwrap(), owned.unwrap());
        near.send(near.tag(1), "still").unwrap();
        assert_eq!(pollster::block_on(receive).1, b"still");
        assert!(buffer[..] == noise(1 << 20));
        assert_eq!(
            near.fetch_op(&remote, 0, Op::Sum, 2_u64).and(window.fetch_op(0, Op::Read, 0_u64)),
            Ok(2)
        );
        network.lengths().into_iter().for_each(|len| near.carry(far, len));
    });
}

fn every_call_in_a_child_fails_and_it_can_open_an_endpoint_of_its_own(network: Network) {
    alone(|| {
        let [near, far] = &network.pair();
        let (mut window, pool) =
            (far.window(16).unwrap(), far.pool::<u8>(1, 8, Placement::default()).unwrap());
        let remote = near.attach(window.key(8.., Rights::all()).unwrap().as_bytes()).unwrap();
        let group = Group::new(1, vec![near.add_peer(&near.address())], Rank(0)).unwrap();
        let mut receive = near.start_recv(Tag(1), vec![0_u8]);
        assert_succeeds(fork(|| {
            let outcomes = [
                near.send(near.tag(1), "x"),
                near.recv(Tag(1), &mut [0_u8]).map(drop),
                near.try_probe(Tag(1)).map(drop),
                near.wait(&mut receive).map(drop),
                near.start_send(near.tag(1), vec![0_u8]).finish().0.map(drop),
                near.scope(|scope| scope.send(near.tag(1), "x").map(drop)),
                near.put(&remote, 0, &[1_u8]),
                near.flush(near.peer),
                near.barrier(&group),
                near.event().map(drop),
                near.remove_peer(near.peer),
                window.write(0, &[1_u8]),
                window.slice::<u8>(..8).map(drop),
            ];
            assert!(outcomes.iter().all(|it| *it == Err(Error::Forked)), "{outcomes:?}");
            assert!(pool.take().is_none());
            let [near, far] = &network.pair();
            near.carry(far, network.long());
        }));
        near.carry(far, 8);
    });
}

fn a_child_keeps_no_port_open(mut network: Network) {
    let ports = |process: Pid| {
        let table = |name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap();
        let tables = [table("tcp"), table("udp")].concat();
        let files = std::fs::read_dir(format!("/proc/{}/fd", process.as_raw_pid())).unwrap();
        let targets = files.filter_map(|file| std::fs::read_link(file.ok()?.path()).ok());
        let is_port = |target: &std::path::PathBuf| {
            let inode = target
                .to_str()
                .unwrap()
                .strip_prefix("socket:[")
                .map(|it| it.trim_end_matches(']'));
            inode.is_some_and(|inode| tables.contains(&format!(" {inode} ")))
        };
        targets.filter(is_port).count()
    };
    network.config.listen = Listen::At("127.0.0.1:0".parse().unwrap());
    alone(|| {
        let _sides = network.pair();
        let child = fork(|| kill_process(rustix::process::getpid(), Signal::STOP).unwrap());
        waitpid(Some(child), WaitOptions::UNTRACED).unwrap();
        let counts = [rustix::process::getpid(), child].map(ports);
        kill_process(child, Signal::CONT).unwrap();
        assert_succeeds(child);
        assert!(counts[0] >= 2 && counts[1] == 0, "{counts:?}");
    });
}
