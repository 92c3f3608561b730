//! Attaching the [filter] to an interface, or joining the ports that already have.
//!
//! Every port has a descriptor of the one BPF link, so however their processes end, the interface
//! goes back to the kernel with the last. A port that comes later gets its descriptor from the
//! kernel, because the processes that have one may all be stopped.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_prog_info};
use byway_process::Uninherited;
use rustix::io::Errno;

use super::diagnosis::Step;
use super::interface::Interface;
use super::seat::Maps;
use super::socket::Hook;
use super::{bpf, filter};
use crate::Result;

/// How long the kernel may take to detach a program whose last port has closed.
const PATIENCE: Duration = Duration::from_secs(3);
/// The longest frame that [`bpf::run`] keeps in one piece, with room for a kernel's configuration.
const LONGEST_PASSED_ON: usize = 3072;

// From linux/if_link.h.
const IFLA_XDP_DRV_PROG_ID: u16 = 5;
const IFLA_XDP_SKB_PROG_ID: u16 = 6;

/// The attached program. It leaves every frame to the kernel until a seat is taken.
#[derive(Debug)]
pub struct Program {
    _link: Uninherited<OwnedFd>,
    program: OwnedFd,
    pub maps: Maps,
    pub hook: Hook,
}

impl Program {
    pub fn attach_or_join(interface: &Interface) -> Result<Self> {
        let failed = |error| interface.explain(Step::Attach, error);
        let maps = Maps::new().map_err(failed)?;
        let program = bpf::load("byway_roce", &filter::assemble(&maps)).map_err(failed)?;
        let own = bpf::info(program.as_fd()).map_err(failed)?;
        let start = Instant::now();
        loop {
            match attach(&program, interface.index) {
                Ok((link, hook)) => return Ok(Self { _link: link, program, maps, hook }),
                Err(Errno::BUSY | Errno::EXIST) if start.elapsed() < PATIENCE => {}
                Err(error) => return Err(failed(error)),
            }
            match Self::join(interface, &own)? {
                Some(joined) => return Ok(joined),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// Joins the interface's program, unless that is just leaving. It must be like our `own`.
    fn join(interface: &Interface, own: &bpf_prog_info) -> Result<Option<Self>> {
        let attributes = interface.attributes()?;
        let at = |kind, hook| Some((attributes.get(&[libc::IFLA_XDP, kind])?, hook));
        let native = at(IFLA_XDP_DRV_PROG_ID, Hook::Native);
        let Some((id, hook)) = native.or(at(IFLA_XDP_SKB_PROG_ID, Hook::Generic)) else {
            return Ok(None);
        };
        let join = || {
            let program = bpf::program(u32::from_ne_bytes(id))?;
            let theirs: bpf_prog_info = bpf::info(program.as_fd())?;
            // A tag is a hash of the instructions.
            if theirs.tag != own.tag {
                return Err(Errno::BUSY);
            }
            if theirs.created_by_uid != own.created_by_uid {
                return Err(Errno::USERS);
            }
            let link = Uninherited::new(bpf::link_of(theirs.id)?);
            Ok(Self { _link: link, maps: Maps::of(program.as_fd())?, program, hook })
        };
        match join() {
            Err(Errno::NOENT) => Ok(None),
            outcome => outcome.map(Some).map_err(|error| interface.explain(Step::Join, error)),
        }
    }

    /// Gives a frame to the seat that it is for, which a switch would not. If there is no such
    /// seat, or no room, the frame is lost.
    pub fn pass_on(&self, frame: &[u8]) {
        if frame.len() <= LONGEST_PASSED_ON
            && let Err(error) = bpf::run(self.program.as_fd(), frame)
        {
            tracing::debug!(%error, "lost a frame for another port on the interface");
        }
    }
}

fn attach(program: &OwnedFd, index: u32) -> rustix::io::Result<(Uninherited<OwnedFd>, Hook)> {
    let link = |flags| bpf::link(program.as_fd(), index, flags).map(Uninherited::new);
    match link(XDP_FLAGS_DRV_MODE) {
        Ok(link) => Ok((link, Hook::Native)),
        Err(error @ (Errno::BUSY | Errno::EXIST)) => Err(error),
        // Drivers refuse in many ways, most often because of a large MTU.
        Err(_) => Ok((link(XDP_FLAGS_SKB_MODE)?, Hook::Generic)),
    }
}
