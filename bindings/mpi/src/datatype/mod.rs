//! Datatypes.

use crate::abi::*;
use crate::handle::{Object, table};

pub struct Datatype {
    /// The bytes of data in one.
    pub size: usize,
}

impl Object for Datatype {
    type Handle = MPI_Datatype;
    table!(Datatype);

    fn predefined(handle: MPI_Datatype) -> Option<Self> {
        let size = match handle {
            MPI_BYTE | MPI_CHAR => 1,
            MPI_INT | MPI_FLOAT => 4,
            MPI_DOUBLE | MPI_LONG | MPI_UINT64_T => 8,
            _ => return None,
        };
        Some(Self { size })
    }
}

impl Datatype {
    /// The bytes in `count` of these, if it is committed, they lie side by side from the buffer's address, and they
    /// are not too many. The fast paths need nothing else.
    #[inline(always)]
    pub fn dense_len(&self, count: usize) -> Option<usize> {
        self.size.checked_mul(count)
    }
}
