//! Files, over POSIX calls.
//!
//! Each rank reads and writes its own data, within the call. So the collective and non-blocking forms of an access are
//! the plain one, and ranks meet only to open, close, resize, change views and move the shared pointer together.

mod agreement;
mod pointer;
mod storage;
mod transfer;
mod view;

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use byway::{Op, Rank};
use byway_process::lock;

use self::agreement::{agree, agree_on, at_first, exchange};
use self::pointer::SharedPointer;
use self::storage::{Mode, Storage};
use self::view::View;
use crate::abi::*;
use crate::arguments::{Address, Count};
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::errhandler::ErrhandlerSlot;
use crate::error::{Result, fail, require};
use crate::handle::{Object, Ref, table};
use crate::status::Status;

/// `MPI_FILE_NULL`'s, which a new file inherits.
pub static DEFAULT_ERRHANDLER: LazyLock<ErrhandlerSlot> = LazyLock::new(ErrhandlerSlot::returning);

/// Where an access starts.
#[derive(Clone, Copy)]
pub enum Start {
    At(i64),
    /// At the rank's own pointer.
    Own,
    Shared,
    /// At the shared pointer, after the lower ranks' data. It is collective.
    Ordered,
}

type Data<'a> = (Address, Count, Ref<'a, Datatype>);

pub struct File {
    pub comm: Comm,
    pub mode: Mode,
    pub storage: Storage,
    pub errhandler: ErrhandlerSlot,
    /// The status of a split collective that has begun.
    pub begun: Mutex<Option<Status>>,
    view: Mutex<Arc<View>>,
    /// Both pointers count the view's units.
    own: AtomicI64,
    shared: SharedPointer,
    is_atomic: AtomicBool,
}

impl Object for File {
    type Handle = MPI_File;
    table!(File);
}

impl File {
    pub fn open(comm: &Comm, name: &CStr, mode: c_int) -> Result<Self> {
        comm.check_intra()?;
        let comm = comm.private_duplicate()?;
        let checked = Mode::new(mode).and_then(|mode| Ok((mode, storage::path_of(name)?)));
        agree_on(&comm, "amode", checked.clone().map(|_| mode.into()))?;
        let (mode, path) = checked?;
        let open = |is_first| -> Result<_> {
            let storage = Storage::open(path.clone(), mode, is_first)?;
            let position = if mode.has(MPI_MODE_APPEND) { storage.size()? } else { 0 };
            Ok((storage, position))
        };
        let mut first = None;
        let key = at_first(&comm, || {
            let opened = open(true)?;
            let (shared, key) = SharedPointer::new(comm.library, opened.1)?;
            first = Some((opened, shared));
            Ok(key.cast_signed())
        })?;
        let (owner, key) = (comm.group.peer(Rank(0))?, key.cast_unsigned());
        let later =
            || Ok((open(false)?, SharedPointer::Remote { owner, key, window: OnceLock::new() }));
        let ((storage, position), shared) = agree(&comm, first.map_or_else(later, Ok))?;
        Ok(Self {
            comm,
            mode,
            storage,
            errhandler: DEFAULT_ERRHANDLER.clone(),
            begun: Mutex::default(),
            view: Mutex::new(View::of_bytes()?.into()),
            own: position.into(),
            shared,
            is_atomic: false.into(),
        })
    }

    pub fn close(&self) -> Result {
        if !self.mode.has(MPI_MODE_DELETE_ON_CLOSE) {
            return agree(&self.comm, self.storage.sync());
        }
        agree(&self.comm, Ok(()))?;
        at_first(&self.comm, || storage::delete(&self.storage.path).map(|()| 0)).map(drop)
    }

    pub fn delete(name: &CStr) -> Result {
        storage::delete(&storage::path_of(name)?)
    }

    /// Has `change` give the file a size, between the ranks' earlier accesses and their later ones.
    pub fn resize(&self, size: i64, change: fn(&Storage, i64) -> Result) -> Result {
        let check = || {
            require!(size >= 0, MPI_ERR_ARG, "the size is {size}, which is negative");
            self.mode.check(true).map(|()| size)
        };
        agree_on(&self.comm, "size", check())?;
        at_first(&self.comm, || change(&self.storage, size).map(|()| 0)).map(drop)
    }

    pub fn is_atomic(&self) -> bool {
        self.is_atomic.load(Relaxed)
    }

    pub fn set_atomic(&self, is_atomic: bool) -> Result {
        agree_on(&self.comm, "flag", Ok(is_atomic.into()))?;
        self.is_atomic.store(is_atomic, Relaxed);
        Ok(())
    }

    pub fn view(&self) -> Arc<View> {
        lock(&self.view).clone()
    }

    pub fn set_view(
        &self,
        displacement: i64,
        types: [Ref<Datatype>; 2],
        representation: &CStr,
    ) -> Result {
        let is_current =
            displacement == MPI_DISPLACEMENT_CURRENT && self.mode.has(MPI_MODE_SEQUENTIAL);
        let make = || {
            require!(
                displacement >= 0 || is_current,
                MPI_ERR_ARG,
                "`disp` is {displacement}, which is negative"
            );
            View::new(types, representation.to_bytes(), self.mode.has(MPI_MODE_RDONLY))
        };
        let view = agree(&self.comm, make())?;
        let shared = at_first(&self.comm, || self.fetch_shared(Op::Replace, 0))?;
        let displacement = if is_current { self.view().byte_offset(shared)? } else { displacement };
        *lock(&self.view) = Arc::new(View { displacement, ..view });
        self.own.store(0, Relaxed);
        Ok(())
    }

    fn fetch_shared(&self, op: Op<i64>, operand: i64) -> Result<i64> {
        self.shared.fetch(self.comm.library, op, operand)
    }

    pub fn position(&self) -> i64 {
        self.own.load(Relaxed)
    }

    pub fn shared_position(&self) -> Result<i64> {
        self.fetch_shared(Op::Sum, 0)
    }

    fn check_random_access(&self) -> Result {
        let class = MPI_ERR_UNSUPPORTED_OPERATION;
        require!(
            !self.mode.has(MPI_MODE_SEQUENTIAL),
            class,
            "a sequential file has only its shared pointer"
        );
        Ok(())
    }

    /// Where a seek takes a pointer that is at `current`.
    fn sought(&self, current: i64, offset: i64, whence: c_int) -> Result<i64> {
        let origin = match whence {
            MPI_SEEK_SET => 0,
            MPI_SEEK_CUR => current,
            MPI_SEEK_END => self.view().end(self.storage.size()?),
            _ => {
                fail!(MPI_ERR_ARG, "`whence` is {whence}, which is none of the MPI_SEEK_ constants")
            }
        };
        match origin.checked_add(offset) {
            Some(position @ 0..) => Ok(position),
            _ => fail!(MPI_ERR_ARG, "a seek by {offset} from {origin} leaves the view"),
        }
    }

    pub fn seek(&self, offset: i64, whence: c_int) -> Result {
        self.check_random_access()?;
        self.own.store(self.sought(self.position(), offset, whence)?, Relaxed);
        Ok(())
    }

    pub fn seek_shared(&self, offset: i64, whence: c_int) -> Result {
        agree_on(&self.comm, "offset", Ok(offset))?;
        let seek = || {
            self.fetch_shared(Op::Replace, self.sought(self.shared_position()?, offset, whence)?)
        };
        at_first(&self.comm, seek).map(drop)
    }

    /// Takes room for so many units at a pointer, and gives its position.
    fn claim(&self, start: Start, units: Result<i64>) -> Result<i64> {
        match start {
            Start::At(position) => units.and(self.check_random_access()).map(|()| position),
            Start::Own => {
                self.check_random_access().and(units).map(|it| self.own.fetch_add(it, Relaxed))
            }
            Start::Shared => self.fetch_shared(Op::Sum, units?),
            Start::Ordered => {
                let all = exchange(&self.comm, units)?;
                let sum = |from: i64, units: &[i64]| {
                    units.iter().fold(from, |sum, &it| sum.saturating_add(it))
                };
                let first = at_first(&self.comm, || self.fetch_shared(Op::Sum, sum(0, &all)))?;
                Ok(sum(first, &all[..self.comm.rank() as usize]))
            }
        }
    }

    /// Reads or writes. A read that meets the end of the file is short, and leaves the rank's own pointer there.
    pub fn access(
        &self,
        start: Start,
        (address, count, datatype): Data,
        is_writing: bool,
    ) -> Result<Status> {
        let (view, storage) = (self.view(), &self.storage);
        let unit = view.unit();
        let checked = Buffer::new(address, count, datatype).and_then(|buffer| {
            let len = buffer.len();
            require!(
                len.is_multiple_of(unit),
                MPI_ERR_IO,
                "{len} bytes are not a whole number of etypes of {unit}"
            );
            self.mode.check(is_writing)?;
            Ok((buffer, view.converts(&datatype)?.then(|| datatype.keep())))
        });
        let units = checked.as_ref().map(|it| (it.0.len() / unit) as i64).map_err(Clone::clone);
        let position = self.claim(start, units)?;
        let (buffer, external) = checked?;
        let done = view.runs(position, buffer.len()).and_then(|runs| {
            let transfer = || match is_writing {
                true => transfer::write(storage, runs, &buffer, external.as_deref())
                    .map(|()| buffer.len()),
                false => transfer::read(storage, runs, &buffer, external.as_deref()),
            };
            match runs.span() {
                None => Ok(0),
                Some(span) if self.is_atomic() || storage.needs_locks => {
                    storage.locked(span, is_writing, transfer)
                }
                Some(_) => transfer(),
            }
        });
        if let Start::Own = start {
            let missing = buffer.len() - done.as_ref().unwrap_or(&0);
            self.own.fetch_sub((missing / unit) as i64, Relaxed);
        }
        Ok(Status { len: done?, ..Status::EMPTY })
    }
}
