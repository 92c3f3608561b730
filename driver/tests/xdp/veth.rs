//! A veth pair between two new network namespaces, which vanish with the test.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use byway_driver::Options;
use byway_driver::testing::Xdp;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// The name of the interface at each end.
pub const NAME: &str = "wire";

/// A namespace. Each method moves the calling thread into it, and leaves it there.
pub struct End(File);

impl End {
    fn new() -> Self {
        // SAFETY: only unsharing the descriptor table can break other threads' assumptions.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("these tests need root");
        Self(File::open("/proc/thread-self/ns/net").unwrap())
    }

    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    /// Runs `ip`, and returns what it prints.
    pub fn ip(&self, arguments: &str) -> String {
        self.enter();
        let output = Command::new("ip").args(arguments.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn open_with(&self, options: &Options) -> byway_driver::Result<Xdp> {
        self.enter();
        Xdp::open(NAME, options)
    }

    pub fn open(&self) -> Xdp {
        self.open_with(&Options::default()).unwrap()
    }

    /// Opens `INTERFACE@ADDRESS`.
    pub fn open_named(&self, name: &str) -> Xdp {
        self.enter();
        Xdp::open(name, &Options::default()).unwrap()
    }

    pub fn has_program(&self) -> bool {
        self.ip("link show wire").contains("xdp")
    }
}

/// Both ends, which are up at 198.51.100.1 and 198.51.100.2.
pub fn pair(mtu: usize, queues: u32) -> (End, End) {
    let (near, far) = (End::new(), End::new());
    let link = format!("name {NAME} mtu {mtu} numrxqueues {queues} numtxqueues {queues}");
    let namespace = format!("/proc/{}/fd/{}", std::process::id(), far.0.as_raw_fd());
    near.ip(&format!("link add {link} type veth peer {link} netns {namespace}"));
    for (end, host) in [(&near, 1), (&far, 2)] {
        end.ip(&format!("address add 198.51.100.{host}/24 dev {NAME}"));
        end.ip("link set wire up");
    }
    (near, far)
}
