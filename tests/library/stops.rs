//! A peer that is stopped, as under a debugger, is not dead, and holds up only what depends on it.

use std::time::Duration;

use byway::{Endpoint, Envelope, Error, Op, Rights, Tag, Transport};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};

use crate::rig::Victim;
use crate::rig::isolation::apart;
use crate::rig::{MOMENT, Network, Side, config, eventually, loopback, noise};

on!([sm, tcp, udp]:
    a_receiver_that_is_stopped_under_a_flood_resumes_with_nothing_lost,
    closing_gives_up_on_a_stopped_peer_at_its_deadline,
);

fn tell_pid(side: &Side) {
    side.send(side.tag(9), &[getpid().as_raw_pid()]).unwrap();
}

fn hear_pid(side: &Side) -> Pid {
    let mut pid = [0];
    side.recv(side.tag(9), &mut pid).unwrap();
    Pid::from_raw(pid[0]).unwrap()
}

fn await_stop(child: Pid) {
    waitid(WaitId::Pid(child), WaitIdOptions::STOPPED).unwrap();
}

fn a_receiver_that_is_stopped_under_a_flood_resumes_with_nothing_lost(network: Network) {
    let lengths = || network.lengths().into_iter().cycle().take(200);
    // Longer than a NIC would go on trying.
    let pause = if network.attributes.kind == "verbs" { 150 * MOMENT } else { 10 * MOMENT };
    let sender = |side: &Side| {
        let child = hear_pid(side);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                await_stop(child);
                std::thread::sleep(pause);
                kill_process(child, Signal::CONT).unwrap();
            });
            let mut sends: Vec<_> =
                lengths().map(|len| side.start_send(side.tag(1), noise(len))).collect();
            side.wait_all(&mut sends).unwrap();
            side.hear(1);
        });
    };
    apart(network.config.clone(), &[], sender, |side| {
        tell_pid(side);
        for (index, len) in lengths().enumerate() {
            if index == 10 {
                kill_process(getpid(), Signal::STOP).unwrap();
            }
            side.expect(1, len);
        }
        side.say(1);
    });
}

fn closing_gives_up_on_a_stopped_peer_at_its_deadline(network: Network) {
    let closer = |side: &Side| {
        let (child, mut address) = (hear_pid(side), [0_u8; byway::Address::LEN]);
        side.recv(side.tag(0), &mut address).unwrap();
        let mut hasty = network.config.clone();
        hasty.close_timeout = MOMENT;
        let endpoint = Endpoint::open(&hasty).unwrap();
        let peer = endpoint.add_peer(&byway::Address::from_bytes(&address).unwrap());
        endpoint.transports_to(peer).unwrap();
        kill_process(child, Signal::STOP).unwrap();
        await_stop(child);
        drop(endpoint.start_send((peer, Tag(1)), noise(network.long())));
        let closed = endpoint.close();
        kill_process(child, Signal::CONT).unwrap();
        assert_eq!(closed, Err(Error::TimedOut));
        side.say(1);
    };
    apart(network.config.clone(), &[], closer, |side| {
        tell_pid(side);
        side.send(side.tag(0), &side.address().to_bytes()).unwrap();
        side.hear(1);
    });
}

#[test]
fn a_peer_on_the_roce_engine_is_kept_however_long_it_is_stopped() {
    let mut config = Network::udp().config;
    // Its link fails after a tenth of a second.
    (config.verbs.retry_exponent, config.silence_timeout) = (Some(12), Duration::from_secs(4));
    Victim::with(&config, |victim| {
        let side = Side::facing(Endpoint::open(&config).unwrap(), &victim.address);
        let remote = side.attach(&victim.key).unwrap();
        victim.stop();
        let put = side.start_put(&remote, 0, noise(1 << 20));
        std::thread::sleep(2 * config.silence_timeout);
        victim.resume();
        put.finish().0.unwrap();
        side.flush(side.peer).unwrap();
        let mut found = vec![0_u8; 1 << 20];
        side.get(&remote, 0, &mut found).unwrap();
        assert!(found == noise(1 << 20) && side.rail(0).failovers > 0);
    });
}

/// Longer than a page on any machine.
const HALF: usize = 64 << 10;

/// Has this process stop when it reaches the second half of a buffer, of `HALF` bytes or more.
fn stop_halfway(buffer: &mut [u8]) {
    extern "C" fn stop(_: libc::c_int, fault: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel describes the fault, and a handler may make these calls.
        unsafe {
            let size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let page = (*fault).si_addr().map_addr(|at| at - at % size);
            libc::mprotect(page, HALF, libc::PROT_READ | libc::PROT_WRITE);
            libc::raise(libc::SIGSTOP);
        }
    }
    let half = buffer.len() / 2;
    // SAFETY: the pages are the buffer's alone, and the handler gives them back.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (stop as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
        libc::mprotect(buffer[half..].as_mut_ptr().cast(), HALF, libc::PROT_NONE);
    }
}

/// Adds ones to a mapped window, and stops on reaching the second half of them.
fn stop_while_accumulating(side: &Side) {
    let remote = side.attach(&side.recv_vec(side.tag(0), 4096).unwrap().0).unwrap();
    let mut ones = side.allocate::<u8>(2 * HALF).unwrap();
    ones.fill(1);
    stop_halfway(&mut ones);
    side.accumulate(&remote, 0, Op::Sum, &ones[..]).unwrap();
}

#[test]
fn a_peer_that_is_stopped_in_a_copy_keeps_that_buffer_and_holds_up_nothing_else() {
    let mut hasty = config(&[Transport::Sm]);
    hasty.close_timeout = MOMENT;
    let receiver = |side: &Side| {
        let child = hear_pid(side);
        for is_cut_off in [true, false] {
            let (endpoint, healthy) =
                (Endpoint::open(&hasty).unwrap(), Endpoint::open(&hasty).unwrap());
            let (near, far) = (Side::facing(healthy, &endpoint.address()), endpoint.share());
            side.send(side.tag(0), &far.address().to_bytes()).unwrap();
            // The sender copies the second half of its message straight into this buffer.
            let pool = far.pool::<u8>(1, 16 * HALF, Default::default()).unwrap();
            let message = far.claim(Tag(1)).unwrap();
            // A message that is received before its connection is open would come in fragments.
            let sender = message.status().source;
            assert_eq!(far.transports_to(sender).unwrap(), ["sm"]);
            let receive = message.start_recv(pool.take().unwrap()).into_future();
            await_stop(child);

            if is_cut_off {
                far.cut_off(sender);
            }
            near.send(near.tag(2), "healthy").unwrap();
            assert_eq!(far.recv_vec(Tag(2), 64).unwrap().0, b"healthy");
            assert_eq!(far.close().is_ok(), is_cut_off);
            drop((receive, far));
            std::thread::sleep(5 * MOMENT);
            assert!(pool.take().is_none(), "a buffer came back while a peer could write it");
            kill_process(child, Signal::CONT).unwrap();
            eventually(|| pool.take().is_some());
        }
    };
    apart(config(&[Transport::Sm]), &[], receiver, |side| {
        tell_pid(side);
        for _ in 0..2 {
            let address =
                byway::Address::from_bytes(&side.recv_vec(side.tag(0), 4096).unwrap().0).unwrap();
            let mut data = side.allocate::<u8>(16 * HALF).unwrap();
            stop_halfway(&mut data);
            assert!(side.send((side.add_peer(&address), Tag(1)), &data[..]).is_err());
        }
    });
}

#[test]
fn a_process_that_is_stopped_with_a_windows_atomics_lock_stalls_no_engine() {
    let owner = |owner: &Side| {
        let (child, window) = (hear_pid(owner), owner.window(2 * HALF).unwrap());
        let key = window.key(.., Rights::all()).unwrap();
        let open = |transport| Endpoint::open(&config(&[transport])).unwrap();
        let (far, near) =
            (Side::facing(open(loopback()), &owner.address()), open(Transport::Sm).share());
        near.add_peer(&owner.address());
        let (to_near, remote) =
            (owner.add_peer(&near.address()), far.attach(key.as_bytes()).unwrap());
        let mapped = near.attach(key.as_bytes()).unwrap();
        owner.send(owner.tag(0), key.as_bytes()).unwrap();
        await_stop(child);

        std::thread::scope(|threads| {
            assert_eq!(
                near.within(MOMENT).fetch_op(&mapped, 1, Op::Sum, 9_u8),
                Err(Error::TimedOut)
            );
            assert_eq!(
                owner.within(MOMENT).wait_signal(&window, 0, |_| true),
                Err(Error::TimedOut)
            );
            let waiter = threads.spawn(|| near.fetch_op(&mapped, 1, Op::Sum, 5_u8));
            far.accumulate(&remote, 0, Op::Sum, &[2_u8]).unwrap();
            far.accumulate(&remote, 0, Op::Max, &[2_u8]).unwrap();
            assert_eq!(far.within(5 * MOMENT).flush(far.peer), Err(Error::TimedOut));

            // Together they are far more than the owner would keep.
            let zeros = std::sync::Arc::<[u8]>::from(vec![0; 2 * HALF]);
            (0..400).for_each(|_| drop(far.start_accumulate(&remote, 0, Op::Sum, zeros.clone())));
            let long = owner.start_recv(Tag(2), vec![0_u8; 1 << 20]);
            far.send(far.tag(2), &noise(1 << 20)).unwrap();
            assert!(long.finish().1 == noise(1 << 20));
            assert_eq!(near.within(MOMENT).recv(Tag(9), &mut [0_u8]), Err(Error::TimedOut));

            let patient = Duration::from_secs(30);
            far.within(patient).send(Envelope::from(far.tag(1)).confirmed(), "on").unwrap();
            owner.within(patient).send(Envelope::new(to_near, Tag(1)).confirmed(), "on").unwrap();
            assert!(!waiter.is_finished());
            kill_process(child, Signal::CONT).unwrap();
            assert_eq!(waiter.join().unwrap(), Ok(1));
        });
        assert_eq!(far.fetch_op(&remote, 0, Op::Sum, 0_u8), Ok(3));
        far.flush(far.peer).unwrap();
        owner.hear(1);
        owner.revoke(&key).unwrap();
    };
    apart(config(&[Transport::Sm, loopback()]), &[], owner, |side| {
        tell_pid(side);
        stop_while_accumulating(side);
        side.say(1);
    });
}
