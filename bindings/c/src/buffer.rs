//! A buffer of the caller's, on the host or a GPU.

use std::ffi::c_void;
use std::sync::Arc;

use byway::{GpuBuffer, Strided};
use byway_btl::Convertor;

use crate::arguments::{Layout, extent};
use crate::gpu::{Detector, Order, adopt, host_only};
use crate::result::{Code, Result};

/// Its convertor points to its description, so an operation keeps that.
pub struct Buffer {
    pub convertor: Convertor,
    pub description: Option<Description>,
}

/// It stays in one place. Unlike a box, it may move while pointers to its contents are in use.
pub enum Description {
    Layout(Arc<Strided>),
    Gpu(GpuBuffer),
    /// Those of a collective's input and output.
    Pair(#[expect(dead_code, reason = "it is only kept")] Arc<[Option<Description>; 2]>),
}

/// What a call's options say of its buffer: its blocks, and on a GPU the work that comes first.
pub type Shape<'a> = (Option<&'a Layout>, Order);

impl Buffer {
    /// Memory that is only read.
    #[inline(always)]
    pub fn source(bytes: (*const c_void, usize), shape: Shape, gpus: &Detector) -> Result<Self> {
        Self::named(bytes, shape, gpus, "data")
    }

    /// Memory that is filled.
    #[inline(always)]
    pub fn target(bytes: (*mut c_void, usize), shape: Shape, gpus: &Detector) -> Result<Self> {
        Self::named((bytes.0, bytes.1), shape, gpus, "buffer")?.disjoint()
    }

    /// Refuses blocks that overlap, which cannot be filled.
    #[inline(always)]
    pub fn disjoint(self) -> Result<Self> {
        if let Some(Description::Layout(layout)) = &self.description {
            layout.check_disjoint()?;
        }
        Ok(self)
    }

    /// Numbers of type `T` that the CPU reads.
    #[inline(always)]
    pub fn operands<T>(
        (start, len): (*const c_void, usize),
        layout: Option<&Layout>,
        gpus: &Detector,
    ) -> Result<Self> {
        let element = size_of::<T>();
        if !len.is_multiple_of(element) {
            return Err(byway::Error::Misaligned { element }.into());
        }
        let name = "operands";
        let start = host_only(gpus, extent(start.cast::<T>(), len / element, name)?, name)?;
        let memory = std::ptr::slice_from_raw_parts_mut(start.cast(), len);
        let buffer = Self::on_host(memory, layout, name)?;
        match &buffer.description {
            Some(Description::Layout(layout)) if !layout.is_aligned_to(element) => {
                Err(byway::Error::Misaligned { element }.into())
            }
            _ => Ok(buffer),
        }
    }

    /// Memory of either kind, which errors call by this name.
    #[inline(always)]
    pub fn named(
        bytes: (*const c_void, usize),
        shape: Shape,
        gpus: &Detector,
        name: &str,
    ) -> Result<Self> {
        let memory = extent(bytes.0.cast(), bytes.1, name)?;
        if gpus.is_on_gpu(memory) {
            return Self::on_gpu(memory, shape, name);
        }
        Self::on_host(memory, shape.0, name)
    }

    #[inline(always)]
    fn on_host(memory: *mut [u8], layout: Option<&Layout>, name: &str) -> Result<Self> {
        let Some(layout) = layout else {
            let convertor = Convertor::contiguous(memory.cast(), memory.len());
            return Ok(Self { convertor, description: None });
        };
        Self::strided(memory, layout, name)
    }

    #[inline(never)]
    fn strided(memory: *mut [u8], layout: &Layout, name: &str) -> Result<Self> {
        let layout = Arc::new(within(memory, layout, name)?);
        let convertor = Convertor::strided(memory.cast(), &layout);
        Ok(Self { convertor, description: Some(Description::Layout(layout)) })
    }

    #[inline(never)]
    fn on_gpu(memory: *mut [u8], (layout, after): Shape, name: &str) -> Result<Self> {
        // SAFETY: whoever starts an operation with the convertor answers for the memory.
        let mut buffer = unsafe { adopt(memory, after, name) }?;
        if let Some(layout) = layout {
            buffer = buffer.strided(0, &within(memory, layout, name)?)?;
        }
        Ok(Self { convertor: buffer.convertor(), description: Some(Description::Gpu(buffer)) })
    }
}

/// A layout, which must fit the memory.
fn within(memory: *mut [u8], layout: &Layout, name: &str) -> Result<Strided> {
    let layout = layout.strided()?;
    let (extent, len) = (layout.extent(), memory.len());
    if extent > len {
        return Err(Code::invalid(format_args!(
            "a layout spans {extent} bytes, and `{name}` has {len}"
        )));
    }
    Ok(layout)
}
