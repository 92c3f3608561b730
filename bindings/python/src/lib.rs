//! `byway._native`, which translates Python's calls into those of a shared endpoint. `docs/python.md` is
//! the manual.
//!
//! Whatever takes time is a `start_` method that gives a request. The package's Python makes the blocking
//! and the `asyncio` form of each from that. One that starts nothing until it is waited for is a private `_start_`.
//!
//! No thread asks for the interpreter while it is inside the engine or holds a lock of this crate's, and no
//! Python code runs there. So a thread that has the interpreter can always wait for either.

mod address;
mod array;
mod collective;
mod command;
mod dtype;
mod endpoint;
mod error;
mod group;
mod handle;
mod layout;
mod link;
mod messages;
mod number;
mod options;
mod pages;
mod remote;
mod request;
mod stream;
mod view;
mod wakeups;
mod window;

/// The native part of the package `byway`.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        address::Address,
        collective::{Collective, Combinations},
        command::_command,
        endpoint::{_join, Endpoint, Job},
        group::Group,
        link::{Event, Peer, Status},
        pages::{Pages, RemotePages},
        remote::RemoteWindow,
        request::Request,
        stream::_new_stream,
        wakeups::Wakeups,
        window::Window,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "it is Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
