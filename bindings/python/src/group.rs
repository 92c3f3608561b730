//! Groups, and the arguments of their collectives.
//!
//! Each collective is a `prepare_` method here. The package's Python makes its other forms from that.

use std::sync::Arc;

use byway::SharedEndpoint;
use byway_pml::CollectiveKind::*;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::collective::{Argument, Call, Collective, How};
use crate::link::{Link, rank_of};
use crate::request::{Request, Timeout, Value, enter, nothing};

/// Endpoints that start the same collectives in the same order. Any number may be under way.
///
/// A collective reads `data` and fills `out`. With no `out` it works in place, and `data` is then the larger
/// of the two, with this member's part at its own place. `counts` give each member's part, in elements, as a
/// number or a `range`. Every member gives them or none does; without them the parts are equal.
///
/// Once a collective has failed, timed out or been interrupted, the group refuses later ones.
#[pyclass(frozen, module = "byway")]
pub struct Group {
    pub group: byway::Group,
    pub link: Arc<Link>,
}

impl Group {
    fn prepare(&self, py: Python<'_>, call: Call<'_, '_>) -> PyResult<Collective> {
        Collective::new(py, &self.link, &self.group, call)
    }

    /// The future of a new group, which `make` gives.
    fn derive<F: Future<Output = byway::Result<Option<byway::Group>>> + Send>(
        &self,
        make: impl FnOnce(SharedEndpoint, byway::Group) -> F + Send + 'static,
    ) -> impl Future<Output = byway::Result<Value>> + Send + 'static {
        let (endpoint, parent) = (self.link.endpoint.clone(), self.group.clone());
        async move {
            let Some(group) = make(endpoint, parent).await? else { return Ok(nothing()) };
            let value: Value = Arc::new(move |py, link| {
                Self { group: group.clone(), link: link.clone() }.into_py_any(py)
            });
            Ok(value)
        }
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
    fn prepare_barrier(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Collective> {
        self.prepare(py, Call { timeout, ..Call::of(Barrier) })
    }

    /// Copies the array of the member `root` into every other member's.
    #[pyo3(signature = (data, root=0, *, stream=None, timeout=None))]
    fn prepare_broadcast<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        root: i64,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        self.prepare(data.py(), Call { root, stream, timeout, ..Call::on(Broadcast, data) })
    }

    /// Fills `out` at the member `root` with each member's `data`, in order of rank.
    #[pyo3(signature = (data, out=None, root=0, *, counts=None, stream=None, timeout=None))]
    fn prepare_gather<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        out: Argument<'_, 'py>,
        root: i64,
        counts: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let call = Call::on(counts.map_or(Gather, |_| Gatherv), data);
        self.prepare(data.py(), Call { out, root, received: counts, stream, timeout, ..call })
    }

    /// Fills each member's `out` with its part of `data` at the member `root`. Elsewhere `data` may be `None`.
    #[pyo3(signature = (data, out=None, root=0, *, counts=None, stream=None, timeout=None))]
    fn prepare_scatter<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        out: Argument<'_, 'py>,
        root: i64,
        counts: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let call = Call::on(counts.map_or(Scatter, |_| Scatterv), data);
        self.prepare(data.py(), Call { out, root, sent: counts, stream, timeout, ..call })
    }

    /// Fills `out` with each member's `data`, in order of rank.
    #[pyo3(signature = (data, out=None, *, counts=None, stream=None, timeout=None))]
    fn prepare_allgather<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        out: Argument<'_, 'py>,
        counts: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let call = Call::on(counts.map_or(Allgather, |_| Allgatherv), data);
        self.prepare(data.py(), Call { out, received: counts, stream, timeout, ..call })
    }

    /// Gives each member its part of `data`, and fills `out` with the parts that are meant for this one.
    ///
    /// `counts` divide `data`, and `out_counts` divide `out`. If only one is given, it serves for both.
    #[pyo3(signature = (data, out=None, *, counts=None, out_counts=None, stream=None, timeout=None))]
    fn prepare_alltoall<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        out: Argument<'_, 'py>,
        counts: Argument<'_, 'py>,
        out_counts: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let (sent, received) = (counts.or(out_counts), out_counts.or(counts));
        let call = Call::on(sent.map_or(Alltoall, |_| Alltoallv), data);
        self.prepare(data.py(), Call { out, sent, received, stream, timeout, ..call })
    }

    /// As `allreduce`, but only the member `root` gets the result.
    #[pyo3(
        signature = (data, op=How::SUM, root=0, *, out=None, stream=None, timeout=None),
        text_signature = "($self, data, op='sum', root=0, *, out=None, stream=None, timeout=None)"
    )]
    fn prepare_reduce<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        op: How<'py>,
        root: i64,
        out: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let call = Call::combining(Reduce, data, op);
        self.prepare(data.py(), Call { root, out, stream, timeout, ..call })
    }

    /// Combines all members' values for each element. Every member gets the same bits.
    ///
    /// `op` is "sum", "product", "min" or "max"; for integers and booleans, "and", "or" or "xor"; for records of
    /// a `value` and an unsigned `index` as wide, "minloc" or "maxloc"; or an associative function of two arrays,
    /// which runs on a thread of its own, and is given the lower ranks' values first.
    #[pyo3(
        signature = (data, op=How::SUM, *, out=None, stream=None, timeout=None),
        text_signature = "($self, data, op='sum', *, out=None, stream=None, timeout=None)"
    )]
    fn prepare_allreduce<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        op: How<'py>,
        out: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let call = Call::combining(Allreduce, data, op);
        self.prepare(data.py(), Call { out, stream, timeout, ..call })
    }

    /// As `allreduce`, but each member gets only its part of the result.
    #[pyo3(
        signature = (data, op=How::SUM, *, out=None, counts=None, stream=None, timeout=None),
        text_signature = "($self, data, op='sum', *, out=None, counts=None, stream=None, timeout=None)"
    )]
    fn prepare_reduce_scatter<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        op: How<'py>,
        out: Argument<'_, 'py>,
        counts: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let call = Call::combining(counts.map_or(ReduceScatter, |_| ReduceScatterv), data, op);
        self.prepare(data.py(), Call { out, sent: counts, stream, timeout, ..call })
    }

    /// As `allreduce`, but of the members up to and including this one.
    #[pyo3(
        signature = (data, op=How::SUM, *, out=None, stream=None, timeout=None),
        text_signature = "($self, data, op='sum', *, out=None, stream=None, timeout=None)"
    )]
    fn prepare_scan<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        op: How<'py>,
        out: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        self.prepare(data.py(), Call { out, stream, timeout, ..Call::combining(Scan, data, op) })
    }

    /// As `allreduce`, but of the members before this one. Rank 0's result is left alone.
    #[pyo3(
        signature = (data, op=How::SUM, *, out=None, stream=None, timeout=None),
        text_signature = "($self, data, op='sum', *, out=None, stream=None, timeout=None)"
    )]
    fn prepare_exclusive_scan<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        op: How<'py>,
        out: Argument<'_, 'py>,
        stream: Argument<'_, 'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Collective> {
        let call = Call::combining(ExclusiveScan, data, op);
        self.prepare(data.py(), Call { out, stream, timeout, ..call })
    }

    /// Gives the group of the members with this `colour`, in order of `key` and then of rank.
    ///
    /// Every member calls it. One whose colour is `None` gets no group.
    #[pyo3(signature = (colour, key=0, *, timeout=None))]
    fn _start_split(
        &self,
        colour: Option<i64>,
        key: i64,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let colour = colour.map(i64::cast_unsigned);
        let future =
            self.derive(async move |it, parent| it.split_async(&parent, colour, key).await);
        Request::lazy(&self.link, timeout, future)
    }

    /// Gives the group of the members on this host. Every member calls it.
    #[pyo3(signature = (*, timeout=None))]
    fn _start_split_by_host(&self, timeout: Option<Timeout>) -> PyResult<Request> {
        let future =
            self.derive(async |it, parent| it.split_by_host_async(&parent).await.map(Some));
        Request::lazy(&self.link, timeout, future)
    }

    /// Gives a group of the same members, whose collectives are apart from this one's. Every member calls it.
    #[pyo3(signature = (*, timeout=None))]
    fn _start_duplicate(&self, timeout: Option<Timeout>) -> PyResult<Request> {
        let future = self.derive(async |it, parent| it.duplicate_async(&parent).await.map(Some));
        Request::lazy(&self.link, timeout, future)
    }

    /// Gives the group of the members that are still alive, on which they agree. Each of them calls it.
    #[pyo3(signature = (*, timeout=None))]
    fn _start_shrink(&self, timeout: Option<Timeout>) -> PyResult<Request> {
        let future = self.derive(async |it, parent| it.shrink_async(&parent).await.map(Some));
        Request::lazy(&self.link, timeout, future)
    }

    /// Gives the group of these ranks, in this order. Only they call it, and it does not wait.
    fn subgroup(&self, ranks: &Bound<'_, PyAny>) -> PyResult<Self> {
        let list = ranks.try_iter()?.map(|rank| rank_of(rank?.extract()?));
        let list = list.collect::<PyResult<Vec<_>>>()?;
        let group = enter(ranks.py(), &self.link, 0, |core| core.subgroup(&self.group, &list))?;
        Ok(Self { group, link: self.link.clone() })
    }

    /// Counts a call whose arguments were refused, so that the other members do not wait for it.
    fn _refuse(&self) {
        let _forked = self.link.worker().with(|core| core.refuse_collective(&self.group));
    }

    /// Closes the group from its next collective on, and tells the other members.
    fn _leave(&self) {
        let _forked = self.link.worker().with(|core| core.leave_group(&self.group));
    }

    /// Calls a `prepare_` method, and starts what that gives.
    #[staticmethod]
    #[pyo3(signature = (prepare, is_blocking, /, *arguments, **keywords))]
    fn _begin(
        prepare: &Bound<'_, PyAny>,
        is_blocking: bool,
        arguments: &Bound<'_, PyTuple>,
        keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Request> {
        let group = arguments.get_item(0)?.cast_into::<Self>()?;
        let prepared = prepare.call(arguments, keywords).inspect_err(|_| group.get()._refuse())?;
        prepared.cast::<Collective>()?.get()._start(prepare.py(), is_blocking)
    }

    fn __repr__(&self) -> String {
        format!("<byway.Group: rank {} of {}>", self.rank(), self.size())
    }
}
