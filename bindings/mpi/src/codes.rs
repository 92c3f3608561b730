//! Error codes and classes. They need no running library.
//!
//! A code of the library's has its class in its low bits, and above them a serial number, by which its message is found
//! for as long as it is among the latest. The program's own codes and classes are all above `MPI_ERR_LASTCODE`.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

use byway_process::lock;

use crate::abi::*;
use crate::error::{Error, Result, fail, require};

const CLASSES: c_int = 128;
const LAST_SERIAL: c_int = MPI_ERR_LASTCODE / CLASSES;
const MESSAGES_KEPT: usize = 64;

/// The latest codes and their messages, oldest first.
static LATEST: Mutex<VecDeque<(c_int, String)>> = Mutex::new(VecDeque::new());
/// The program's codes and classes. A class is its own class.
static ADDED: Mutex<BTreeMap<c_int, Added>> = Mutex::new(BTreeMap::new());
/// The value of the attribute `MPI_LASTUSEDCODE`.
pub static LAST_USED: AtomicI32 = AtomicI32::new(MPI_ERR_LASTCODE);

struct Added {
    class: c_int,
    text: Option<Box<[u8]>>,
}

/// The code for an error of a call's.
pub fn of(error: &Error, call: &str) -> c_int {
    if error.is_bare() {
        return error.class();
    }
    let mut latest = lock(&LATEST);
    let serial = latest.back().map_or(0, |it| it.0 / CLASSES) % LAST_SERIAL + 1;
    if latest.len() == MESSAGES_KEPT {
        latest.pop_front();
    }
    let code = serial * CLASSES + error.class();
    latest.push_back((code, format!("{call} failed: {error}")));
    code
}

pub fn class(code: c_int) -> Result<c_int> {
    let class = match code {
        _ if meaning(code).is_some() => Some(code),
        0..MPI_ERR_LASTCODE => Some(code % CLASSES).filter(|&it| it > 0 && meaning(it).is_some()),
        _ => lock(&ADDED).get(&code).map(|it| it.class),
    };
    class.ok_or_else(|| Error::new(MPI_ERR_ARG, format_args!("there is no error code {code}")))
}

pub fn text(code: c_int) -> Result<Vec<u8>> {
    if let Some(added) = lock(&ADDED).get(&code) {
        return Ok(added.text.as_deref().unwrap_or_default().into());
    }
    let (name, meaning) = meaning(class(code)?).unwrap_or_default();
    let latest = lock(&LATEST);
    let message = latest.iter().find(|it| it.0 == code).map_or(meaning, |it| &it.1);
    Ok(format!("{name}: {message}").into())
}

fn change<T>(change: impl FnOnce(&mut BTreeMap<c_int, Added>) -> Result<T>) -> Result<T> {
    let mut added = lock(&ADDED);
    let result = change(&mut added);
    LAST_USED.store(*added.keys().next_back().unwrap_or(&MPI_ERR_LASTCODE), Ordering::Relaxed);
    result
}

/// Makes a code of a class, or else a class.
pub fn add(class: Option<c_int>) -> Result<c_int> {
    if let Some(class) = class {
        let is_class = class != MPI_SUCCESS && self::class(class).is_ok_and(|it| it == class);
        require!(is_class, MPI_ERR_ARG, "there is no error class {class}");
    }
    change(|added| {
        let Some(code) = LAST_USED.load(Ordering::Relaxed).checked_add(1) else {
            fail!(MPI_ERR_OTHER, "there are no more error codes")
        };
        added.insert(code, Added { class: class.unwrap_or(code), text: None });
        Ok(code)
    })
}

fn find(added: &mut BTreeMap<c_int, Added>, code: c_int) -> Result<&mut Added> {
    let cause = format_args!("the program has added no error code or class {code}");
    added.get_mut(&code).ok_or_else(|| Error::new(MPI_ERR_ARG, cause))
}

pub fn remove(code: c_int, is_class: bool) -> Result {
    change(|added| {
        let Added { class, text } = find(added, code)?;
        let noun = if is_class { "class" } else { "code" };
        require!((*class == code) == is_class, MPI_ERR_ARG, "{code} is not an error {noun}");
        require!(text.is_none(), MPI_ERR_OTHER, "error {noun} {code} still has a string");
        let has_codes = added.iter().any(|(&other, it)| it.class == code && other != code);
        require!(!has_codes, MPI_ERR_OTHER, "error class {code} still has codes");
        added.remove(&code);
        Ok(())
    })
}

/// Gives one of the program's codes or classes a string, or takes it away.
pub fn set_text(code: c_int, text: Option<&[u8]>) -> Result {
    change(|added| {
        let old = std::mem::replace(&mut find(added, code)?.text, text.map(Into::into));
        require!(old.is_some() || text.is_some(), MPI_ERR_OTHER, "error code {code} has no string");
        Ok(())
    })
}

macro_rules! meanings {
    ($($(#[$only:meta])? $class:ident $meaning:literal)*) => {
        /// The name and the meaning of a predefined class.
        fn meaning(class: c_int) -> Option<(&'static str, &'static str)> {
            match class {
                $($(#[$only])? $class => Some((stringify!($class), $meaning)),)*
                _ => None,
            }
        }
    };
}

meanings! {
    MPI_SUCCESS "there was no error"
    MPI_ERR_ABI "a call about the binary interface is not allowed"
    MPI_ERR_ACCESS "permission was denied"
    MPI_ERR_AMODE "a file's access mode is not valid"
    MPI_ERR_ARG "an argument is not valid"
    MPI_ERR_ASSERT "an assertion is not valid"
    MPI_ERR_BAD_FILE "a file's name is not valid"
    MPI_ERR_BASE "a base address is not valid"
    MPI_ERR_BUFFER "a buffer is not valid"
    MPI_ERR_COMM "a communicator is not valid"
    MPI_ERR_CONVERSION "data could not be converted"
    MPI_ERR_COUNT "a count is not valid"
    MPI_ERR_DIMS "a dimension is not valid"
    MPI_ERR_DISP "a displacement is not valid"
    MPI_ERR_DUP_DATAREP "a data representation has been registered already"
    MPI_ERR_ERRHANDLER "an error handler is not valid"
    MPI_ERR_FILE "a file's handle is not valid"
    MPI_ERR_FILE_EXISTS "a file exists already"
    MPI_ERR_FILE_IN_USE "a file is in use"
    MPI_ERR_GROUP "a group is not valid"
    MPI_ERR_IN_STATUS "a request has failed, and its status has the error"
    MPI_ERR_INFO "an info object is not valid"
    MPI_ERR_INFO_KEY "an info key is not valid"
    MPI_ERR_INFO_NOKEY "an info object has no such key"
    MPI_ERR_INFO_VALUE "an info value is not valid"
    MPI_ERR_INTERN "the library has a fault"
    MPI_ERR_IO "a file could not be read or written"
    MPI_ERR_KEYVAL "an attribute key is not valid"
    MPI_ERR_LASTCODE "this is the last of the predefined codes"
    MPI_ERR_LOCKTYPE "a lock's type is not valid"
    MPI_ERR_NAME "a service's name is not known"
    MPI_ERR_NO_MEM "there is not enough memory"
    MPI_ERR_NO_SPACE "there is not enough space for a file"
    MPI_ERR_NO_SUCH_FILE "a file does not exist"
    MPI_ERR_NOT_SAME "the ranks disagree about a collective call"
    MPI_ERR_OP "a reduction is not valid"
    MPI_ERR_OTHER "a call has failed"
    MPI_ERR_PENDING "a request is still pending"
    MPI_ERR_PORT "a port's name is not valid"
    MPI_ERR_PROC_ABORTED "another rank has gone"
    MPI_ERR_QUOTA "a quota has been used up"
    MPI_ERR_RANK "a rank is not valid"
    MPI_ERR_READ_ONLY "a file can only be read"
    MPI_ERR_REQUEST "a request is not valid"
    MPI_ERR_RMA_ATTACH "memory cannot be attached to a window"
    MPI_ERR_RMA_CONFLICT "accesses to a window conflict"
    MPI_ERR_RMA_FLAVOR "a window is of the wrong kind"
    MPI_ERR_RMA_RANGE "an access lies outside its window"
    MPI_ERR_RMA_SHARED "memory cannot be shared"
    MPI_ERR_RMA_SYNC "a one-sided call is in the wrong epoch"
    MPI_ERR_ROOT "a root is not valid"
    MPI_ERR_SERVICE "a service's name is not valid"
    MPI_ERR_SESSION "a session is not valid"
    MPI_ERR_SIZE "a size is not valid"
    MPI_ERR_SPAWN "processes could not be spawned"
    MPI_ERR_TAG "a tag is not valid"
    MPI_ERR_TOPOLOGY "a topology is not valid"
    MPI_ERR_TRUNCATE "a message was cut to fit its buffer"
    MPI_ERR_TYPE "a datatype is not valid"
    MPI_ERR_UNKNOWN "the cause is not known"
    MPI_ERR_UNSUPPORTED_DATAREP "a data representation is not supported"
    MPI_ERR_UNSUPPORTED_OPERATION "an operation is not supported"
    MPI_ERR_VALUE_TOO_LARGE "a value is too large to be stored"
    MPI_ERR_WIN "a window is not valid"
    #[cfg(not(standard_abi))]
    MPIX_ERR_PROC_FAILED "another rank has failed"
}
