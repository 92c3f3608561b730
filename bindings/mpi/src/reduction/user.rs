//! The program's own reductions.
//!
//! The core has packed bytes, which last only while the engine is entered. The program's function wants them in its
//! datatype's layout, and runs outside the engine. So it works on copies.

use std::ffi::c_int;

use byway_btl::Convertor;
use byway_pml::{Combination, Combiner, ElementType, OpId};

use crate::abi::*;
use crate::arguments::{from_c, null};
use crate::buffer::Buffer;
use crate::datatype::Datatype;
use crate::error::{Result, require};
use crate::handle::{Kept, Ref};
use crate::library::{Core, Library};
use crate::task;

#[derive(Clone)]
pub enum UserFunction {
    Plain(MPI_User_function),
    Large(MPI_User_function_c),
    /// It is called as one of MPICH's libraries for other languages asks.
    #[cfg(not(standard_abi))]
    Foreign(std::sync::Arc<dyn Fn([*mut std::ffi::c_void; 2], c_int, MPI_Datatype) + Send + Sync>),
}

from_c! {
    [] UserFunction, from Option<MPI_User_function>: |it, name| it.map(Self::Plain).ok_or_else(|| null(name));
    [] UserFunction, from Option<MPI_User_function_c>: |it, name| it.map(Self::Large).ok_or_else(|| null(name));
}

/// A function, and the datatype that it is to work on.
pub struct UserReduction {
    function: UserFunction,
    datatype: Kept<Datatype>,
}

/// Room for some number of a datatype, which is aligned for any C type.
#[derive(Default)]
struct Room {
    words: Vec<u128>,
    /// Where it starts, as one of the datatype's offsets.
    low: i64,
}

impl Room {
    fn prepare(&mut self, datatype: &Datatype, count: usize) -> Result {
        // The function may well copy whole structs, with their padding.
        let (low, high) = datatype.reach(count)?;
        let before = datatype.true_lb().saturating_sub(datatype.lb());
        let after = datatype.extent().saturating_sub(datatype.true_extent()).saturating_sub(before);
        self.low = low.saturating_sub(before.clamp(0, PADDING)) & -16;
        let words =
            high.saturating_add(after.clamp(0, PADDING)).abs_diff(self.low).div_ceil(16) as usize;
        let has_room = self.words.try_reserve_exact(words).is_ok();
        require!(
            has_room,
            MPI_ERR_NO_MEM,
            "there is no memory for a copy of {count} of the datatype"
        );
        Ok(())
    }

    /// The address at which a datatype's offset lies.
    fn at(&mut self, offset: i64) -> *mut u8 {
        self.words.as_mut_ptr().cast::<u8>().wrapping_offset(offset.wrapping_sub(self.low) as isize)
    }
}

/// More than this between a datatype's data and its bounds is no struct's padding.
const PADDING: i64 = 1 << 20;

impl UserReduction {
    pub(super) fn new(function: UserFunction, datatype: Ref<Datatype>) -> Self {
        Self { function, datatype: datatype.keep() }
    }

    pub(super) fn combiner(&self) -> Combiner {
        Combiner::by_caller(ElementType::opaque(self.datatype.size))
    }

    /// Has the function combine `count` of the datatype, and leave the results on the right.
    ///
    /// # Safety
    /// Both sides must hold that many.
    pub unsafe fn call(&self, [left, right]: [*mut u8; 2], count: usize) {
        let most = c_int::MAX as usize;
        for done in (0..count).step_by(most) {
            let offset = (done as isize).wrapping_mul(self.datatype.extent() as isize);
            let [left, right] = [left, right].map(|it| it.wrapping_offset(offset).cast());
            let (len, datatype) = (most.min(count - done), &mut self.datatype.handle());
            // SAFETY: these are the arguments that the standard gives it.
            unsafe {
                match &self.function {
                    UserFunction::Plain(it) => it(left, right, &mut (len as _), datatype),
                    UserFunction::Large(it) => it(left, right, &mut (len as _), datatype),
                    #[cfg(not(standard_abi))]
                    UserFunction::Foreign(it) => it([left, right], len as _, *datatype),
                }
            }
        }
    }

    /// As [`call`](Self::call), for buffers that the CPU may be unable to reach.
    pub fn call_on_copies(&self, [left, right]: [&Buffer; 2], count: usize) -> Result {
        let mut rooms: [Room; 2] = Default::default();
        let mut copy = Buffer::EMPTY;
        for (room, buffer) in rooms.iter_mut().zip([left, right]) {
            room.prepare(&self.datatype, count)?;
            copy.convertor = Convertor::nested(room.at(0), self.datatype.series(), buffer.len());
            copy.fill(buffer)?;
        }
        // SAFETY: both rooms have been filled.
        unsafe { self.call(rooms.each_mut().map(|it| it.at(0)), count) };
        right.fill(&copy)
    }

    /// Combines values for a collective that has its [combiner](Self::combiner), until that has an outcome. If this
    /// fails, it has cancelled the collective.
    pub async fn serve(&self, library: Library, id: OpId) -> Result {
        let mut rooms: [Room; 2] = Default::default();
        loop {
            let next = |core: &mut Core| match core.is_pending(id) {
                true => core.next_combination(id).map(|values| {
                    // SAFETY: the engine is entered.
                    Some(
                        unsafe { self.unpack(values, &mut rooms) }.inspect_err(|_| core.cancel(id)),
                    )
                }),
                false => Some(None),
            };
            let Some(count) = task::until(library, next).await?.transpose()? else { return Ok(()) };
            // SAFETY: both rooms have been filled.
            unsafe { self.call(rooms.each_mut().map(|it| it.at(0)), count) };
            library.worker().with(|core| {
                // It has none if it has failed meanwhile.
                if let Some(Combination { mut to, .. }) = core.next_combination(id) {
                    for (offset, len) in self.datatype.blocks(count) {
                        // SAFETY: these are the same values, and the engine is entered.
                        unsafe { to.copy_from_nonoverlapping(rooms[1].at(offset), len) };
                        to = to.wrapping_add(len);
                    }
                }
                core.finish_combination(id);
            })?;
        }
    }

    /// Copies the operands, and says how many of the datatype each is.
    ///
    /// # Safety
    /// They must be readable.
    unsafe fn unpack(&self, values: Combination, rooms: &mut [Room; 2]) -> Result<usize> {
        let count = values.len.checked_div(self.datatype.size).unwrap_or(0);
        for (room, mut from) in rooms.iter_mut().zip([values.left, values.right]) {
            room.prepare(&self.datatype, count)?;
            for (offset, len) in self.datatype.blocks(count) {
                // SAFETY: the room covers every block, and together they are as long as the operand.
                unsafe { room.at(offset).copy_from_nonoverlapping(from, len) };
                from = from.wrapping_add(len);
            }
        }
        Ok(count)
    }
}
