//! What a request reports.

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::{from_c, null};
use crate::error::{Error, Result};

/// An `MPI_Status`, less the error, which most calls must leave alone.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub source: c_int,
    pub tag: c_int,
    /// In bytes.
    pub len: usize,
    pub is_cancelled: bool,
}

impl Status {
    pub const EMPTY: Self =
        Self { source: MPI_ANY_SOURCE, tag: MPI_ANY_TAG, len: 0, is_cancelled: false };
    /// That of a receive from `MPI_PROC_NULL`.
    pub const FROM_NOBODY: Self = Self { source: MPI_PROC_NULL, ..Self::EMPTY };

    /// That of a message that has come from a rank.
    #[inline(always)]
    pub fn of_message(source: c_int, message: &byway::Status) -> Self {
        Self { source, tag: message.tag.0 as c_int, len: message.len, is_cancelled: false }
    }

    pub fn load(from: &MPI_Status) -> Self {
        let len = from.hidden[0] as usize | (from.hidden[1] as usize >> 1) << 32;
        Self { source: from.source, tag: from.tag, len, is_cancelled: from.hidden[1] & 1 != 0 }
    }

    #[inline(always)]
    pub fn store(self, to: &mut MPI_Status) {
        (to.source, to.tag) = (self.source, self.tag);
        to.hidden[0] = self.len as u32;
        to.hidden[1] = ((self.len >> 32) << 1) as u32 | u32::from(self.is_cancelled);
    }
}

/// How a request has ended. One that has failed has a status too.
#[derive(Clone)]
pub struct Outcome {
    pub status: Status,
    pub result: Result,
}

impl Outcome {
    /// That of one of the core's operations. If it is a receive, `source` gives the rank of a peer.
    pub fn of(
        outcome: byway::Result<byway::Status>,
        source: impl FnOnce(byway::Peer) -> c_int,
    ) -> Self {
        match outcome {
            Ok(message) => Ok(Status::of_message(source(message.source), &message)).into(),
            Err(byway::Error::Cancelled) => {
                Ok(Status { is_cancelled: true, ..Status::EMPTY }).into()
            }
            Err(error @ byway::Error::Truncated { status, capacity }) => Self {
                status: Status {
                    len: capacity,
                    ..Status::of_message(source(status.source), &status)
                },
                result: Err(error.into()),
            },
            Err(error) => Err(Error::from(error)).into(),
        }
    }
}

impl From<Result<Status>> for Outcome {
    fn from(result: Result<Status>) -> Self {
        Self { status: *result.as_ref().unwrap_or(&Status::EMPTY), result: result.map(drop) }
    }
}

/// Where a call puts a status or an array of them, unless the program ignores it.
#[derive(Clone, Copy)]
pub struct StatusOut(*mut MPI_Status);

impl StatusOut {
    /// # Safety
    /// It must be a status argument of the program's.
    #[inline(always)]
    pub unsafe fn new(place: *mut MPI_Status) -> Self {
        Self(place)
    }

    #[inline(always)]
    pub fn is_wanted(self) -> bool {
        // In one interface this is 1, and null is then taken to mean the same.
        self.0.addr() > MPI_STATUS_IGNORE
    }

    /// The place of an array's item. The caller has checked that there is room.
    #[inline(always)]
    pub fn at(self, index: usize) -> Self {
        if self.is_wanted() { Self(self.0.wrapping_add(index)) } else { self }
    }

    #[inline(always)]
    fn change(self, change: impl FnOnce(&mut MPI_Status)) {
        if self.is_wanted() {
            // SAFETY: the program has lent the place.
            change(unsafe { &mut *self.0 });
        }
    }

    #[inline(always)]
    pub fn set(self, status: Status) {
        self.change(|it| status.store(it));
    }

    pub fn set_error(self, code: c_int) {
        self.change(|it| it.error = code);
    }

    /// Reports on a request that is null or inactive.
    pub fn set_empty(self) {
        self.set(Status::EMPTY);
        self.set_error(MPI_SUCCESS);
    }

    pub fn report(self, outcome: Outcome) -> Result {
        self.set(outcome.status);
        outcome.result
    }
}

from_c! {
    [] StatusOut, from *mut MPI_Status: |it, _| Ok(Self(it));
    [] &mut MPI_Status, from *mut MPI_Status: |it, name| {
        // SAFETY: the program has lent a status.
        if StatusOut(it).is_wanted() { Ok(unsafe { &mut *it }) } else { Err(null(name)) }
    };
    [] &MPI_Status, from *const MPI_Status: |it, name| {
        // SAFETY: the program has lent a status.
        if StatusOut(it.cast_mut()).is_wanted() { Ok(unsafe { &*it }) } else { Err(null(name)) }
    };
}
