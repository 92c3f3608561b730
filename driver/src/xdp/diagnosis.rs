//! Turning the kernel's refusals into a cause and a remedy.

use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::interface::Interface;
use super::umem::LARGEST_MTU;
use crate::{Error, Result};

/// What the kernel was asked to do.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Attach,
    Join,
    Create,
    Pin,
    Bind,
    Transmit,
}

/// The limit on locked memory, in words.
pub fn memlock_limit() -> String {
    let limit = getrlimit(Resource::Memlock).current;
    limit.map_or("none".into(), |bytes| format!("{} KiB", bytes >> 10))
}

impl Interface {
    pub fn unusable(&self, cause: impl ToString, remedy: impl ToString) -> Error {
        Error::unusable(format!("xdp/{}", self.name), cause, remedy)
    }

    /// The port's MTU: the one that was asked for, or else the most that is possible. It counts
    /// the bytes of a `tag`, which the interface's own does not.
    pub fn choose_mtu(&self, wanted: Option<usize>, tag: usize) -> Result<usize> {
        let own = self.mtu()?;
        match wanted {
            None => Ok((own + tag).min(LARGEST_MTU)),
            Some(mtu) if mtu > LARGEST_MTU => Err(self.unusable(
                format!("an MTU of {mtu} does not fit an AF_XDP buffer"),
                format!("ask for at most {LARGEST_MTU}, or drive the NIC through VFIO"),
            )),
            Some(mtu) if mtu > own + tag => Err(self.unusable(
                format!("its MTU is {own}, not {}", mtu - tag),
                format!("run `ip link set {} mtu {}`", self.name, mtu - tag),
            )),
            Some(mtu) => Ok(mtu),
        }
    }

    #[cold]
    pub fn explain(&self, step: Step, error: Errno) -> Error {
        let name = &self.name;
        match (step, error) {
            (Step::Attach | Step::Create, Errno::PERM | Errno::ACCESS) => self.unusable(
                "this process may not use AF_XDP",
                "run it as root, or after \
                 `setcap cap_bpf,cap_perfmon,cap_net_admin,cap_net_raw+ep PROGRAM`; on Linux 5.10, \
                 also raise `ulimit -l`",
            ),
            (Step::Attach, Errno::NOSYS | Errno::INVAL) | (Step::Create, Errno::AFNOSUPPORT) => {
                self.unusable(
                    "the kernel lacks AF_XDP or BPF links",
                    "use Linux 5.10 or later, built with CONFIG_XDP_SOCKETS",
                )
            }
            (Step::Attach | Step::Join, Errno::BUSY | Errno::EXIST) => self.unusable(
                "it already has an XDP program, which is not this release of Byway's",
                format!("end the process that attached it, or run `ip link set {name} xdp off`"),
            ),
            (Step::Join, Errno::PERM | Errno::ACCESS) => self.unusable(
                "it already has an XDP program, and this process may not share one",
                "if that is another rank's, run as root or add cap_sys_admin to the program's \
                 capabilities; otherwise end the process that attached it",
            ),
            (Step::Join, Errno::USERS) => self.unusable(
                "another user's processes have it",
                "wait until they end, or use another NIC",
            ),
            (Step::Bind, Errno::BUSY) => self.unusable(
                "another AF_XDP socket has one of its queues",
                "end the process that has it",
            ),
            (Step::Transmit, Errno::NXIO) => {
                self.unusable("the interface has gone", "open the port again when it is back")
            }
            _ => {
                let action = match step {
                    Step::Attach => "attach an XDP program",
                    Step::Join => "share its XDP program",
                    Step::Create => "set up its sockets",
                    Step::Pin => "share buffers with the kernel",
                    Step::Bind => "bind an AF_XDP socket",
                    Step::Transmit => "transmit",
                };
                let cause = format!("cannot {action}: {}", io::Error::from(error));
                self.unusable(cause, "the kernel's log may say more")
            }
        }
    }
}
