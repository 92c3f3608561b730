//! A peer in another process, which a test stops and kills.

use byway::{Address, Config, Endpoint, Rights};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};

use super::Side;
use super::isolation::apart_until_killed;

/// A process that has an endpoint and a window, and makes no call.
pub struct Victim {
    pid: Pid,
    pub address: Address,
    pub key: Vec<u8>,
}

impl Victim {
    /// Runs `test` with a victim, which is killed afterwards if it still lives.
    pub fn with(config: &Config, test: impl FnOnce(&Self)) {
        let here = |side: &Side| {
            let hear = || side.recv_vec(side.tag(0), 4096).unwrap().0;
            let pid = Pid::from_raw(i32::from_le_bytes(hear().try_into().unwrap())).unwrap();
            let victim = Self { pid, address: Address::from_bytes(&hear()).unwrap(), key: hear() };
            test(&victim);
            victim.kill();
        };
        apart_until_killed(config.clone(), here, |side| {
            let endpoint = Endpoint::open(config).unwrap();
            // Nobody maps this kind, so a put needs the owner.
            let window = endpoint.window_from(vec![0_u8; 1 << 20], Default::default()).unwrap();
            let key = window.key(.., Rights::all()).unwrap();
            let (pid, address) =
                (getpid().as_raw_pid().to_le_bytes(), endpoint.address().to_bytes());
            [&pid[..], &address, key.as_bytes()]
                .iter()
                .for_each(|it| side.send(side.tag(0), *it).unwrap());
            side.hear(1);
        });
    }

    /// Returns once it is stopped.
    pub fn stop(&self) {
        kill_process(self.pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(self.pid), WaitIdOptions::STOPPED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(self.pid, Signal::CONT).unwrap();
    }

    pub fn kill(&self) {
        kill_process(self.pid, Signal::KILL).unwrap();
    }
}
