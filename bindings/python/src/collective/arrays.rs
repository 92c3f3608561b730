//! Which of a collective's arrays this member reads, and which it fills.

use byway_btl::Convertor;
use byway_btl::gpu::GpuRef;
use byway_pml::Buffers;
use byway_pml::CollectiveKind::{self, *};
use pyo3::prelude::*;

use super::Call;
use crate::array::{Array, Kept};
use crate::dtype::DType;
use crate::error::{exception, wrong_dtype};
use crate::stream::{Named, gpu_failure, order};

/// The arrays that a collective uses at this member. In place, it has no input.
pub struct Arrays {
    input: Option<Kept>,
    output: Option<Kept>,
}

impl Arrays {
    pub fn of(
        py: Python<'_>,
        call: &Call<'_, '_>,
        group: &byway::Group,
        is_root: bool,
    ) -> PyResult<Self> {
        let (input, output, is_filled) = match (call.kind, call.out) {
            (Gather | Gatherv | Reduce, _) if !is_root => (call.data, None, false),
            (Scatter | Scatterv, out) if !is_root => (None, out.or(call.data), true),
            (Broadcast | Scatter | Scatterv, None) => (None, call.data, !is_root),
            (_, None) => (None, call.data, true),
            (_, out) => (call.data, out, true),
        };
        let stream = call.stream.map(Named::of).transpose()?;
        let keep = |it, is_filled| Array::one_of(it, is_filled, stream).map(|it| it.keep(py));
        let mut input = input.map(|it| keep(it, false)).transpose()?;
        let output = output.map(|it| keep(it, is_filled)).transpose()?;
        if let (Some(from), Some(to)) = (&input, &output) {
            let (ours, theirs) = (from.layout().dtype, to.layout().dtype);
            // Bytes go with any type, unless elements are counted or combined.
            if call.how.is_none() && call.sent.or(call.received).is_none() {
                ours.check_matches(theirs)?;
            } else if ours != theirs {
                return Err(wrong_dtype(format!("`data` holds {ours}, and `out` {theirs}")));
            }
            if is_in_place(call.kind, group, from, to) {
                input = None;
            }
        }
        let arrays = Self { input, output };
        if arrays.each().any(|it| it.layout().dtype.size == 0) {
            return Err(wrong_dtype("a collective cannot move elements that have no bytes"));
        }
        order(stream, arrays.each().filter_map(|it| it.gpu()).map(|gpu| gpu.index()))?;
        Ok(arrays)
    }

    fn each(&self) -> impl Iterator<Item = &Kept> {
        self.input.iter().chain(&self.output)
    }

    /// The type of the elements. It is that of bytes only if every array has those.
    pub fn dtype(&self) -> DType {
        let mut dtypes = self.each().map(|it| it.layout().dtype);
        dtypes.find(|&it| it != DType::BYTE).unwrap_or(DType::BYTE)
    }

    pub fn gpu(&self) -> Option<GpuRef> {
        self.each().filter_map(|it| it.gpu()).last()
    }

    /// What starting the collective costs, as bytes copied.
    pub fn cost(&self) -> usize {
        self.each().map(|it| it.cost()).max().unwrap_or(0)
    }

    /// The engine's buffers for one run, and what they need besides the arrays: a copy of the input, if the
    /// output may overwrite that.
    pub fn buffers(&self, py: Python<'_>) -> PyResult<(Buffers, Vec<u8>)> {
        let (mut input, mut copy) = (self.input.as_ref().map(|it| it.convertor()), Vec::new());
        if let (Some(from), Some(to)) = (&self.input, &self.output)
            && from.may_overlap(to)
        {
            copy.try_reserve_exact(from.len()).map_err(|why| exception("ResourceError", why))?;
            let to = Convertor::contiguous(copy.as_mut_ptr(), from.len());
            // SAFETY: the array is kept, and the copy has room for it.
            py.detach(move || unsafe { to.copy_in_order(from.convertor()) })
                .map_err(gpu_failure)?;
            input = Some(to);
        }
        let output = self.output.as_ref().map_or(Convertor::EMPTY, |it| it.convertor());
        Ok((Buffers { input, output }, copy))
    }
}

/// Whether the input already lies where the same collective would find it if it were in place.
fn is_in_place(kind: CollectiveKind, group: &byway::Group, input: &Array, output: &Array) -> bool {
    match kind {
        Reduce | Allreduce | Scan | ExclusiveScan | Alltoall => {
            (input.base(), input.layout()) == (output.base(), output.layout())
        }
        Gather | Allgather => {
            [input, output].iter().all(|it| it.layout().is_contiguous())
                && input.len().checked_mul(group.size() as usize) == Some(output.len())
                && input.base() == output.base().wrapping_add(input.len() * group.rank().0 as usize)
        }
        _ => false,
    }
}
