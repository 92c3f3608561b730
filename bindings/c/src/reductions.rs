//! From a collective's type and operation to the engine's combiner.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use byway_pml::{Combination, Combiner, ElementType};

use crate::constants::*;
use crate::gpu::Detector;
use crate::numbers::{operation, read, with_type};
use crate::result::{Code, Result};

pub type Combine = unsafe extern "C" fn(*const c_void, *mut c_void, usize, *mut c_void);

/// The elements that a `byway_type` or a size describes, where 0 is none.
#[inline(always)]
pub fn element_type(kind: c_int, size: usize) -> Result<ElementType> {
    match (kind, size) {
        (0, 0) => Ok(ElementType::BYTES),
        (0, _) => Ok(ElementType::opaque(size)),
        (_, 0) => with_type!(kind, T => Ok(ElementType::of::<T>())),
        _ => Err(Code::invalid("a collective takes a `type` or an `element_size`, and not both")),
    }
}

/// # Safety
/// Any scalar must be of the type. Any function must be fit to call as the header says.
pub unsafe fn combiner(
    (kind, size): (c_int, usize),
    (op, scalar): (c_int, *const c_void),
    (combine, context): (Option<Combine>, *mut c_void),
    gpus: &Detector,
) -> Result<Combiner> {
    if matches!(op, OWN_ORDERED | OWN_COMMUTATIVE) {
        if (kind, size) == (0, 0) {
            return Err(Code::invalid("a reduction needs a `type` or an `element_size`"));
        }
        let (element, combine) =
            (element_type(kind, size)?, combine.ok_or_else(|| Code::null("combine"))?);
        let own = OwnReduction { combine, context, size: element.size() };
        // SAFETY: the engine passes whole elements, which it has to itself.
        let combine = move |values| unsafe { own.apply(values) };
        return Ok(Combiner::custom(element, op == OWN_COMMUTATIVE, combine));
    }
    if size != 0 || combine.is_some() {
        return Err(Code::invalid(
            "a reduction with `combine` or an `element_size` needs BYWAY_OWN_ORDERED or \
             BYWAY_OWN_COMMUTATIVE as its `op`",
        ));
    }
    match op {
        MIN_LOC | MAX_LOC => with_type!(kind, T => {
            Ok(if op == MIN_LOC { Combiner::min_loc::<T>() } else { Combiner::max_loc::<T>() })
        }; INT32 i32, UINT32 u32, INT64 i64, UINT64 u64, FLOAT f32, DOUBLE f64),
        REPLACE_IF => Err(Code::invalid("a collective cannot reduce by BYWAY_REPLACE_IF")),
        _ => with_type!(kind, T => {
            // SAFETY: passed on to the caller.
            Ok(Combiner::of(operation::<T>(op, || unsafe { read(scalar, gpus, "scalar") })?)?)
        }),
    }
}

/// A function of the caller's, which combines two aligned arrays into the second.
struct OwnReduction {
    combine: Combine,
    context: *mut c_void,
    /// The bytes in an element.
    size: usize,
}

// SAFETY: the header says that the function is called on any thread.
unsafe impl Send for OwnReduction {}
// SAFETY: as above, and the engine makes one call at a time.
unsafe impl Sync for OwnReduction {}

/// It has the greatest alignment that the header promises.
#[repr(align(16))]
struct Aligned(#[expect(dead_code)] [u8; 16]);

/// The bytes of each operand that are copied at a time, unless one element is longer.
const PIECE: usize = 8192;

impl OwnReduction {
    /// The engine's arrays have any alignment, and its results may belong anywhere. So unless they
    /// happen to suit the function, that works on copies.
    ///
    /// # Safety
    /// As for [`Combiner::apply`].
    unsafe fn apply(&self, Combination { left, right, to, len }: Combination) {
        // SAFETY: each call below passes aligned arrays of that length, which are apart.
        let call = |left: *const u8, right: *mut u8, len: usize| unsafe {
            (self.combine)(left.cast(), right.cast(), len / self.size, self.context)
        };
        let alignment = align_of::<Aligned>().min(1 << self.size.trailing_zeros());
        if right == to.cast_const() && (left.addr() | to.addr()).is_multiple_of(alignment) {
            return call(left, to, len);
        }
        let piece = (PIECE / self.size).max(1) * self.size;
        let units = piece.min(len).div_ceil(size_of::<Aligned>());
        let mut room: Box<[MaybeUninit<Aligned>]> = Box::new_uninit_slice(2 * units);
        let first = room.as_mut_ptr();
        let (first, second) = (first.cast::<u8>(), first.wrapping_add(units).cast::<u8>());
        for at in (0..len).step_by(piece) {
            let len = piece.min(len - at);
            // SAFETY: each half of the room holds a piece, and the caller vouches for the rest.
            unsafe {
                first.copy_from_nonoverlapping(left.add(at), len);
                second.copy_from_nonoverlapping(right.add(at), len);
                call(first, second, len);
                to.add(at).copy_from_nonoverlapping(second, len);
            }
        }
    }
}
