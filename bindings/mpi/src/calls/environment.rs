//! Starting and ending, and questions about the library.

use std::ffi::{CStr, c_int};

use crate::abi::*;
use crate::arguments::{Out, TextOut, Unused};
use crate::boundary;
use crate::comm::Comm;
use crate::error::{Error, Result, require};
use crate::file::File;
use crate::handle::{Object, Ref};
use crate::library::{self, Library};
use crate::processes::Processes;
use crate::window::Win;
use crate::{collective, task};

fn start(thread_level: c_int) -> Result {
    let library = Library::start(thread_level)?;
    (thread_level == MPI_THREAD_MULTIPLE).then(task::expect_threads);
    let world = library.world();
    let alone = library.with(|core| core.subgroup(world, &[world.rank()]))?;
    Comm::table().define(MPI_COMM_WORLD, Comm::new(library, world.clone(), "MPI_COMM_WORLD")?);
    Comm::table().define(MPI_COMM_SELF, Comm::new(library, alone, "MPI_COMM_SELF")?);
    Ok(())
}

pub fn init(_argc: Unused, _argv: Unused) -> Result {
    start(MPI_THREAD_SINGLE)
}

pub fn init_thread(_argc: Unused, _argv: Unused, required: c_int, provided: Out<c_int>) -> Result {
    let levels =
        [MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED, MPI_THREAD_MULTIPLE];
    require!(levels.contains(&required), MPI_ERR_ARG, "there is no thread level {required}");
    start(required)?;
    provided.give(required)
}

pub fn finalize() -> Result {
    let library = Library::get()?;
    // The delete functions are how a library hears of the end, and they may still call MPI.
    let deleted = [MPI_COMM_SELF, MPI_COMM_WORLD]
        .map(|handle| Ref::<Comm>::named(handle, &"comm")?.attributes.delete_all(handle));
    boundary::prepare_to_finalize();
    // Until every rank is here, another may still need this one's windows, tasks and buffered messages.
    // A collective that failed may have closed the world's own group.
    let everyone = Processes::of(library, library.world()).group(library, &[]);
    let met = everyone.and_then(|it| task::block_on(library, collective::barrier(library, &it)));
    Comm::table().abolish();
    File::table().abolish();
    Win::table().abolish();
    // SAFETY: no object that holds a copy can be found any more, and MPI forbids other threads to be in a call.
    let closed = unsafe { library.finalize() };
    deleted.into_iter().collect::<Result>().and(met).and(closed)
}

pub fn initialized(flag: Out<c_int>) -> Result {
    flag.give(Library::was_started())
}

pub fn finalized(flag: Out<c_int>) -> Result {
    flag.give(Library::was_finalized())
}

pub fn query_thread(provided: Out<c_int>) -> Result {
    provided.give(Library::get()?.thread_level())
}

pub fn is_thread_main(flag: Out<c_int>) -> Result {
    flag.give(Library::get()?.is_on_main_thread())
}

/// It ends the whole job, whatever the communicator.
pub fn abort(_comm: Unused, code: c_int) -> Result {
    let who =
        Library::get().map_or("the program".into(), |it| format!("rank {}", it.world().rank()));
    library::abort(code, format_args!("{who} called MPI_Abort with code {code}"))
}

fn seconds(ask: unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> c_int) -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the clock exists, and the call fills the place that it is given.
    unsafe { ask(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

pub fn wtime() -> f64 {
    seconds(libc::clock_gettime)
}

pub fn wtick() -> f64 {
    seconds(libc::clock_getres)
}

/// It is for a profiler to replace.
pub fn pcontrol(_level: Unused) -> Result {
    Ok(())
}

pub fn get_version(version: Out<c_int>, subversion: Out<c_int>) -> Result {
    version.set(MPI_VERSION);
    subversion.give(MPI_SUBVERSION)
}

/// mpi4py takes any library that gives a positive version to have the standard's interface.
pub fn abi_get_version(major: Out<c_int>, minor: Out<c_int>) -> Result {
    #[cfg(standard_abi)]
    let version = (MPI_ABI_VERSION, MPI_ABI_SUBVERSION);
    #[cfg(not(standard_abi))]
    let version = (-1, -1);
    major.set(version.0);
    minor.give(version.1)
}

pub fn get_library_version(version: TextOut, len: Out<c_int>) -> Result {
    let text = concat!("Byway ", env!("CARGO_PKG_VERSION"));
    len.give(version.write_text(text, MPI_MAX_LIBRARY_VERSION_STRING as usize)?)
}

pub fn get_processor_name(name: TextOut, len: Out<c_int>) -> Result {
    let mut host = [0_u8; 256];
    // SAFETY: it writes no more than it is told to.
    unsafe { libc::gethostname(host.as_mut_ptr().cast(), host.len()) };
    let host = CStr::from_bytes_until_nul(&host).map_err(|why| Error::new(MPI_ERR_OTHER, why))?;
    len.give(name.write_text(host.to_bytes(), MPI_MAX_PROCESSOR_NAME as usize)?)
}
