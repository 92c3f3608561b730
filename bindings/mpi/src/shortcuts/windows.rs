//! The commonest puts and gets: of one predefined datatype in the host's memory, to a rank whose gate is open.

use std::ffi::{c_int, c_void};

use byway_btl::Convertor;
use byway_pml::{AttachmentId, Loan, Started};

use super::{ANY, SHORT};
use crate::abi::*;
use crate::boundary::run;
use crate::datatype::Element;
use crate::gpu;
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
            (is_alike && buf.addr() as isize > 2 && gpu::is_ruled_out() && count >= 0).then_some(())?;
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
