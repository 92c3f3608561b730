//! What an origin knows of the memory that other ranks have attached to a dynamic window.
//!
//! It asks a target for a region when it first needs it. `MPI_Win_detach` revokes the region's key, and returns only
//! once every origin has heard of that, so no attachment here is used past its time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use byway_pml::AttachmentId;
use byway_process::lock;

use crate::abi::*;
use crate::error::{Result, fail};
use crate::library::{Core, Library};
use crate::task;

/// An attachment, and the offsets that it reaches.
pub type Region = (AttachmentId, Range<usize>);

#[derive(Default)]
pub struct Regions(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// By rank and start.
    regions: BTreeMap<(usize, usize), Region>,
    /// How many were left when those that had been detached were last swept out.
    swept: usize,
}

impl Known {
    fn find(&mut self, core: &mut Core, rank: usize, address: usize) -> Option<Region> {
        // One that has been detached may hide a newer one.
        loop {
            let (&key, (id, range)) =
                self.regions.range((rank, 0)..=(rank, address)).next_back()?;
            if core.check_attached(*id).is_ok() {
                return range.contains(&address).then(|| (*id, range.clone()));
            }
            core.release(self.regions.remove(&key)?.0);
        }
    }

    fn insert(&mut self, core: &mut Core, rank: usize, region: Region) {
        if self.regions.len() >= 2 * self.swept {
            let ended = self.regions.extract_if(.., |_, it| core.check_attached(it.0).is_err());
            Vec::from_iter(ended).into_iter().for_each(|(_, it)| core.release(it.0));
            self.swept = self.regions.len();
        }
        // Another thread may have found it meanwhile, and may be using its own attachment.
        match self.find(core, rank, region.1.start) {
            Some(_) => core.release(region.0),
            None => drop(self.regions.insert((rank, region.1.start), region)),
        }
    }
}

impl Regions {
    /// The region that holds an address of a rank's, to whose window `known` is attached.
    pub fn locate(
        &self,
        library: Library,
        (rank, known): (usize, AttachmentId),
        address: usize,
    ) -> Result<Region> {
        loop {
            if let Some(region) =
                library.worker().with(|core| lock(&self.0).find(core, rank, address))?
            {
                return Ok(region);
            }
            let (id, attaching) = library.with(|core| core.attach_covering(known, address))?;
            let outcome = task::finish(library, attaching)?;
            library.worker().with(|core| match (&outcome, core.attached_range(id)) {
                (Ok(_), range) => lock(&self.0).insert(core, rank, (id, range)),
                (Err(_), _) => core.release(id),
            })?;
            if let Err(byway::Error::BadKey(_)) = outcome {
                fail!(MPI_ERR_RMA_RANGE, "rank {rank} has attached no memory at {address:#x}");
            }
            outcome?;
        }
    }

    /// The attachments, which the caller is to release.
    pub fn take_all(&self) -> impl Iterator<Item = AttachmentId> + use<> {
        std::mem::take(&mut lock(&self.0).regions).into_values().map(|it| it.0)
    }
}
