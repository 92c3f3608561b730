//! Byway as a libfabric provider. `docs/libfabric.md` is the manual.
//!
//! An endpoint here is one of Byway's, and each call starts one of its core's operations. A domain owns
//! all of its objects, and the `fid` that the application holds only names one. `calls` has
//! libfabric's tables of functions, and the modules below it have the objects.

#![allow(clippy::needless_update, reason = "later headers have more fields")]

#[macro_use]
mod boundary;

mod address_vector;
mod calls;
mod completion_queue;
mod counter;
mod domain;
mod endpoint;
mod errno;
mod info;
mod launcher;
mod region;
mod resources;

#[allow(warnings, missing_docs, unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));

    /// Also `FI_ADDR_NOTAVAIL`. It is a cast, which bindgen does not follow.
    pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
}

use std::ffi::c_void;

use info::{NAME, version};
use sys::fi_provider;

/// libfabric keeps its own notes in this, so it must be writable.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(0, 1),
    // libfabric skips a provider that is older than the caller. A minor version only adds
    // capabilities and flags, and those that are not known here are refused.
    fi_version: version(2, 0xffff),
    name: NAME.as_ptr(),
    getinfo: call!(|api, node, service, flags, hints, found| {
        info::get(api, !node.is_null() || !service.is_null(), flags, hints.as_ref(), found)
    }),
    fabric: call!(|_attributes, fabric, context| Ok(calls::fabric::open(
        boundary::output(fabric)?,
        context
    ))),
    ..boundary::zeroed()
};

/// What libfabric calls when it has loaded the library.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut c_void {
    (&raw mut PROVIDER).cast()
}
