//! Putting a program on Byway's MPI library, for `byway run --mpi` and `byway info --libmpi`.
//!
//! Only a preloaded library beats the `RPATH` of conda's programs, so the one with MPICH's ABI is preloaded. Its
//! other name, and the library with the standard's ABI, are found by `LD_LIBRARY_PATH`. A program that needs
//! the latter is started again by the former, which sees it wherever a script may have started it.

use std::ffi::{CStr, OsStr, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

const PRELOADED: &str = "libmpi.so.12";

/// Each name that a program may ask for, and what that library is called in a prefix and in Cargo's folder.
const NAMES: [(&str, [&str; 2]); 3] = [
    (PRELOADED, [PRELOADED, "libbyway_mpi.so"]),
    ("libmpich.so.12", [PRELOADED, "libbyway_mpi.so"]),
    ("libmpi_abi.so.1", ["libmpi_abi.so.1", "libbyway_mpi_abi.so"]),
];

/// The file of the library that has an address. There is none for the program itself.
fn library_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a `Dl_info`, and on success its name is a C string of the loader's.
    unsafe {
        let [found, program] = [address, libc::getauxval(libc::AT_PHDR) as _].map(|address| {
            let mut found: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address, &mut found) != 0).then_some(found)
        });
        let name =
            found.filter(|it| Some(it.dli_fbase) != program.map(|it| it.dli_fbase))?.dli_fname;
        Some(OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
    }
}

/// The folder of the file that has this code: Python's extension, or the command.
fn own_folder() -> Result<PathBuf> {
    let file =
        library_at(own_folder as _).map_or_else(std::env::current_exe, std::fs::canonicalize);
    let mut folder = file.context("cannot find this command's own file")?;
    folder.pop();
    Ok(folder)
}

/// Where `make mpi`, the wheel or `make install` has put the libraries that go with this command.
fn installed(own: &Path) -> Result<PathBuf> {
    let folders = [own.join("mpi/lib"), own.with_file_name("lib").join("byway/mpi/lib")];
    folders.iter().find(|folder| folder.join(PRELOADED).is_file()).cloned().with_context(|| {
        let [built, installed] = folders.each_ref().map(|folder| folder.display());
        format!(
            "{PRELOADED} is in neither {built} nor {installed}; run `make mpi` or `make install`"
        )
    })
}

/// Whether the loader takes a path in its variables as it is.
fn is_plain(folder: &Path) -> bool {
    !folder.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
}

/// What is added to one of the lists in the environment.
struct Addition {
    variable: &'static str,
    entry: OsString,
    goes_first: bool,
}

fn additions(folder: &Path) -> [Addition; 3] {
    let addition = |variable, entry, goes_first| Addition { variable, entry, goes_first };
    [
        // A profiler that the user preloads must come before the calls that it wraps.
        addition("LD_PRELOAD", folder.join(PRELOADED).into(), false),
        addition("LD_LIBRARY_PATH", folder.into(), true),
        // AddressSanitizer otherwise refuses to start after any preloaded library. Ours replaces no call of libc's.
        addition("ASAN_OPTIONS", "verify_asan_link_order=0".into(), true),
    ]
}

/// A line for a shell, after which any launcher's ranks get the library.
pub fn shell_line() -> Result<String> {
    let folder = installed(&own_folder()?)?;
    ensure!(
        is_plain(&folder),
        "the loader cannot preload from {}, which has a space, a colon, a semicolon or a dollar \
         sign; install elsewhere, or use `byway run --mpi`",
        folder.display()
    );
    let mut line = String::from("export");
    for Addition { variable: name, entry, goes_first } in additions(&folder) {
        let entry = entry.to_str().with_context(|| format!("{} is not UTF-8", folder.display()))?;
        let entry = shlex::try_quote(entry)?;
        line += &match goes_first {
            true => format!(r#" {name}={entry}"${{{name}:+:${name}}}""#),
            false => format!(r#" {name}="${{{name}:+${name}:}}"{entry}"#),
        };
    }
    Ok(line + "\n")
}

/// The libraries, under all their names, in a folder that suits the loader.
pub enum Libraries {
    Installed(PathBuf),
    /// Links to them, which last as long as the job.
    Linked(TempDir),
}

impl Libraries {
    pub fn find() -> Result<Self> {
        let own = own_folder()?;
        // What Cargo has left beside the command is never older than the copy that `make mpi` made of it.
        let is_cargos = own.join(NAMES[0].1[1]).is_file();
        let folder = if is_cargos { own } else { installed(&own)? };
        // A wheel cannot hold a link.
        if is_plain(&folder) && NAMES.iter().all(|(name, _)| folder.join(name).is_file()) {
            return Ok(Self::Installed(folder));
        }
        let temporary = Some(std::env::temp_dir()).filter(|it| it.is_absolute() && is_plain(it));
        let links = TempDir::with_prefix_in("byway-mpi-", temporary.unwrap_or("/tmp".into()));
        let links =
            links.context("cannot make a folder for links to the MPI library; set TMPDIR")?;
        for (name, files) in NAMES {
            let file = folder.join(files[usize::from(is_cargos)]);
            std::os::unix::fs::symlink(&file, links.path().join(name))
                .with_context(|| format!("cannot make a link to {}", file.display()))?;
        }
        Ok(Self::Linked(links))
    }

    /// The variables that a rank needs.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let folder = match self {
            Self::Installed(folder) => folder,
            Self::Linked(links) => links.path(),
        };
        let extended = |Addition { variable, entry, goes_first }| {
            let mut list = Vec::from_iter(std::env::var_os(variable).filter(|it| !it.is_empty()));
            list.insert(if goes_first { 0 } else { list.len() }, entry);
            (variable, list.join(OsStr::new(":")))
        };
        additions(folder).map(extended).into()
    }
}
