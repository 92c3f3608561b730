//! The memory of Python's arrays, by the buffer protocol or DLPack.
//!
//! An [`Array`] is good for as long as no Python code runs. One that must outlast that is [`Kept`].

mod buffer;
mod dlpack;
mod gpu;
mod kept;

use std::io::IoSlice;

use byway::{GpuBuffer, Source, Strided};
use byway_btl::Convertor;
use byway_btl::gpu::GpuRef;
use pyo3::prelude::*;

pub use self::dlpack::{CUDA, HOST, capsule};
pub use self::kept::{Kept, Sweeper, sweep};
use crate::error::{misuse, translate};
use crate::layout::Layout;
use crate::stream::{Named, order};

/// The most blocks that are listed one by one. Each takes 16 bytes, and finding one means walking the list.
const MAX_LISTED: usize = 1 << 14;

/// What an exporter says of its memory.
struct Described {
    /// The first element. It may be a GPU's.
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

/// The blocks of an array that is not contiguous, or not the host's.
enum Blocks {
    Strided(Strided),
    /// The layout is reversed, or has too many levels for that.
    Listed(Vec<libc::iovec>),
    /// It does not keep the memory. Unless the array is a source or a target, it has the gaps too.
    OnGpu(GpuBuffer),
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
        let (_export, memory, blocks) = match buffer::export(object) {
            Some(Ok((view, memory))) => (Export::Buffer(view), memory, None),
            refusal => {
                let (tensor, memory, gpu) = dlpack::export(object, refusal.and_then(Result::err))?;
                let span = gpu.map(|gpu| gpu::span(object.py(), &memory, gpu)).transpose()?;
                (Export::Tensor(tensor), memory, span.map(|span| Box::new(Blocks::OnGpu(span))))
            }
        };
        Ok(Self { memory, blocks, object: object.clone().unbind(), _export })
    }

    /// An array to be read. If it is on a GPU, that happens after the work that `stream` names.
    #[inline]
    pub fn source(object: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        // Reading a stream runs Python code, so the array must come second.
        let stream = stream.map(Named::of).transpose()?;
        let mut array = Self::of(object)?;
        if stream.is_some() || !array.layout().is_contiguous() {
            array.arrange(stream)?;
        }
        Ok(array)
    }

    #[cold]
    fn arrange(&mut self, stream: Option<Named>) -> PyResult<()> {
        let after = order(stream, self.gpu().map(|gpu| gpu.index()))?;
        let blocks = match (self.gpu_buffer(), self.layout().strided()) {
            (Some(span), _) => Blocks::OnGpu(gpu::elements(self, span)?.after(after)),
            (None, Ok(strided)) => Blocks::Strided(strided),
            (None, Err(_)) => Blocks::Listed(self.list_blocks()?),
        };
        self.blocks = Some(Box::new(blocks));
        Ok(())
    }

    /// A source, or a target if it `is_filled`, for a `purpose` that the CPU serves.
    pub fn on_host(object: &Bound<'_, PyAny>, is_filled: bool, purpose: &str) -> PyResult<Self> {
        let array =
            if is_filled { Self::target(object, None) } else { Self::source(object, None) }?;
        array.check_on_host(purpose).map(|()| array)
    }

    /// Fails if the CPU cannot touch the memory.
    pub fn check_on_host(&self, purpose: &str) -> PyResult<()> {
        self.gpu().map_or(Ok(()), |gpu| {
            Err(misuse(format!(
                "{purpose} cannot use GPU memory, and the array is on GPU {}; copy it to the CPU",
                gpu.index()
            )))
        })
    }

    /// An array to be written, in the same order as a [source](Self::source) is read.
    #[inline]
    pub fn target(object: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let array = Self::source(object, stream)?;
        array.check_fillable(object).map(|()| array)
    }

    /// A source, or a target if it `is_filled`, of a call that has several. Only a GPU's takes the `stream`.
    pub fn one_of(
        object: &Bound<'_, PyAny>,
        is_filled: bool,
        stream: Option<Named>,
    ) -> PyResult<Self> {
        let mut array = Self::of(object)?;
        let stream = stream.filter(|_| array.gpu().is_some());
        if stream.is_some() || !array.layout().is_contiguous() {
            array.arrange(stream)?;
        }
        is_filled.then(|| array.check_fillable(object)).transpose().map(|_| array)
    }

    #[inline]
    fn check_fillable(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        if !self.is_writable() {
            let class = object.get_type().name()?;
            return Err(misuse(format!("this `{class}` is read-only, so it cannot be filled")));
        }
        if self.blocks.is_some() {
            self.layout().check_disjoint().map_err(translate)?;
        }
        Ok(())
    }

    /// Whether the two have addresses in common, counting the gaps between their elements.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let span = |it: &Self| {
            let (below, len) = it.layout().reach()?;
            let start = it.base().addr().wrapping_sub(below);
            Some(start..start.saturating_add(len))
        };
        span(self).zip(span(other)).is_none_or(|(a, b)| a.start.max(b.start) < a.end.min(b.end))
    }

    fn list_blocks(&self) -> PyResult<Vec<libc::iovec>> {
        let (block, levels) = self.layout().blocks();
        let count = self.len() / block;
        if count > MAX_LISTED {
            return Err(misuse(format!(
                "an array that is reversed, strided at over three levels, or on a GPU with elements \
                 that overlap may have {MAX_LISTED} separate blocks, and this has {count}; use a \
                 contiguous copy, as from numpy.ascontiguousarray or Tensor.contiguous"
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
        Ok(list)
    }

    #[inline]
    pub fn gpu_buffer(&self) -> Option<&GpuBuffer> {
        if let Some(Blocks::OnGpu(buffer)) = self.blocks.as_deref() { Some(buffer) } else { None }
    }

    /// The GPU that has it, unless the host does.
    #[inline]
    pub fn gpu(&self) -> Option<GpuRef> {
        self.gpu_buffer().map(GpuBuffer::gpu)
    }

    /// What starting an operation on it costs, as bytes copied. A call to a GPU's driver may take any time.
    #[inline]
    pub fn cost(&self) -> usize {
        if self.gpu_buffer().is_some() { usize::MAX } else { self.len() }
    }

    /// The first element, which only the [host's](Self::check_on_host) memory lets the CPU touch.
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
            Some(Blocks::OnGpu(buffer)) => buffer.convertor(),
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
