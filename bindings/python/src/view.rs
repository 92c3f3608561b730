//! Part of a window, seen as an array. Local and remote windows are indexed and paged alike.

use byway::{Paging, Strided};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PySlice, PyTuple};

use crate::dtype::DType;
use crate::error::{misuse, out_of_range, translate};
use crate::layout::{Axes, Axis, Layout};

/// Ends a key that says what its window holds.
const MARK: &[u8; 8] = b"\0byway:1";

/// A shape, or the length of its only axis.
#[derive(FromPyObject)]
pub enum Shape {
    Length(isize),
    Lengths(Vec<isize>),
}

impl Shape {
    /// The layout of contiguous elements. One length may be -1 if they must fill `len` bytes.
    pub fn layout(self, dtype: DType, len: Option<usize>) -> PyResult<Layout> {
        let shape = match self {
            Self::Length(length) => vec![length],
            Self::Lengths(lengths) => lengths,
        };
        let known = shape.iter().filter_map(|&it| usize::try_from(it).ok());
        let mut rest =
            len.and_then(|len| len.checked_div(known.fold(dtype.size, usize::saturating_mul)));
        let counts =
            shape.iter().map(|&it| if it == -1 { rest.take() } else { it.try_into().ok() });
        let counts: Option<Vec<_>> = counts.collect();
        let counts = counts.ok_or_else(|| misuse(format!("{shape:?} is not a shape")))?;
        let layout = Layout::contiguous(dtype, &counts).map_err(translate)?;
        match len {
            Some(len) if len != layout.len() => {
                Err(misuse(format!("{len} bytes cannot be seen as {dtype} of shape {shape:?}")))
            }
            _ => Ok(layout),
        }
    }
}

/// Elements that lie within a window, with no axis reversed.
#[derive(Clone)]
pub struct View {
    /// The bytes before the first.
    pub offset: usize,
    pub layout: Layout,
}

impl View {
    pub fn whole(layout: Layout) -> Self {
        Self { offset: 0, layout }
    }

    /// The bytes from the first element's start to the last one's end.
    pub fn extent(&self) -> usize {
        self.layout.extent().expect("a view lies within its window")
    }

    pub fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.axes.iter().map(|axis| axis.count))
    }

    pub fn describe(&self) -> String {
        let shape = Vec::from_iter(self.layout.axes.iter().map(|axis| axis.count));
        format!("{} {shape:?}", self.layout.dtype)
    }

    /// NumPy's basic indexing: integers, slices and an ellipsis.
    pub fn index(&self, index: &Bound<'_, PyAny>) -> PyResult<Self> {
        let items = index.cast::<PyTuple>().map_or(vec![index.clone()], |it| it.iter().collect());
        let ellipses = items.iter().filter(|it| it.is_instance_of::<PyEllipsis>()).count();
        let dimensions = self.layout.axes.len();
        let unnamed = dimensions.checked_sub(items.len() - ellipses).filter(|_| ellipses <= 1);
        let unnamed = unnamed
            .ok_or_else(|| out_of_range(format!("too many indices for {dimensions} dimensions")))?;
        let (mut left, mut axes, mut offset) = (self.layout.axes.iter(), Axes::new(), self.offset);
        for item in items {
            if item.is_instance_of::<PyEllipsis>() {
                axes.extend(left.by_ref().take(unnamed).copied());
                continue;
            }
            let &Axis { count, stride } = left.next().expect("the indices have been counted");
            let start = if let Ok(slice) = item.cast::<PySlice>() {
                let slice = slice.indices(count as isize)?;
                if slice.step < 0 {
                    return Err(misuse("a window cannot be sliced backwards"));
                }
                axes.push(Axis {
                    count: slice.slicelength,
                    stride: stride.saturating_mul(slice.step),
                });
                slice.start
            } else if item.is_instance_of::<PyBool>() {
                return Err(PyTypeError::new_err("a window cannot be indexed by a bool"));
            } else {
                let at: isize = item.extract()?;
                let start = if at < 0 { at + count as isize } else { at };
                (0..count as isize).contains(&start).then_some(start).ok_or_else(|| {
                    out_of_range(format!("there is no index {at} on an axis of {count}"))
                })?
            };
            offset = offset.wrapping_add_signed(start.wrapping_mul(stride));
        }
        axes.extend(left.copied());
        let layout = Layout { dtype: self.layout.dtype, axes };
        // An empty slice may start past the end.
        Ok(Self { offset: if layout.len() == 0 { self.offset } else { offset }, layout })
    }

    fn check_contiguous(&self, purpose: &str) -> PyResult<()> {
        let complaint = || misuse(format!("{purpose} needs a contiguous window"));
        self.layout.is_contiguous().then_some(()).ok_or_else(complaint)
    }

    /// The same bytes as other elements, or in another shape. With no shape, the last axis changes length.
    pub fn view(&self, dtype: Option<DType>, shape: Option<Shape>) -> PyResult<Self> {
        let dtype = dtype.unwrap_or(self.layout.dtype);
        if shape.is_none() && dtype.size == self.layout.dtype.size {
            return Ok(Self { layout: Layout { dtype, ..self.layout.clone() }, ..*self });
        }
        self.check_contiguous("a new shape or size of element")?;
        let shape = shape.unwrap_or_else(|| {
            let outer = &self.layout.axes[..self.layout.axes.len().saturating_sub(1)];
            Shape::Lengths(outer.iter().map(|axis| axis.count as isize).chain([-1]).collect())
        });
        Ok(Self { layout: shape.layout(dtype, Some(self.layout.len()))?, ..*self })
    }

    /// The place of `len` bytes: all the elements, or those from a byte `offset` on.
    pub fn place(&self, offset: Option<isize>, len: usize) -> PyResult<(usize, Strided)> {
        let size = self.layout.len();
        let Some(offset) = offset else {
            if len != size {
                return Err(misuse(format!(
                    "the array has {len} bytes and the window {size}; slice one, or give an offset"
                )));
            }
            return Ok((self.offset, self.layout.strided().map_err(translate)?));
        };
        self.check_contiguous("an offset")?;
        let start = usize::try_from(offset).ok().filter(|&it| len <= size && it <= size - len);
        let complaint = || {
            out_of_range(format!("{len} bytes at offset {offset} do not fit a window of {size}"))
        };
        Ok((self.offset + start.ok_or_else(complaint)?, Strided::contiguous(len)))
    }

    /// Divides the view into pages, along an axis or by size, and says how many there are.
    pub fn paging(&self, axis: Option<isize>, size: Option<usize>) -> PyResult<(Paging, usize)> {
        if let Some(size) = size {
            self.check_contiguous("dividing by size")?;
            if axis.is_some() || size == 0 {
                return Err(misuse("give either an axis, or a size of at least one byte"));
            }
            let page = Strided::contiguous(size);
            return Ok((Paging::strided(self.offset, size, &page), self.layout.len() / size));
        }
        let (axis, dimensions) = (axis.unwrap_or(0), self.layout.axes.len() as isize);
        if !(-dimensions..dimensions).contains(&axis) {
            return Err(out_of_range(format!(
                "there is no axis {axis} in {dimensions} dimensions"
            )));
        }
        let mut page = self.layout.clone();
        let Axis { count, stride } = page.axes.remove(axis.rem_euclid(dimensions) as usize);
        let page = page.strided().map_err(translate)?;
        // The stride of a lone page means nothing, and may be anything.
        let stride = if count > 1 { stride as usize } else { page.extent() };
        Ok((Paging::strided(self.offset, stride, &page), count))
    }

    /// Adds the view's layout to a key that opens it.
    pub fn label(&self, key: &[u8]) -> Vec<u8> {
        let label = postcard::to_stdvec(&self.layout).expect("a layout can be serialised");
        [key, &label, &(label.len() as u32).to_le_bytes(), MARK].concat()
    }
}

/// Splits a key from its [label](View::label), if it has one.
pub fn unlabel(key: &[u8]) -> byway::Result<(&[u8], Option<Layout>)> {
    let Some(rest) = key.strip_suffix(MARK) else { return Ok((key, None)) };
    let split = || {
        let (rest, len) = rest.split_last_chunk()?;
        let (key, label) =
            rest.split_at(rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?);
        let layout: Layout = postcard::from_bytes(label).ok()?;
        let is_countable = layout.axes.iter().all(|axis| isize::try_from(axis.count).is_ok());
        (is_countable && layout.dtype.size > 0).then_some((key, Some(layout)))
    };
    split().ok_or(DAMAGED)
}

pub const DAMAGED: byway::Error = byway::Error::BadKey("its dtype and shape are damaged");
