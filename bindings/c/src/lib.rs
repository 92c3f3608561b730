//! Byway as a C library. `include/byway.h` is the reference, and `docs/c.md` the manual.
//!
//! Each exported function checks its arguments, translates them, and makes a call of `byway` or of its
//! worker. None holds a protocol or a wait loop. All are `unsafe` for one reason: the caller keeps the
//! header's rules, by which a pointer is null or leads to what its call says, for as long as that says.

#[cfg(test)]
mod abi;
mod access;
mod arguments;
mod buffer;
mod collectives;
mod constants;
mod endpoint;
mod gpu;
mod groups;
mod ledger;
mod messages;
mod numbers;
mod peers;
mod reductions;
mod requests;
mod result;
mod transfers;
mod windows;
