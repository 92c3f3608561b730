//! What an `MPI_Win` names.

use std::ffi::{c_int, c_void};

use super::epochs::Epochs;
use super::exposure::{Exposure, Flavor};
use super::regions::Regions;
use super::target::Target;
use crate::abi::*;
use crate::attributes::Attributes;
use crate::collective;
use crate::comm::Comm;
use crate::errhandler::ErrhandlerSlot;
use crate::error::{Result, fail, require};
use crate::handle::{Object, table};
use crate::info::Info;
use crate::label::Label;
use crate::library::Library;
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
        let targets = comm.group.members().iter().zip(all).map(|(&peer, it)| Target::new(peer, it));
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
            let attached = self.epochs.targets.iter().filter_map(Target::attachment);
            attached.chain(self.regions.take_all()).for_each(|it| core.release(it));
        })?;
        let met = self.epochs.barrier();
        flushed.and(met).and(self.exposure.revoke_all())
    }
}
