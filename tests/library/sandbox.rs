//! Life in containers: denied system calls, and namespaces that the tests make with no privilege.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::mpsc;

use byway::{Endpoint, Listen, Rights, Transport};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};

use crate::rig::isolation::{alone, alone_under, apart};
use crate::rig::{
    MOMENT, Network, Side, assert_fails, config, eventually, loopback, noise, seccomp,
};

const SINGLE_COPY: [libc::c_long; 2] = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];
const LONG: usize = 8 << 20;

#[test]
fn long_messages_are_pipelined_where_single_copy_is_denied_from_the_start() {
    alone(|| {
        seccomp::deny(&SINGLE_COPY);
        Network::sm().duet(|side, leads| {
            (0..3).for_each(|_| side.ping_pong(leads, LONG));
            assert!(side.protocols().pipelined >= 3);
            assert_eq!(side.rail(0).get_bytes + side.rail(0).put_bytes, 0);
        });
    });
}

#[test]
fn transfers_under_way_finish_when_single_copy_is_denied() {
    alone(|| {
        let [near, far] = &Network::sm().pair();
        let mut sends = [(); 8].map(|()| near.start_send(near.tag(1), noise(LONG)));
        far.expect(1, LONG);
        assert_eq!((far.protocols().rendezvous_get, near.protocols().pipelined), (1, 0));
        let receives = [(); 6].map(|()| far.start_recv(far.tag(1), vec![0_u8; LONG]));
        seccomp::deny(&SINGLE_COPY);
        assert!(receives.into_iter().all(|receive| receive.finish().1 == noise(LONG)));
        far.expect(1, LONG);
        near.wait_all(&mut sends).unwrap();
        assert!(near.protocols().pipelined > 0);
    });
}

#[test]
fn traffic_flows_where_membarrier_is_denied() {
    alone(|| {
        seccomp::deny(&[libc::SYS_membarrier]);
        Network::sm().duet(|side, leads| (0..2000).for_each(|len| side.ping_pong(leads, len)));
    });
}

#[test]
fn the_next_transport_is_taken_when_rings_cannot_be_made() {
    alone(|| {
        let mut network = Network::tcp();
        network.config.transports.insert(0, Transport::Sm);
        let ends = [network.open(0), network.open(1)];
        seccomp::deny(&[libc::SYS_memfd_create]);
        assert_eq!(talk(ends), ["tcp:lo"]);
    });
}

#[test]
fn the_default_transports_do_without_shared_memory_where_it_is_denied() {
    in_own_network(|| {
        seccomp::deny(&[libc::SYS_memfd_create]);
        assert_eq!(talk([(); 2].map(|()| Endpoint::open(&config(&[])).unwrap())), ["tcp"]);
    });
}

#[test]
fn windows_and_pools_do_without_shared_memory_where_it_is_denied() {
    alone(|| {
        let [near, far] = &Network::sm().pair();
        seccomp::deny(&[libc::SYS_memfd_create]);
        let (window, mut buffer) = (far.window(LONG).unwrap(), near.allocate(LONG).unwrap());
        buffer.copy_from_slice(&noise(LONG));
        let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
        near.put(&remote, 0, &buffer[..]).and(near.flush(near.peer)).unwrap();
        buffer.fill(0);
        window.read(0, &mut buffer[..]).unwrap();
        assert!(buffer[..] == noise(LONG));
    });
}

#[test]
fn rings_leave_room_for_the_heap_in_a_limited_address_space() {
    alone(|| {
        let ends = Vec::from_iter((0..32).map(|_| Endpoint::open(&config(&[])).unwrap()));
        // Each progress thread has its arena once it has served a call.
        ends.windows(2)
            .for_each(|pair| _ = pair[0].transports_to(pair[0].add_peer(&pair[1].address())));
        let hub = Endpoint::open(&config(&[])).unwrap();
        let used = crate::rig::heap::status("VmSize:") as u64;
        let limit = Rlimit { current: Some(used + (100 << 20)), maximum: None };
        setrlimit(Resource::As, limit).unwrap();
        let rails =
            ends.iter().flat_map(|it| hub.transports_to(hub.add_peer(&it.address())).unwrap());
        assert_eq!(BTreeSet::from_iter(rails), ["sm", "tcp"].map(String::from).into());
        assert_fails(hub.window(90 << 20), &["`ulimit -v`"]);
        assert!(Vec::<u8>::new().try_reserve(32 << 20).is_ok());
    });
}

#[test]
fn an_endpoint_opens_where_netlink_and_ipv6_are_denied_and_advertises_its_default_route() {
    in_own_network(|| {
        ip("link add wire up type veth peer name other");
        ip("link set other up");
        ip("address add 10.77.0.1/24 dev wire");
        ip("route add default via 10.77.0.9");
        [libc::AF_NETLINK, libc::AF_INET6].into_iter().for_each(seccomp::deny_family);
        let mut config = config(&[]);
        config.listen = Listen::Any;
        let ends = [(); 2].map(|()| Endpoint::open(&config).unwrap());
        let advertised =
            Vec::from_iter(ends[0].address().candidates().map(|it| it.ip().to_string()));
        assert_eq!(advertised, ["10.77.0.1"]);
        assert_eq!(talk(ends), ["sm"]);
    });
}

#[test]
fn whichever_descriptor_a_peer_lacks_for_a_connection_the_caller_hears_of_the_limit() {
    let caller = |side: &Side| {
        let mut address = [0_u8; byway::Address::LEN];
        side.recv(side.tag(0), &mut address).unwrap();
        let mut outcomes = Vec::new();
        while outcomes.last().is_none_or(Result::is_err) {
            side.send(side.tag(1), &[outcomes.len()]).unwrap();
            side.hear(1);
            let fresh = Endpoint::open(&config(&[])).unwrap();
            let peer = fresh.add_peer(&byway::Address::from_bytes(&address).unwrap());
            outcomes.push(fresh.transports_to(peer));
        }
        side.send(side.tag(1), &[usize::MAX]).unwrap();
        assert!(outcomes.pop().is_some() && !outcomes.is_empty());
        outcomes.into_iter().for_each(|outcome| assert_fails(outcome, &["`ulimit -n`"]));
    };
    apart(config(&[]), &["prlimit", "--nofile=100"], caller, |side| {
        side.send(side.tag(0), &side.address().to_bytes()).unwrap();
        let (mut hoard, mut spare) = (Vec::new(), [0_usize]);
        while side.recv(side.tag(1), &mut spare).is_ok() && spare != [usize::MAX] {
            // The last attempt's descriptors have yet to be closed.
            std::thread::sleep(5 * MOMENT);
            hoard.extend(std::iter::from_fn(|| std::fs::File::open("/").ok()));
            hoard.truncate(hoard.len() - spare[0]);
            side.say(1);
        }
    });
}

/// Shared memory itself still works there; a process id is what must not be trusted.
#[test]
fn no_single_copy_crosses_into_another_pid_namespace() {
    let check = |side: &Side, leads| {
        assert_eq!(side.transports_to(side.peer).unwrap(), ["sm"]);
        side.ping_pong(leads, LONG);
        assert!(side.protocols().pipelined > 0);
        assert_eq!(side.rail(0).get_bytes + side.rail(0).put_bytes, 0);
    };
    let launcher = ["unshare", "--map-root-user", "--pid", "--kill-child"];
    let config = config(&[Transport::Sm, loopback()]);
    apart(config, &launcher, |side| check(side, true), |side| check(side, false));
}

#[test]
fn hosts_whose_bridges_share_an_address_are_joined_by_the_wire_between_them() {
    let tcp = |name: &str| Transport::Tcp(Some(name.into()));
    in_own_network(|| {
        for (rails, chosen) in [
            (vec![Transport::Sm, Transport::Tcp(None)], "tcp"),
            (vec![Transport::Sm, tcp("docker0"), tcp("wire")], "tcp:wire"),
        ] {
            assert_eq!(talk(two_hosts(&rails)), [chosen]);
        }
    });
}

/// Dials from the first endpoint, sends a long message each way, and names their transports.
fn talk([near, far]: [Endpoint; 2]) -> Vec<String> {
    let addresses = [near.address(), far.address()];
    let (near, far) = (Side::facing(near, &addresses[1]), Side::facing(far, &addresses[0]));
    let transports = near.transports_to(near.peer).unwrap();
    near.carry(&far, LONG);
    far.carry(&near, LONG);
    transports
}

/// Runs `test` where it may make networks, and can reach none but those.
pub fn in_own_network(test: impl FnOnce()) {
    alone_under(&["unshare", "--map-root-user", "--net"], || {
        ip("link set lo up");
        test();
    });
}

/// Configures the calling thread's network namespace.
pub fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status().expect("iproute2");
    assert!(status.success(), "ip {arguments}");
}

/// Moves the calling thread to a new network namespace, which has Docker's bridge.
fn become_host() {
    // SAFETY: only unsharing the descriptor table is hazardous.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
    ip("link set lo up");
    ip("link add docker0 type bridge");
    ip("link add container up master docker0 type veth peer name inside");
    ip("link set inside up");
    ip("address add 172.17.0.1/16 dev docker0");
    ip("link set docker0 up");
}

/// Opens an endpoint on the `n`th host. Both use one port, so a call to the bridge is answered.
fn open_on_host(n: u8, rails: &[Transport]) -> Endpoint {
    ip(&format!("address add 10.77.0.{n}/24 dev wire"));
    ip("link set wire up");
    let is_up = |name| byway_btl::tcp::interfaces().unwrap().iter().any(|it| it.name == name);
    eventually(|| is_up("wire") && is_up("docker0"));
    let mut config = config(rails);
    config.listen = Listen::At("0.0.0.0:7000".parse().unwrap());
    Endpoint::open(&config).unwrap()
}

/// An endpoint on each of two new hosts. The caller stays on the first, from which it must dial.
fn two_hosts(rails: &[Transport]) -> [Endpoint; 2] {
    become_host();
    let (first, (wired, is_wired)) = (gettid().as_raw_pid(), mpsc::channel());
    std::thread::scope(|scope| {
        let second = scope.spawn(move || {
            become_host();
            ip(&format!("link add wire type veth peer name wire netns {first}"));
            wired.send(()).unwrap();
            open_on_host(2, rails)
        });
        is_wired.recv().unwrap();
        [open_on_host(1, rails), second.join().unwrap()]
    })
}
