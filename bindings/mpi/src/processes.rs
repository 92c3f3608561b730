//! What MPI calls a group: processes in an order, which this one need not be among.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use byway::{Group, Rank};
use foldhash::HashMap;

use crate::abi::*;
use crate::error::Result;
use crate::handle::{Object, publish, table};
use crate::library::Library;

/// Their ranks in the world. None is there twice.
#[derive(Clone, Default)]
pub struct Processes(Arc<Members>);

#[derive(Default)]
struct Members {
    in_order: Vec<u32>,
    /// The inverse of that, made when it is first needed.
    ranks: OnceLock<HashMap<u32, usize>>,
}

impl Object for Processes {
    type Handle = MPI_Group;
    table!(Processes);

    fn predefined(handle: MPI_Group) -> Option<Self> {
        (handle == MPI_GROUP_EMPTY).then(Self::default)
    }
}

impl Deref for Processes {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.0.in_order
    }
}

impl FromIterator<u32> for Processes {
    fn from_iter<I: IntoIterator<Item = u32>>(world_ranks: I) -> Self {
        Self(Members { in_order: Vec::from_iter(world_ranks), ranks: OnceLock::new() }.into())
    }
}

impl Processes {
    /// The members of one of the core's groups.
    pub fn of(library: Library, group: &Group) -> Self {
        group.members().iter().filter_map(|&it| Some(library.world().rank_of(it)?.0)).collect()
    }

    /// The core's group of them, which this process must be in. Its key is a hash of them and of `words`.
    pub fn group(&self, library: Library, words: &[u64]) -> Result<Group> {
        let ranks = Vec::from_iter(self.iter().copied().map(Rank));
        library.with(|core| core.derive_group(library.world(), &ranks, words))
    }

    /// The rank among them of a rank of the world.
    pub fn rank_of(&self, process: u32) -> Option<usize> {
        self.0.ranks.get_or_init(|| self.iter().copied().zip(0..).collect()).get(&process).copied()
    }

    /// This process's rank among them.
    pub fn own_rank(&self, library: Library) -> Option<usize> {
        self.rank_of(library.world().rank().0)
    }

    /// Those that are also among `others`, or else those that are not.
    pub fn filtered(&self, others: &Self, are_shared: bool) -> Self {
        self.iter().copied().filter(|&it| others.rank_of(it).is_some() == are_shared).collect()
    }

    /// These and then `others`, which must be different processes.
    pub fn followed_by(&self, others: &Self) -> Self {
        self.iter().chain(others.iter()).copied().collect()
    }

    /// `MPI_IDENT`, `MPI_SIMILAR` or `MPI_UNEQUAL`, which are in rising order in both interfaces.
    pub fn compare(&self, others: &Self) -> c_int {
        match self.len() == others.len() {
            true if **self == **others => MPI_IDENT,
            true if self.filtered(others, false).is_empty() => MPI_SIMILAR,
            _ => MPI_UNEQUAL,
        }
    }

    /// A handle for the program.
    pub fn publish(self) -> Result<MPI_Group> {
        if self.is_empty() { Ok(MPI_GROUP_EMPTY) } else { publish(self) }
    }
}
