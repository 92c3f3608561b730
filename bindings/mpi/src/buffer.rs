//! A buffer of the program's: an address, a count and a datatype, as the core's convertor.

use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use byway_btl::{Convertor, Source};

use crate::abi::*;
use crate::arguments::{Address, Count, is_special};
use crate::datatype::{Datatype, Layout};
use crate::error::{Result, require};
use crate::gpu;
use crate::handle::Ref;

/// From this length, a regular buffer is worth a strided layout of its own, which a device can read in place. A shorter
/// one shares its datatype's nested layout, and allocates nothing.
const LONG: usize = 8 << 10;

/// Whatever must last as long as an operation does.
pub type Keep = Option<Arc<dyn Send + Sync>>;

/// Its convertor may point into `description`, so an operation keeps that.
#[derive(Clone)]
pub struct Buffer {
    pub convertor: Convertor,
    pub description: Keep,
}

// SAFETY: a convertor is only a description, which nothing changes through a shared reference.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub const EMPTY: Self = Self { convertor: Convertor::EMPTY, description: None };

    /// The convertor of a buffer that is one block of the host's memory. If this gives none, [`new`](Self::new) knows more.
    #[inline(always)]
    pub fn plain(address: Address, count: Count, datatype: &Datatype) -> Option<Convertor> {
        Self::dense(address, count, datatype).filter(|_| gpu::is_ruled_out())
    }

    #[inline(always)]
    fn dense(address: Address, Count(count): Count, datatype: &Datatype) -> Option<Convertor> {
        let (start, len) = (address.get::<u8>(), datatype.dense_len(count)?);
        (!is_special(start) || len == 0).then(|| Convertor::contiguous(start, len))
    }

    pub fn new(address: Address, count: Count, datatype: Ref<Datatype>) -> Result<Self> {
        let on_host = Self::on_host(address, count, datatype)?;
        if gpu::is_ruled_out() {
            return Ok(on_host);
        }
        Ok(Self::on_gpu(address, count, &datatype)?.unwrap_or(on_host))
    }

    /// There is none if the buffer is the host's.
    #[cold]
    fn on_gpu(address: Address, Count(count): Count, datatype: &Datatype) -> Result<Option<Self>> {
        let (low, high) = datatype.reach(count)?;
        let memory = slice_from_raw_parts_mut(address.offset(low).get(), high.abs_diff(low) as _);
        // SAFETY: whoever starts an operation with the convertor answers for the memory.
        let Some(whole) = (unsafe { gpu::adopt(memory) })? else { return Ok(None) };
        let strided = match datatype.layout(count)? {
            Layout::Strided(first, layout) => whole.strided(first.abs_diff(low) as _, &layout).ok(),
            Layout::Irregular => None,
        };
        let buffer = strided.unwrap_or_else(|| {
            let block =
                |(offset, iov_len)| libc::iovec { iov_base: address.offset(offset).get(), iov_len };
            // SAFETY: every block lies within the datatype's reach.
            unsafe { whole.listed(&Vec::from_iter(datatype.blocks(count).map(block))) }
        });
        Ok(Some(Self { convertor: buffer.convertor(), description: Some(Arc::new(buffer)) }))
    }

    fn on_host(address: Address, count: Count, datatype: Ref<Datatype>) -> Result<Self> {
        if let Some(convertor) = Self::dense(address, count, &datatype) {
            return Ok(Self { convertor, description: None });
        }
        require!(!address.is_in_place(), MPI_ERR_BUFFER, "MPI_IN_PLACE is not allowed here");
        let (base, len) = (address.get::<u8>(), datatype.len(count.0)?);
        // With MPI_BOTTOM the offsets are addresses, and none of those lies in the first page.
        let is_null = base.addr() <= 2 && datatype.reach(count.0)?.0 < 4096;
        require!(!is_null, MPI_ERR_BUFFER, "a buffer is null");
        let series = datatype.series();
        if len >= LONG
            && let Layout::Strided(offset, layout) = datatype.layout(count.0)?
        {
            let layout = Arc::new(layout);
            let convertor = Convertor::strided(address.offset(offset).get(), &layout);
            return Ok(Self { convertor, description: Some(layout) });
        }
        let convertor = Convertor::nested(base, series, len);
        let description = convertor.address().is_none().then(|| series.clone() as _);
        Ok(Self { convertor, description })
    }

    /// The same, but as in MPICH, an empty message may have the null datatype.
    pub fn of_message(
        address: Address,
        count: Count,
        datatype: Option<Ref<Datatype>>,
    ) -> Result<Self> {
        match datatype {
            Some(datatype) => Self::new(address, count, datatype),
            None if count.0 == 0 => Ok(Self::EMPTY),
            None => Err(crate::handle::invalid(MPI_DATATYPE_NULL, &"datatype")),
        }
    }

    /// Memory of the library's own, which lasts as long as the result.
    pub fn scratch(len: usize) -> Result<Self> {
        let mut bytes = room(len)?;
        let convertor = Convertor::contiguous(bytes.as_mut_ptr(), len);
        Ok(Self { convertor, description: Some(Arc::new(bytes)) })
    }

    /// Bytes of the library's own, which must last as long as the result is used.
    pub fn over(bytes: &mut [u8]) -> Self {
        let convertor = Convertor::contiguous(bytes.as_mut_ptr(), bytes.len());
        Self { convertor, description: None }
    }

    /// Its bytes of data.
    pub fn len(&self) -> usize {
        self.convertor.remaining()
    }

    /// Fills as many of its bytes as `from` has.
    pub fn fill(&self, from: &Self) -> Result {
        // SAFETY: each is scratch, or the program has lent it.
        Ok(unsafe { self.convertor.copy_in_order(from.convertor) }.map_err(byway::Error::from)?)
    }

    /// Copies out as many of its bytes as fit in `to`.
    pub fn read(&self, to: &mut [u8]) -> Result {
        Self::over(to).fill(self)
    }

    /// Fills as many of its bytes as `from` has.
    pub fn write(&self, from: &[u8]) -> Result {
        self.fill(&Self { convertor: Source::from(from).convertor(), description: None })
    }

    /// A copy of its data, side by side in the host's memory.
    pub fn packed(&self) -> Result<Self> {
        let copy = Self::scratch(self.len())?;
        copy.fill(self).map(|()| copy)
    }
}

fn room(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let has_room = bytes.try_reserve_exact(len).is_ok();
    require!(has_room, MPI_ERR_NO_MEM, "there is no memory for a copy of {len} bytes");
    Ok(bytes)
}

/// So many zeros, if there is memory for them.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = room(len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}
