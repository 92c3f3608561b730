//! The messages that start a back end. They block, for as long as it likes.
//!
//! No extension of the protocol is accepted, so a ring is enabled as soon as it is set up, and a
//! back end that refuses a message hangs up.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use vhost::vhost_user::Frontend;
use vhost::vhost_user::message::FrontendReq;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;
use vmm_sys_util::eventfd::EventFd;

use super::notification::{Interrupt, Kick};
use crate::error::During;
use crate::pages::{Allocate, Pages};
use crate::pci::IoAddress;
use crate::virtio::features::{Features, Remedies};
use crate::virtio::queues::{Queues, Setup};
use crate::{Error, Options, Result};

/// The back end only translates addresses, so they are made up, and tell it nothing of this process.
/// The pool and each ring get 4 GiB.
const REGION_SPAN: u64 = 1 << 32;
pub const POOL_ADDRESS: IoAddress = IoAddress(REGION_SPAN);
/// The start of a packed ring: both indices are 0, and both wrap counters 1.
const PACKED_START: u32 = 0x8000_8000;

const REMEDIES: Remedies = Remedies {
    legacy: "use a switch that has virtio 1.0",
    packed: "ask for split rings, or turn packed ones on in the switch",
    merging: "turn mergeable buffers on in the switch",
};

/// What each of a port's back ends is given.
pub struct Terms {
    pub name: String,
    options: Options,
    /// The file of the port's buffers, and its length.
    pool: (OwnedFd, usize),
    pub interrupt: Arc<Interrupt>,
}

/// The rings that a back end is about to be told of.
struct Layout {
    regions: Vec<VhostUserMemoryRegionInfo>,
    rings: Vec<(VringConfigData, EventFd)>,
}

fn file_of(pages: &Pages) -> BorrowedFd<'_> {
    pages.file().expect("the pages are shared")
}

fn region(address: u64, file: impl AsRawFd, len: usize) -> VhostUserMemoryRegionInfo {
    VhostUserMemoryRegionInfo {
        guest_phys_addr: address,
        userspace_addr: address,
        memory_size: len as u64,
        mmap_offset: 0,
        mmap_handle: file.as_raw_fd(),
    }
}

impl Setup for Layout {
    type Doorbell = Kick;

    const ALLOCATE: Allocate = Pages::shared;

    fn attach(&mut self, index: u16, size: u16, ring: (&Pages, [usize; 3])) -> Result<Kick> {
        let ((pages, areas), base) = (ring, POOL_ADDRESS.0 + REGION_SPAN * u64::from(1 + index));
        let [desc_table_addr, avail_ring_addr, used_ring_addr] = areas.map(|at| base + at as u64);
        let (kick, theirs) = Kick::new().during("make a doorbell")?;
        self.regions.push(region(base, file_of(pages), pages.as_ptr().len()));
        let config = VringConfigData {
            queue_size: size,
            desc_table_addr,
            avail_ring_addr,
            used_ring_addr,
            ..VringConfigData::default()
        };
        self.rings.push((config, theirs));
        Ok(kick)
    }
}

impl Terms {
    pub fn new(
        name: &str,
        options: &Options,
        pool: &Pages,
        interrupt: Arc<Interrupt>,
    ) -> Result<Self> {
        let file = file_of(pool).try_clone_to_owned().during("share a port's buffers")?;
        let pool = (file, pool.as_ptr().len());
        Ok(Self { name: name.into(), options: options.clone(), pool, interrupt })
    }

    /// Starts the back end on new rings.
    pub fn start(&self, stream: &UnixStream) -> Result<Queues<Kick>> {
        let refusal = |error| {
            let cause = format!("the switch broke off the handshake ({error})");
            Error::unusable(
                &self.name,
                cause,
                "check that this is its vhost-user socket, and see its log",
            )
        };
        let frontend = Frontend::from_stream(stream.try_clone().during("copy a socket")?, 2);
        let offered =
            frontend.set_owner().and_then(|()| frontend.get_features()).map_err(refusal)?;
        // Buffers are merged only on request, since DPDK 22.11 can leave out their count.
        let features = Features(offered).choose(&[], &self.options, &self.name, &REMEDIES)?;
        // The pool is first, because a back end searches the regions for every frame.
        let pool = region(POOL_ADDRESS.0, self.pool.0.as_raw_fd(), self.pool.1);
        let mut layout = Layout { regions: vec![pool], rings: Vec::new() };
        let queues = Queues::new(&mut layout, features, &self.options)?;
        self.describe(&layout, features, &frontend, stream).map_err(refusal)?;
        Ok(queues)
    }

    fn describe(
        &self,
        layout: &Layout,
        features: Features,
        frontend: &Frontend,
        stream: &UnixStream,
    ) -> vhost::Result<()> {
        frontend.set_features(features.0)?;
        frontend.set_mem_table(&layout.regions)?;
        let base = if features.has(VIRTIO_F_RING_PACKED) { PACKED_START } else { 0 };
        for (index, (config, kick)) in layout.rings.iter().enumerate() {
            frontend.set_vring_num(index, config.queue_size)?;
            set_vring_base(stream, index as u32, base).map_err(vhost::Error::IOError)?;
            frontend.set_vring_addr(index, config)?;
            frontend.set_vring_call(index, &self.interrupt.call)?;
            frontend.set_vring_kick(index, kick)?;
        }
        // An answer shows that all of that was taken.
        frontend.get_features().map(drop)
    }
}

/// The `vhost` crate sends only the low half of a base, which leaves out a packed ring's used side.
fn set_vring_base(mut stream: &UnixStream, index: u32, base: u32) -> io::Result<()> {
    let (request, version, len) = (FrontendReq::SET_VRING_BASE.into(), 1, 8);
    stream.write_all([request, version, len, index, base].map(u32::to_ne_bytes).as_flattened())
}
