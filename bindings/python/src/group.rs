//! Groups, and their collectives.

use std::sync::Arc;

use byway::{Number, Op, Source, Target};
use byway_btl::Convertor;
use byway_pml::{Buffers, Collective, CollectiveKind, Loan, Mode, Started};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Array, Kept};
use crate::error::translate;
use crate::link::{Link, rank_of};
use crate::number::{op_named, with_number};
use crate::request::{Deadline, Finish, Request, Timeout, keeping, nothing};

const COLLECTIVE: &str = "a collective";

/// Endpoints that make the same collectives in the same order, one at a time.
///
/// Once one has failed, timed out or been interrupted, the group refuses more.
#[pyclass(frozen, module = "byway")]
pub struct Group {
    pub group: Arc<byway::Group>,
    pub link: Arc<Link>,
}

/// A copy of an array's elements, side by side.
fn pack<T: Number>(array: &Kept) -> Vec<T> {
    let mut copy = vec![T::new_zeroed(); array.len() / size_of::<T>()];
    // SAFETY: the array is kept, and the copy is as long.
    unsafe { Target::from(&mut copy).into_convertor().copy_from(array.convertor()) };
    copy
}

/// The inverse of [`pack`], for an array that is a target.
fn unpack<T: Number>(copy: &[T], array: &Kept) {
    // SAFETY: as in `pack`.
    unsafe { array.convertor().copy_from(Source::from(copy).convertor()) };
}

/// An array as contiguous memory, which a collective needs, and what brings a result back to one that `is_filled`.
fn flatten(py: Python<'_>, array: Array, is_filled: bool) -> (Convertor, Finish) {
    let array = array.keep(py);
    if array.layout().is_contiguous() {
        return (array.convertor(), keeping(array));
    }
    let mut copy = py.detach(|| pack::<u8>(&array));
    let memory = Convertor::contiguous(copy.as_mut_ptr(), copy.len());
    let finish = move |_| {
        is_filled.then(|| unpack(&copy, &array));
        nothing()
    };
    (memory, Box::new(finish))
}

impl Group {
    /// Starts a collective. `finish` must own its buffers.
    fn start(
        &self,
        py: Python<'_>,
        (collective, buffers, finish): (Collective, Buffers, Finish),
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let deadline = Deadline::after(timeout);
        // SAFETY: the buffers are contiguous, and the request keeps `finish`.
        Request::start(
            py,
            (&self.link, deadline),
            (buffers.output.remaining(), finish),
            move |core| unsafe {
                core.collective(
                    &self.group,
                    &collective,
                    buffers,
                    (Mode::Blocking, deadline.loan(Loan::Firm)),
                )
                .map(Started::Pending)
            },
        )
    }

    fn reduce<T: Number>(
        &self,
        py: Python<'_>,
        (array, op): (Kept, Op<T>),
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        op.check().map_err(translate)?;
        let (endpoint, group) = (self.link.endpoint.clone(), self.group.clone());
        Request::eager(py, &self.link, timeout, async move {
            let result =
                endpoint.allreduce_async(&group, pack(&array), move |a, b| op.apply(a, b)).await?;
            unpack(&result, &array);
            Ok(nothing())
        })
    }
}

#[pymethods]
impl Group {
    /// This endpoint's place among the members.
    #[getter]
    fn rank(&self) -> u32 {
        self.group.rank().0
    }

    /// The number of members.
    #[getter]
    fn size(&self) -> u32 {
        self.group.size()
    }

    /// The members, in order of rank.
    #[getter]
    fn peers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.group.members().iter().map(|&peer| self.link.peer(peer)))
    }

    /// Waits until every member has called it.
    #[pyo3(signature = (*, timeout=None))]
    fn start_barrier(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Request> {
        self.start(
            py,
            (Collective::new(CollectiveKind::Barrier), Buffers::NONE, keeping(())),
            timeout,
        )
    }

    /// Copies the array of the member `root` into every other member's.
    #[pyo3(signature = (data, root=0, *, timeout=None))]
    fn start_broadcast(
        &self,
        data: &Bound<'_, PyAny>,
        root: i64,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (py, root) = (data.py(), rank_of(root)?);
        let is_filled = root != self.group.rank();
        let array = Array::on_host(data, is_filled, COLLECTIVE)?;
        let (data, finish) = flatten(py, array, is_filled);
        self.start(
            py,
            (
                Collective { root, ..Collective::new(CollectiveKind::Broadcast) },
                Buffers { input: None, output: data },
                finish,
            ),
            timeout,
        )
    }

    /// Fills `out` with each member's `part`, in order of rank.
    #[pyo3(signature = (part, out, *, timeout=None))]
    fn start_allgather(
        &self,
        part: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (py, part) = (part.py(), Array::on_host(part, false, COLLECTIVE)?);
        let (dtype, (part, kept)) = (part.layout().dtype, flatten(py, part, false));
        let out = Array::on_host(out, true, COLLECTIVE)?;
        dtype.check_matches(out.layout().dtype)?;
        let (all, finish) = flatten(py, out, true);
        let finish = Box::new(move |status| {
            drop(kept);
            finish(status)
        });
        let buffers = Buffers { input: Some(part), output: all };
        self.start(py, (Collective::new(CollectiveKind::Allgather), buffers, finish), timeout)
    }

    /// Replaces each element of an array with all members' values for it, combined in order of rank.
    ///
    /// `op` is "sum", "product", "min", "max", or for integers, "and", "or" or "xor".
    #[pyo3(signature = (data, op="sum", *, timeout=None))]
    fn start_allreduce(
        &self,
        data: &Bound<'_, PyAny>,
        op: &str,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (py, array) = (data.py(), Array::on_host(data, true, COLLECTIVE)?.keep(data.py()));
        with_number!(array.layout().dtype, T => self.reduce::<T>(py, (array, op_named(op)?), timeout))
    }

    fn __repr__(&self) -> String {
        format!("<byway.Group: rank {} of {}>", self.rank(), self.size())
    }
}
