//! Programs that were linked to another library than this one, which they meet because it is preloaded.
//!
//! `byway run --mpi` cannot know what a script will start, so it preloads the library with MPICH's interface. That
//! takes the calls of any MPI, and would misread the handles of another interface.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::abi::*;
use crate::error::{Result, fail, require};

const MPICH: &CStr = c"libmpi.so.12";
const STANDARD: &CStr = c"libmpi_abi.so.1";
const OWN: &CStr = if cfg!(standard_abi) { STANDARD } else { MPICH };
const OTHER: &CStr = if cfg!(standard_abi) { MPICH } else { STANDARD };

/// Those of Open MPI 2, and of 3 and later.
const OPEN_MPI: [&CStr; 2] = [c"libmpi.so.20", c"libmpi.so.40"];

fn is_loaded(soname: &CStr) -> bool {
    // SAFETY: nothing is loaded, and the handle is given back. The program must not find an error of ours.
    unsafe {
        let handle = libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        libc::dlerror();
        !handle.is_null() && libc::dlclose(handle) == 0
    }
}

/// If this library is preloaded in a process that has loaded the other interface's, what `LD_PRELOAD` should be.
fn right_preload() -> Option<PathBuf> {
    let [own, other] = [OWN, OTHER].map(|name| OsStr::from_bytes(name.to_bytes()));
    let preload = std::env::var_os("LD_PRELOAD")?;
    let entries = preload.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    let mut entries = Vec::from_iter(entries.map(PathBuf::from));
    let mut ours = entries.iter_mut().filter(|it| it.file_name() == Some(own)).peekable();
    ours.peek().filter(|_| is_loaded(OTHER))?;
    ours.for_each(|it| it.set_file_name(other));
    std::env::join_paths(entries).ok().map(PathBuf::from)
}

/// Starts this process again with another `LD_PRELOAD`, and returns only if it cannot.
fn restart(preload: &Path) -> Option<()> {
    let program = CString::new(std::env::current_exe().ok()?.into_os_string().into_vec()).ok()?;
    let line = std::fs::read("/proc/self/cmdline").ok()?;
    let words = line.split_inclusive(|&byte| byte == 0).map(<[u8]>::as_ptr);
    let arguments = Vec::from_iter(words.chain([std::ptr::null()]));
    line.ends_with(&[0]).then_some(())?;
    // SAFETY: the program has not begun, so no thread of its own reads the environment. Each word ends in a zero.
    unsafe {
        let old = std::env::var_os("LD_PRELOAD")?;
        std::env::set_var("LD_PRELOAD", preload);
        libc::execv(program.as_ptr(), arguments.as_ptr().cast());
        std::env::set_var("LD_PRELOAD", old);
    }
    None
}

/// Runs before the program does, and gives way to the standard's interface if that is what it was linked to.
/// The other library does not do likewise, or a program that has both would start for ever.
#[used]
#[unsafe(link_section = ".init_array")]
static GIVE_WAY: extern "C" fn() = {
    extern "C" fn give_way() {
        if !cfg!(standard_abi)
            && let Some(preload) = right_preload()
        {
            restart(&preload);
        }
    }
    give_way
};

/// Refuses a program whose calls were meant for another interface.
pub fn check_interface() -> Result {
    require!(
        !OPEN_MPI.into_iter().any(is_loaded),
        MPI_ERR_OTHER,
        "this program was linked to Open MPI, whose binary interface Byway's MPI library does not have; run it on \
         Byway's libfabric provider, by `eval \"$(byway info --mpi)\"` and Open MPI's mpirun, or build it for MPICH"
    );
    match right_preload() {
        Some(preload) => fail!(
            MPI_ERR_OTHER,
            "this program has loaded {OTHER:?}, but the preloaded {OWN:?} takes its calls; put `env \
             LD_PRELOAD={}` before the program's name",
            preload.display()
        ),
        None => Ok(()),
    }
}
