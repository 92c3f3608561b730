//! Windows.
//!
//! Each rank's part is a window of the core's, with one key. The ranks gather the ids of those keys, and each attaches
//! to another only when it first opens an [epoch](epochs) there. The core then checks, orders and carries every access.

mod access;
mod epochs;
mod exposure;
pub mod memory;
mod reductions;
mod regions;

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use byway::Peer;
use byway_pml::{AttachmentId, KeyId};

pub use self::access::{Pending, Remote, let_run, over};
pub use self::epochs::Epochs;
use self::epochs::Gate;
pub use self::exposure::{Exposure, Flavor};
pub use self::reductions::Update;
use self::regions::Regions;
use crate::abi::*;
use crate::attributes::Attributes;
use crate::collective;
use crate::comm::Comm;
use crate::errhandler::ErrhandlerSlot;
use crate::error::{Result, fail, require};
use crate::handle::{Object, table};
use crate::info::Info;
use crate::label::Label;
use crate::library::{Core, Library};
use crate::task;

pub struct Win {
    pub epochs: Epochs,
    pub exposure: Exposure,
    pub regions: Regions,
    /// The values of the predefined attributes, whose addresses the program may keep.
    size: i64,
    small_attributes: [c_int; 3],
    pub hints: Info,
    pub name: Label,
    pub attributes: Attributes<MPI_Win>,
    pub errhandler: ErrhandlerSlot,
}

impl Object for Win {
    type Handle = MPI_Win;
    table!(Win);
}

/// One rank's part of a window.
pub struct Target {
    gate: Gate,
    /// It is there whenever the gate is open.
    attachment: OnceLock<AttachmentId>,
    peer: Peer,
    key: KeyId,
    /// The bytes in a unit of displacement.
    pub unit: i64,
    pub size: usize,
}

impl Target {
    /// A local flush does not say whether the gets before it have failed, but then the attachment has ended.
    #[inline(always)]
    fn check_attached(&self, core: &mut Core) -> byway::Result<()> {
        self.attachment.get().map_or(Ok(()), |&it| core.check_attached(it))
    }
}

impl Win {
    /// Makes a window of what `expose` gives at each rank. If that fails at any, this does at all.
    pub fn new(
        comm: &Comm,
        unit: i64,
        expose: impl FnOnce(&Comm) -> Result<Exposure>,
    ) -> Result<Self> {
        comm.check_intra()?;
        let (library, comm) = (comm.library, comm.private_duplicate()?);
        let own = expose(&comm).and_then(|exposure| {
            require!(unit > 0, MPI_ERR_DISP, "`disp_unit` is {unit}, which is not positive");
            Ok(exposure)
        });
        let words = own.as_ref().map_or([0; 3], |it| [it.key.0, unit as u64, it.size as u64]);
        let all = task::block_on(library, collective::allgather(library, &comm.group, &[words]))?;
        let exposure = own?;
        if let Some(rank) = all.iter().position(|&[_, unit, _]| unit == 0) {
            fail!(MPI_ERR_OTHER, "rank {rank} could not make its part of the window");
        }
        let targets =
            comm.group.members().iter().zip(all).map(|(&peer, [key, unit, size])| Target {
                gate: Gate::default(),
                attachment: OnceLock::new(),
                peer,
                key: KeyId(key),
                unit: unit as i64,
                size: size as usize,
            });
        let (targets, flavor) = (targets.collect(), exposure.flavor);
        Ok(Self {
            epochs: Epochs::new(comm, targets, flavor == Flavor::Shared),
            regions: Regions::default(),
            size: exposure.size as i64,
            small_attributes: [
                unit.try_into().unwrap_or(MPI_UNDEFINED),
                flavor as c_int,
                MPI_WIN_UNIFIED,
            ],
            exposure,
            hints: Info::default(),
            name: Label::default(),
            attributes: Attributes::default(),
            errhandler: ErrhandlerSlot::default(),
        })
    }

    #[inline(always)]
    pub fn library(&self) -> Library {
        self.epochs.comm.library
    }

    /// A predefined attribute as C has it, and as Fortran does.
    pub fn predefined_attribute(&self, keyval: c_int) -> Option<(*mut c_void, i64)> {
        let small = |value: &c_int| ((&raw const *value).cast_mut().cast(), (*value).into());
        let (base, [unit, flavor, model]) = (self.exposure.base(), &self.small_attributes);
        Some(match keyval {
            MPI_WIN_BASE => (base, base.addr() as i64),
            MPI_WIN_SIZE => ((&raw const self.size).cast_mut().cast(), self.size),
            MPI_WIN_DISP_UNIT => small(unit),
            MPI_WIN_CREATE_FLAVOR => small(flavor),
            MPI_WIN_MODEL => small(model),
            _ => return None,
        })
    }

    /// Returns once no rank can reach this one's part. It is collective.
    pub fn close(&self) -> Result {
        let library = self.library();
        let flushed = self.epochs.close_all();
        // Each rank lets go before the barrier, so that no revocation has to wait for one that has gone on to compute.
        library.worker().with(|core| {
            let attached = self.epochs.targets.iter().filter_map(|it| it.attachment.get().copied());
            attached.chain(self.regions.take_all()).for_each(|it| core.release(it));
        })?;
        let met = self.epochs.barrier();
        flushed.and(met).and(self.exposure.revoke_all())
    }
}
