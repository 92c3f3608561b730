//! What the kernel lets this user do: lock memory, and copy straight from another process.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{fs, io};

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::Verdict;

/// The limits on locked memory, which RDMA registrations count against. Nothing means unlimited.
#[derive(Serialize)]
pub struct Memlock {
    pub soft_bytes: Option<u64>,
    pub hard_bytes: Option<u64>,
}

impl Memlock {
    pub fn query() -> Self {
        let limit = getrlimit(Resource::Memlock);
        Self { soft_bytes: limit.current, hard_bytes: limit.maximum }
    }
}

/// Whether `sm` can move a large message with one copy.
pub fn single_copy() -> Verdict {
    Verdict::of(&read_from_a_child().map_err(|error| {
        let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let remedy = remedy(&error, yama.trim());
        format!("process_vm_readv failed: {error}, so sm copies large messages twice; {remedy}")
    }))
}

fn remedy(error: &io::Error, ptrace_scope: &str) -> &'static str {
    match (error.raw_os_error(), ptrace_scope) {
        (Some(libc::ENOSYS), _) => "use a kernel with CONFIG_CROSS_MEMORY_ATTACH",
        (_, "1") => {
            "start the ranks with a PMI launcher, or run `sysctl kernel.yama.ptrace_scope=0`"
        }
        (_, "2") => "run `sysctl kernel.yama.ptrace_scope=0`",
        (_, "3") => "set kernel.yama.ptrace_scope to 0 in /etc/sysctl.d and reboot",
        _ => "allow the call in the seccomp profile, or give the container CAP_SYS_PTRACE",
    }
}

/// Has a child read this process. That is the test which ranks face: a process may always read
/// itself, and under Yama its descendants, but a rank is neither to its peers.
fn read_from_a_child() -> io::Result<()> {
    let parent = rustix::process::getpid().as_raw_pid();
    let read_parent = move || {
        static BYTE: u8 = 1;
        let mut copy = 0_u8;
        let here = libc::iovec { iov_base: (&raw mut copy).cast(), iov_len: 1 };
        let there = libc::iovec { iov_base: (&raw const BYTE).cast_mut().cast(), iov_len: 1 };
        // SAFETY: only `copy` is written. A fork leaves `BYTE` at the address that the parent has.
        match unsafe { libc::process_vm_readv(parent, &here, 1, &there, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    };
    // The hook's error comes back as that of the spawn. What runs after it need only succeed.
    let mut child = Command::new(std::env::current_exe()?);
    child.arg("--help").stdout(Stdio::null());
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    let status = unsafe { child.pre_exec(read_parent) }.status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other(status.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_for_single_copy_follows_from_what_forbids_it() {
        let [denied, absent] = [libc::EPERM, libc::ENOSYS].map(io::Error::from_raw_os_error);
        assert!(remedy(&denied, "1").contains("sysctl kernel.yama.ptrace_scope=0"));
        assert!(remedy(&denied, "3").contains("reboot"));
        assert!(remedy(&denied, "0").contains("seccomp"));
        assert!(remedy(&absent, "1").contains("CONFIG_CROSS_MEMORY_ATTACH"));
    }
}
