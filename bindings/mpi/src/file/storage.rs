//! A file as the system has it.

use std::ffi::{CStr, OsStr, c_int, c_short};
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use byway_process::lock;

use crate::abi::*;
use crate::error::{Error, Result, require};

/// With one of these before a name, a program tells MPICH what kind of file system has the file.
const PREFIXES: [&str; 6] = ["ufs:", "nfs:", "xfs:", "lustre:", "gpfs:", "panfs:"];

/// An access mode that makes sense.
#[derive(Clone, Copy)]
pub struct Mode(pub c_int);

impl Mode {
    pub fn new(bits: c_int) -> Result<Self> {
        const USES: c_int = MPI_MODE_RDONLY | MPI_MODE_RDWR | MPI_MODE_WRONLY;
        const CREATION: c_int = MPI_MODE_CREATE | MPI_MODE_EXCL;
        const OTHERS: c_int =
            MPI_MODE_APPEND | MPI_MODE_DELETE_ON_CLOSE | MPI_MODE_SEQUENTIAL | MPI_MODE_UNIQUE_OPEN;
        let mode = Self(bits);
        let faults = [
            (mode.has(!(USES | CREATION | OTHERS)), "has bits that mean nothing"),
            (
                (bits & USES).count_ones() != 1,
                "needs just one of MPI_MODE_RDONLY, MPI_MODE_RDWR and MPI_MODE_WRONLY",
            ),
            (
                mode.has(MPI_MODE_RDONLY) && mode.has(CREATION),
                "would create a file that is only to be read",
            ),
            (
                mode.has(MPI_MODE_RDWR) && mode.has(MPI_MODE_SEQUENTIAL),
                "has both MPI_MODE_RDWR and MPI_MODE_SEQUENTIAL",
            ),
        ];
        match faults.iter().find(|it| it.0) {
            Some((_, fault)) => {
                Err(Error::new(MPI_ERR_AMODE, format_args!("access mode {bits} {fault}")))
            }
            None => Ok(mode),
        }
    }

    /// Whether it has any of these bits.
    pub fn has(self, bits: c_int) -> bool {
        self.0 & bits != 0
    }

    pub fn check(self, is_writing: bool) -> Result {
        require!(
            !(is_writing && self.has(MPI_MODE_RDONLY)),
            MPI_ERR_READ_ONLY,
            "the file is open only for reading"
        );
        require!(
            is_writing || !self.has(MPI_MODE_WRONLY),
            MPI_ERR_ACCESS,
            "the file is open only for writing"
        );
        Ok(())
    }
}

/// The path that a program's name for a file stands for, whatever folder the program moves to.
pub fn path_of(name: &CStr) -> Result<PathBuf> {
    let name = name.to_bytes();
    let without = |prefix: &&str| {
        name.split_at_checked(prefix.len())
            .filter(|it| it.0.eq_ignore_ascii_case(prefix.as_bytes()))
    };
    let name =
        Path::new(OsStr::from_bytes(PREFIXES.iter().find_map(without).map_or(name, |it| it.1)));
    require!(!name.as_os_str().is_empty(), MPI_ERR_BAD_FILE, "the file's name is empty");
    std::path::absolute(name).map_err(|why| failure("find", name, why))
}

pub fn delete(path: &Path) -> Result {
    fs::remove_file(path).map_err(|why| failure("delete", path, why))
}

fn failure(verb: &str, path: &Path, why: io::Error) -> Error {
    let class = match why.raw_os_error().unwrap_or_default() {
        libc::ENOENT => MPI_ERR_NO_SUCH_FILE,
        libc::EEXIST => MPI_ERR_FILE_EXISTS,
        libc::EACCES | libc::EPERM => MPI_ERR_ACCESS,
        libc::ENAMETOOLONG | libc::ENOTDIR | libc::EISDIR | libc::ELOOP => MPI_ERR_BAD_FILE,
        libc::EROFS => MPI_ERR_READ_ONLY,
        libc::ENOSPC => MPI_ERR_NO_SPACE,
        libc::EDQUOT => MPI_ERR_QUOTA,
        libc::EBUSY | libc::ETXTBSY => MPI_ERR_FILE_IN_USE,
        _ => MPI_ERR_IO,
    };
    Error::new(class, format_args!("cannot {verb} {}: {why}", path.display()))
}

/// Makes a system call until no signal interrupts it.
fn retrying(mut call: impl FnMut() -> isize) -> io::Result<usize> {
    loop {
        match usize::try_from(call()).map_err(|_| io::Error::last_os_error()) {
            Err(why) if why.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

pub struct Storage {
    file: fs::File,
    pub path: PathBuf,
    /// An NFS client's cache is right only under locks. Without them, it may write stale bytes over another host's.
    pub needs_locks: bool,
    /// It has been changed since it was last synchronized.
    is_dirty: AtomicBool,
    /// A range lock is the descriptor's, so it does not keep this process's threads from each other.
    turn: Mutex<()>,
}

impl Storage {
    /// Only the first rank to open a file may create it.
    pub fn open(path: PathBuf, mode: Mode, is_first: bool) -> Result<Self> {
        let creation = match is_first && mode.has(MPI_MODE_CREATE) {
            true if mode.has(MPI_MODE_EXCL) => libc::O_CREAT | libc::O_EXCL,
            true => libc::O_CREAT,
            false => 0,
        };
        let mut options = OpenOptions::new();
        options
            .read(mode.check(false).is_ok())
            .write(mode.check(true).is_ok())
            .custom_flags(creation);
        let file = options.open(&path).map_err(|why| failure("open", &path, why))?;
        // SAFETY: the structure is plain numbers, and the call fills it.
        let needs_locks = unsafe {
            let mut system = std::mem::zeroed::<libc::statfs>();
            libc::fstatfs(file.as_raw_fd(), &mut system) == 0
                && system.f_type == libc::NFS_SUPER_MAGIC
        };
        Ok(Self { file, path, needs_locks, is_dirty: false.into(), turn: Mutex::default() })
    }

    fn explain<T>(&self, verb: &str, result: io::Result<T>) -> Result<T> {
        result.map_err(|why| failure(verb, &self.path, why))
    }

    fn change(&self, verb: &str, result: io::Result<()>) -> Result {
        self.is_dirty.store(true, Ordering::Release);
        self.explain(verb, result)
    }

    pub fn size(&self) -> Result<i64> {
        self.explain("measure", self.file.metadata()).map(|it| it.len() as i64)
    }

    pub fn set_size(&self, size: i64) -> Result {
        self.change("resize", self.file.set_len(size as u64))
    }

    pub fn preallocate(&self, size: i64) -> Result {
        // SAFETY: it takes only numbers.
        let allocate = || unsafe { libc::posix_fallocate(self.file.as_raw_fd(), 0, size) };
        match std::iter::repeat_with(allocate).find(|&code| code != libc::EINTR) {
            Some(code @ 1..) if size > 0 => {
                self.change("allocate", Err(io::Error::from_raw_os_error(code)))
            }
            _ => self.change("allocate", Ok(())),
        }
    }

    /// Waits until what this process has written is on the device. That reports any error that a close would.
    pub fn sync(&self) -> Result {
        match self.is_dirty.swap(false, Ordering::Acquire).then(|| self.file.sync_data()) {
            // A device such as /dev/null has nothing to synchronize.
            Some(Err(why)) if why.kind() != ErrorKind::InvalidInput => {
                self.change("synchronize", Err(why))
            }
            _ => Ok(()),
        }
    }

    /// Gives the number of bytes read, which is less than there is room for only at the end of the file.
    pub fn read(&self, offset: i64, to: &mut [u8]) -> Result<usize> {
        let mut done = 0;
        while done < to.len() {
            match self.file.read_at(&mut to[done..], offset as u64 + done as u64) {
                Ok(0) => break,
                Err(why) if why.kind() == ErrorKind::Interrupted => {}
                result => done += self.explain("read", result)?,
            }
        }
        Ok(done)
    }

    pub fn write(&self, offset: i64, from: &[u8]) -> Result {
        self.change("write", self.file.write_all_at(from, offset as u64))
    }

    /// Works with a lock on a range of bytes that is not empty.
    pub fn locked<T>(
        &self,
        range: Range<i64>,
        is_writing: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let set = |kind: c_int| {
            let (l_type, l_whence) = (kind as c_short, libc::SEEK_SET as c_short);
            let lock = libc::flock {
                l_type,
                l_whence,
                l_start: range.start,
                l_len: range.end - range.start,
                l_pid: 0,
            };
            // SAFETY: the command takes such a structure.
            let call = || unsafe {
                libc::fcntl(self.file.as_raw_fd(), libc::F_OFD_SETLKW, &lock) as isize
            };
            self.explain("lock", retrying(call))
        };
        let _turn = lock(&self.turn);
        set(if is_writing { libc::F_WRLCK } else { libc::F_RDLCK })?;
        let result = work();
        set(libc::F_UNLCK).and(result)
    }
}
