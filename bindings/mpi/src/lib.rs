//! Byway as an MPI library.
//!
//! This source is compiled twice: for MPICH's binary interface, and with `cfg(standard_abi)` for that of the MPI 5
//! standard. The header's tables of constants and functions give both `abi` and the entry points in `exports`. An
//! entry point checks its `arguments`, runs the function of its name in `calls`, and raises any error at the `boundary`.
//!
//! Matching, collectives, windows and waiting are the core's. The other modules hold MPI's objects.

mod abi;
mod arguments;
mod attributes;
mod boundary;
mod buffer;
mod buffered;
mod calls;
mod codes;
mod collective;
mod comm;
mod datatype;
mod errhandler;
mod error;
mod exports;
mod external32;
mod factors;
mod file;
mod gpu;
mod handle;
mod info;
mod keys;
mod label;
mod library;
mod loader;
mod notes;
mod processes;
mod reduction;
mod request;
mod shortcuts;
mod status;
mod task;
mod topology;
mod window;
