//! However many peers on a rail are stopped with sends waiting for them, a healthy peer is served.

use byway::{Address, Endpoint, Tag};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};

use crate::rig::isolation::apart_until_killed;
use crate::rig::{Network, Side, noise};

on!([sm, tcp, udp]: stopped_peers_with_full_queues_do_not_hold_up_a_healthy_one);

/// Enough to hold every send buffer that a verbs rail starts with, twice over.
const STOPPED: usize = 20;

fn stopped_peers_with_full_queues_do_not_hold_up_a_healthy_one(network: Network) {
    let open = || Endpoint::open(&network.config).unwrap();
    let server = |child: &Side| {
        let (endpoint, mut pid) = (open(), [0]);
        child.recv(child.tag(0), &mut pid).unwrap();
        let pid = Pid::from_raw(pid[0]).unwrap();
        let connect = |_| {
            let (address, _) = child.recv_vec(child.tag(0), Address::LEN).unwrap();
            let peer = endpoint.add_peer(&Address::from_bytes(&address).unwrap());
            endpoint.transports_to(peer).unwrap();
            peer
        };
        let stopped: Vec<_> = (0..STOPPED).map(connect).collect();
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
        for &peer in &stopped {
            (0..32).for_each(|_| drop(endpoint.start_send((peer, Tag(2)), noise(8000))));
        }

        let (address, other) = (endpoint.address(), open());
        let (far, near) = (Side::facing(other, &address), endpoint);
        let near = Side::facing(near, &far.address());
        for len in [8, 4096, 8000, 1 << 20].repeat(10) {
            near.carry(&far, len);
            far.carry(&near, len);
        }
        assert!(stopped.iter().all(|&peer| near.transports_to(peer).is_ok()));
        kill_process(pid, Signal::KILL).unwrap();
    };
    apart_until_killed(network.config.clone(), server, |parent| {
        parent.send(parent.tag(0), &[getpid().as_raw_pid()]).unwrap();
        let endpoints: Vec<_> = (0..STOPPED).map(|_| open()).collect();
        for endpoint in &endpoints {
            parent.send(parent.tag(0), &endpoint.address().to_bytes()).unwrap();
        }
        parent.hear(1);
    });
}
