//! MPI's functions, by subject. Each has the name of its line in the table, in lower case and without `MPI_`.

#![allow(clippy::too_many_arguments, reason = "the standard has chosen them")]

mod accesses;
pub use self::accesses::*;

mod accumulates;
pub use self::accumulates::*;

mod attributes;
pub use self::attributes::*;

mod buffered;
pub use self::buffered::*;

mod collectives;
pub use self::collectives::*;

mod communicators;
pub use self::communicators::*;

mod constructors;
pub use self::constructors::*;

mod datatypes;
pub use self::datatypes::*;

mod environment;
pub use self::environment::*;

mod epochs;
pub use self::epochs::*;

mod errors;
pub use self::errors::*;

mod exchanges;
pub use self::exchanges::*;

mod file_access;
pub use self::file_access::*;

mod files;
pub use self::files::*;

mod fortran;
pub use self::fortran::*;

mod generalized;
pub use self::generalized::*;

#[cfg(not(standard_abi))]
mod gpus;
#[cfg(not(standard_abi))]
pub use self::gpus::*;

mod graphs;
pub use self::graphs::*;

mod grids;
pub use self::grids::*;

mod groups;
pub use self::groups::*;

mod info;
pub use self::info::*;

mod intercommunicators;
pub use self::intercommunicators::*;

mod numbers;
pub use self::numbers::*;

mod packing;
pub use self::packing::*;

#[cfg(not(standard_abi))]
mod mpich;
#[cfg(not(standard_abi))]
pub use self::mpich::*;

#[cfg(not(standard_abi))]
mod mpich_callbacks;
#[cfg(not(standard_abi))]
pub use self::mpich_callbacks::*;

mod quick_collectives;
pub use self::quick_collectives::*;

mod parentless;
pub use self::parentless::*;

mod partitioned;
pub use self::partitioned::*;

mod receives;
pub use self::receives::*;

mod reductions;
pub use self::reductions::*;

mod requests;
pub use self::requests::*;

mod sends;
pub use self::sends::*;

mod splits;
pub use self::splits::*;

mod statuses;
pub use self::statuses::*;

mod subarrays;
pub use self::subarrays::*;

mod windows;
pub use self::windows::*;
