//! The commonest puts, gets and atomics: of one predefined datatype in the host's memory, to a rank whose gate is open.

use std::ffi::{c_int, c_void};

use byway::{Number, Op};
use byway_btl::Convertor;
use byway_pml::{AttachmentId, Loan, Started};

use super::{ANY, SHORT, is_ordinary};
use crate::abi::*;
use crate::boundary::run;
use crate::datatype::Element;
use crate::handle::Ref;
use crate::library::Library;
use crate::window::{Win, let_run};

macro_rules! copies {
    ($($name:ident: $buffer:ty, $is_put:literal;)*) => {$(
        #[inline(always)]
        #[expect(clippy::too_many_arguments, reason = "the standard has chosen them")]
        pub unsafe fn $name(
            buf: $buffer,
            count: c_int,
            datatype: MPI_Datatype,
            rank: c_int,
            displacement: i64,
            target_count: c_int,
            target_datatype: MPI_Datatype,
            handle: MPI_Win,
        ) -> Option<c_int> {
            let is_alike = count == target_count && datatype == target_datatype;
            (is_alike && is_ordinary(buf) && count >= 0).then_some(())?;
            let len = Element::dense_size(datatype)? * count as u32 as usize;
            let win = Ref::<Win>::look_up(handle)?;
            let (window, offset) = win.epochs.plainly_at(rank, displacement, len)?;
            let (library, buf) = (win.library(), buf as *mut u8);
            // SAFETY: the arguments are checked, and the program lends its buffer until it has synchronised.
            Some(unsafe {
                match len <= SHORT {
                    true => copy_checked::<$is_put, SHORT>(buf, len, window, offset, handle, library),
                    false => copy_checked::<$is_put, ANY>(buf, len, window, offset, handle, library),
                }
            })
        }
    )*};
}

copies! {
    put: *const c_void, true;
    get: *mut c_void, false;
}

#[inline(never)]
unsafe extern "C" fn copy_checked<const IS_PUT: bool, const LONGEST: usize>(
    buf: *mut u8,
    len: usize,
    window: AttachmentId,
    offset: usize,
    handle: MPI_Win,
    library: Library,
) -> c_int {
    run(
        if IS_PUT { "MPI_Put" } else { "MPI_Get" },
        handle,
        #[inline(always)]
        || {
            let mut entered = library.worker().enter()?;
            // SAFETY: passed on to the caller.
            let started = unsafe {
                std::hint::assert_unchecked(len <= LONGEST);
                let local = Convertor::contiguous(buf, len);
                match IS_PUT {
                    true => entered.core().put(window, offset.into(), local, Loan::Firm),
                    false => entered.core().get(window, offset.into(), local, Loan::Firm),
                }
            }?;
            drop(entered);
            match started {
                Started::Done => Ok(()),
                Started::Pending(id) => let_run(library, id),
            }
        },
    )
}

/// Whether a datatype is a common integer of 64 bits, or else of 32. A sum or a swap needs to know no more.
#[inline(always)]
fn is_long(datatype: MPI_Datatype) -> Option<bool> {
    match datatype {
        MPI_LONG | MPI_UNSIGNED_LONG | MPI_LONG_LONG_INT | MPI_UNSIGNED_LONG_LONG => Some(true),
        MPI_INT64_T | MPI_UINT64_T | MPI_INTEGER8 | MPI_AINT => Some(true),
        MPI_INT | MPI_UNSIGNED | MPI_INT32_T | MPI_UINT32_T | MPI_INTEGER => Some(false),
        _ => None,
    }
}

/// The program's number at an address, unless that is null or may be a GPU's.
///
/// # Safety
/// Any other address must be that of a `T`.
#[inline(always)]
unsafe fn number<T>(address: *const c_void) -> Option<T> {
    // SAFETY: passed on to the caller.
    is_ordinary(address).then(|| unsafe { address.cast::<T>().read_unaligned() })
}

/// Updates one number, if its window is mapped and that can be done at once.
///
/// # Safety
/// The program must have lent `result` for a `T`.
#[inline(always)]
unsafe fn update<T: Number>(
    op: impl FnOnce() -> (Op<T>, T),
    result: *mut c_void,
    (rank, displacement, handle): (c_int, i64, MPI_Win),
) -> Option<c_int> {
    let win = Ref::<Win>::look_up(handle).filter(|_| is_ordinary(result))?;
    let (window, offset) = win.epochs.plainly_at(rank, displacement, size_of::<T>())?;
    let old = update_mapped(win.library(), window, offset, op)?;
    // SAFETY: passed on to the caller.
    unsafe { result.cast::<T>().write_unaligned(old) };
    Some(MPI_SUCCESS)
}

/// Each operation has its own copy of this, into which the compiler folds it.
#[inline(never)]
fn update_mapped<T: Number>(
    library: Library,
    window: AttachmentId,
    offset: usize,
    op: impl FnOnce() -> (Op<T>, T),
) -> Option<T> {
    library.worker().enter().ok()?.core().fetch_op_mapped(window, offset, op()).ok()?
}

#[inline(always)]
pub unsafe fn fetch_and_op(
    operand: *const c_void,
    result: *mut c_void,
    datatype: MPI_Datatype,
    rank: c_int,
    displacement: i64,
    op: MPI_Op,
    handle: MPI_Win,
) -> Option<c_int> {
    let target = (rank, displacement, handle);
    // SAFETY: passed on to the caller.
    unsafe {
        match is_long(datatype)? {
            true => fetch_and::<u64>(op, operand, result, target),
            false => fetch_and::<u32>(op, operand, result, target),
        }
    }
}

/// # Safety
/// The program must have lent a `T` at each address, but that a read has no operand.
#[inline(always)]
unsafe fn fetch_and<T: Number + Default>(
    op: MPI_Op,
    operand: *const c_void,
    result: *mut c_void,
    target: (c_int, i64, MPI_Win),
) -> Option<c_int> {
    // SAFETY: passed on to the caller.
    unsafe {
        let operand = if op == MPI_NO_OP { T::default() } else { number(operand)? };
        match op {
            MPI_SUM => update(move || (Op::Sum, operand), result, target),
            MPI_REPLACE => update(move || (Op::Replace, operand), result, target),
            MPI_NO_OP => update(move || (Op::Read, operand), result, target),
            _ => None,
        }
    }
}

#[inline(always)]
pub unsafe fn compare_and_swap(
    operand: *const c_void,
    compare: *const c_void,
    result: *mut c_void,
    datatype: MPI_Datatype,
    rank: c_int,
    displacement: i64,
    handle: MPI_Win,
) -> Option<c_int> {
    let target = (rank, displacement, handle);
    // SAFETY: the program has lent one of the datatype at each address.
    unsafe {
        match is_long(datatype)? {
            true => swap_if::<u64>(number(compare)?, number(operand)?, result, target),
            false => swap_if::<u32>(number(compare)?, number(operand)?, result, target),
        }
    }
}

/// # Safety
/// As for [`update`].
#[inline(always)]
unsafe fn swap_if<T: Number>(
    expected: T,
    operand: T,
    result: *mut c_void,
    target: (c_int, i64, MPI_Win),
) -> Option<c_int> {
    // SAFETY: passed on to the caller.
    unsafe { update(move || (Op::ReplaceIf(expected), operand), result, target) }
}
