//! The memory of Python's arrays, by the buffer protocol or DLPack.
//!
//! An [`Array`] is good for as long as no Python code runs. One that must outlast that is [`Kept`].

mod buffer;
mod dlpack;
mod kept;

use std::io::IoSlice;

use byway::{Source, Strided};
use byway_btl::Convertor;
use pyo3::prelude::*;

pub use self::dlpack::{HOST, capsule};
pub use self::kept::{Kept, Sweeper, sweep};
use crate::error::{misuse, translate};
use crate::layout::Layout;

/// The most blocks that are listed one by one. Each takes 16 bytes, and finding one means walking the list.
const MAX_LISTED: usize = 1 << 14;

/// What an exporter says of its memory.
struct Described {
    /// The first element.
    base: *mut u8,
    layout: Layout,
    is_writable: bool,
}

/// What holds the memory for us. It is only ever dropped.
#[expect(dead_code)]
enum Export {
    Buffer(buffer::View),
    Tensor(Py<PyAny>),
}

/// The blocks of an array that is not contiguous.
enum Blocks {
    Strided(Strided),
    /// The layout is reversed, or has too many levels for that.
    Listed(Vec<libc::iovec>),
}

/// An object's memory. Only a thread that has the interpreter can hold one.
pub struct Array {
    memory: Described,
    /// Boxed, since a convertor points at it.
    blocks: Option<Box<Blocks>>,
    object: Py<PyAny>,
    _export: Export,
}

impl Array {
    /// The memory of any object that has some, to look at but not to move.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (_export, memory) = match buffer::export(object) {
            Some(Ok((view, memory))) => (Export::Buffer(view), memory),
            refusal => {
                let (tensor, memory) = dlpack::export(object, refusal.and_then(Result::err))?;
                (Export::Tensor(tensor), memory)
            }
        };
        Ok(Self { memory, blocks: None, object: object.clone().unbind(), _export })
    }

    /// An array to be read.
    #[inline]
    pub fn source(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut array = Self::of(object)?;
        if !array.layout().is_contiguous() {
            array.blocks = Some(Box::new(array.find_blocks()?));
        }
        Ok(array)
    }

    /// An array to be written.
    #[inline]
    pub fn target(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let array = Self::source(object)?;
        if !array.is_writable() {
            let class = object.get_type().name()?;
            return Err(misuse(format!("this `{class}` is read-only, so it cannot be filled")));
        }
        if array.blocks.is_some() {
            array.layout().check_disjoint().map_err(translate)?;
        }
        Ok(array)
    }

    fn find_blocks(&self) -> PyResult<Blocks> {
        if let Ok(strided) = self.layout().strided() {
            return Ok(Blocks::Strided(strided));
        }
        let (block, levels) = self.layout().blocks();
        let count = self.len() / block;
        if count > MAX_LISTED {
            return Err(misuse(format!(
                "an array that is reversed or strided at over three levels may have {MAX_LISTED} \
                 separate blocks, and this has {count}; use a contiguous copy, as from \
                 numpy.ascontiguousarray"
            )));
        }
        let mut list = Vec::with_capacity(count);
        list.push(libc::iovec { iov_base: self.base().cast(), iov_len: block });
        for level in levels {
            let below = list.len();
            for index in below..below * level.count {
                let iov_base = list[index - below].iov_base.wrapping_byte_offset(level.stride);
                list.push(libc::iovec { iov_base, iov_len: block });
            }
        }
        Ok(Blocks::Listed(list))
    }

    /// The first element.
    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.memory.base
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.memory.layout
    }

    /// The bytes in all the elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout().len()
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.memory.is_writable
    }

    /// The elements of a [source](Self::source) or a [target](Self::target). This stays good when the
    /// array is moved or [kept](Self::keep).
    #[inline]
    pub fn convertor(&self) -> Convertor {
        match self.blocks.as_deref() {
            None => Convertor::contiguous(self.base(), self.len()),
            Some(Blocks::Strided(layout)) => Convertor::strided(self.base(), layout),
            Some(Blocks::Listed(list)) => {
                // SAFETY: an `IoSlice` is documented to be an `iovec`. Only the lengths are read here.
                let list: &[IoSlice] =
                    unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), list.len()) };
                Source::gather(list).expect("the blocks have been counted").convertor()
            }
        }
    }

    /// Keeps the memory in place whatever Python does, on any thread.
    pub fn keep(self, py: Python<'_>) -> Kept {
        let pins = kept::pin(self.object.bind(py));
        Kept::new(self, pins)
    }
}
