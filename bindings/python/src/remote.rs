//! Peers' windows, and one-sided access to them.

use std::sync::Arc;

use byway::{Number, Op};
use byway_btl::Convertor;
use byway_pml::{Access, Action, Loan, Reduction};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::Array;
use crate::dtype::DType;
use crate::error::{misuse, translate, wrong_dtype};
use crate::handle::Handle;
use crate::layout::Layout;
use crate::link::{Link, Peer};
use crate::number::{op_named, with_number};
use crate::pages::{Part, RemotePages};
use crate::request::{Deadline, Finish, Request, Timeout, Value, keeping};
use crate::view::{DAMAGED, Shape, View, unlabel};

/// The part of a peer's window that a key opens. Indexing gives a view of part of it, as in NumPy.
///
/// An access covers the whole view, or with `offset`, as many bytes as its array has from that byte on.
#[pyclass(frozen, mapping, module = "byway")]
pub struct RemoteWindow {
    pub handle: Arc<Handle<byway::RemoteWindow>>,
    pub view: View,
    owner: byway::Peer,
}

impl RemoteWindow {
    pub fn attach(
        py: Python<'_>,
        link: &Arc<Link>,
        key: &[u8],
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (key, label) = unlabel(key).map_err(translate)?;
        let (key, ours) = (key.to_vec(), link.clone());
        Request::eager(py, link, timeout, async move {
            let remote = ours.endpoint.attach_async(&key).await?;
            let layout =
                label.map_or_else(|| Layout::contiguous(DType::BYTE, &[remote.size()]), Ok)?;
            if layout.extent() != Some(remote.size()) {
                return Err(DAMAGED);
            }
            let (owner, view) = (remote.owner(), View::whole(layout));
            let window = Self { handle: Handle::new(&ours, remote), view, owner };
            let value: Value =
                Arc::new(move |py, _| window.with(window.view.clone()).into_py_any(py));
            Ok(value)
        })
    }

    fn with(&self, view: View) -> Self {
        Self { handle: self.handle.clone(), view, owner: self.owner }
    }

    /// Starts a put or a get.
    fn move_array(
        &self,
        py: Python<'_>,
        (array, action): (Array, fn(Convertor) -> Action),
        offset: Option<isize>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        array.layout().dtype.check_matches(self.view.layout.dtype)?;
        let (action, cost, gpu) = (action(array.convertor()), array.cost(), array.gpu());
        Ok(self.access(py, (action, cost, keeping(array.keep(py))), offset, timeout)?.on(gpu))
    }

    /// Starts an access, which takes as long as copying `cost` bytes. `finish` must own the buffers of its action.
    fn access(
        &self,
        py: Python<'_>,
        (action, cost, finish): (Action, usize, Finish),
        offset: Option<isize>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (len, deadline) = (action.local().remaining(), Deadline::after(timeout));
        let (remote, (offset, layout)) = (self.handle.get()?, self.view.place(offset, len)?);
        let window = remote.id_at(self.handle.link.worker()).map_err(translate)?;
        let access = Access::new(window, (offset, &layout).into(), action);
        // SAFETY: the request keeps `finish`.
        Request::start(py, (&self.handle.link, deadline), (cost, finish), move |core| unsafe {
            core.access(access, deadline.loan(Loan::Firm))
        })
    }

    fn fetch<T: Number + for<'py> IntoPyObject<'py>>(
        &self,
        py: Python<'_>,
        (op, operand): (Op<T>, T),
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        if self.view.layout.len() != size_of::<T>() {
            return Err(misuse("an atomic is on one element, as in `remote[3].fetch_op(1)`"));
        }
        let mut numbers = vec![operand; 2];
        let [operands, old] = [0, 1].map(|at| {
            Convertor::contiguous(numbers.as_mut_ptr().wrapping_add(at).cast(), size_of::<T>())
        });
        let reduction = Reduction::of(op).map_err(translate)?;
        let finish = Box::new(move |_| -> Value {
            let old = numbers[1];
            Arc::new(move |py, _| old.into_py_any(py))
        });
        self.access(
            py,
            (Action::Accumulate { reduction, operands, old: Some(old) }, 0, finish),
            None,
            timeout,
        )
    }
}

#[pymethods]
impl RemoteWindow {
    /// The peer whose memory it is.
    #[getter]
    fn owner(&self) -> Peer {
        self.handle.link.peer(self.owner)
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.view.shape(py)
    }

    /// The name of the elements' type. It is uint8 if the key did not say.
    #[getter]
    fn dtype(&self) -> String {
        self.view.layout.dtype.to_string()
    }

    /// The bytes in all the elements.
    #[getter]
    fn nbytes(&self) -> usize {
        self.view.layout.len()
    }

    fn __getitem__(&self, index: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(self.with(self.view.index(index)?))
    }

    /// The same bytes as other elements, or in another shape.
    #[pyo3(signature = (dtype=None, shape=None))]
    fn view(&self, dtype: Option<DType>, shape: Option<Shape>) -> PyResult<Self> {
        Ok(self.with(self.view.view(dtype, shape)?))
    }

    /// Divides it into pages: one for each index along `axis`, which is 0 unless given, or of `size` bytes.
    #[pyo3(signature = (axis=None, *, size=None))]
    fn pages(&self, axis: Option<isize>, size: Option<usize>) -> PyResult<RemotePages> {
        Part::new(&self.handle, &self.view, axis, size).map(RemotePages::of)
    }

    /// Writes an array to the window. It is over when the array may be changed, and visible after a flush.
    #[pyo3(signature = (data, *, offset=None, stream=None, timeout=None))]
    fn start_put(
        &self,
        data: &Bound<'_, PyAny>,
        offset: Option<isize>,
        stream: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        self.move_array(data.py(), (Array::source(data, stream)?, Action::Put), offset, timeout)
    }

    /// Fills an array from the window.
    #[pyo3(signature = (buffer, *, offset=None, stream=None, timeout=None))]
    fn start_get(
        &self,
        buffer: &Bound<'_, PyAny>,
        offset: Option<isize>,
        stream: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        self.move_array(buffer.py(), (Array::target(buffer, stream)?, Action::Get), offset, timeout)
    }

    /// Combines an array into the window, atomically for each element. `old` gets what those held before.
    ///
    /// `op` is "sum", "product", "min", "max", "replace", "read", or for integers, "and", "or" or "xor".
    #[pyo3(signature = (data, op="sum", *, old=None, offset=None, timeout=None))]
    fn start_accumulate(
        &self,
        data: &Bound<'_, PyAny>,
        op: &str,
        old: Option<&Bound<'_, PyAny>>,
        offset: Option<isize>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let py = data.py();
        let keep = |array, is_filled| {
            Array::on_host(array, is_filled, "an accumulate").map(|array| array.keep(py))
        };
        let (data, kept_old) = (keep(data, false)?, old.map(|old| keep(old, true)).transpose()?);
        let theirs = self.view.layout.dtype;
        if let Some(ours) =
            kept_old.iter().chain([&data]).map(|it| it.layout().dtype).find(|&it| it != theirs)
        {
            return Err(wrong_dtype(format!("the array holds {ours}, and the window {theirs}")));
        }
        let reduction = with_number!(with halves theirs, T => Reduction::of(op_named::<T>(op)?).map_err(translate))?;
        let (operands, old) = (data.convertor(), kept_old.as_ref().map(|old| old.convertor()));
        self.access(
            py,
            (
                Action::Accumulate { reduction, operands, old },
                data.cost(),
                keeping((data, kept_old)),
            ),
            offset,
            timeout,
        )
    }

    /// Combines a number into a view of one element, atomically, and gives what that held before.
    #[pyo3(signature = (value, op="sum", *, timeout=None))]
    fn start_fetch_op(
        &self,
        value: &Bound<'_, PyAny>,
        op: &str,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        with_number!(self.view.layout.dtype, T => {
            self.fetch(value.py(), (op_named(op)?, value.extract::<T>()?), timeout)
        })
    }

    /// Replaces a view of one element if that has the bits of `expected`, and gives what it held before.
    #[pyo3(signature = (expected, new, *, timeout=None))]
    fn start_compare_swap(
        &self,
        expected: &Bound<'_, PyAny>,
        new: &Bound<'_, PyAny>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        with_number!(self.view.layout.dtype, T => {
            self.fetch(new.py(), (Op::ReplaceIf(expected.extract::<T>()?), new.extract()?), timeout)
        })
    }

    /// Waits until every earlier access to the owner's windows is complete there.
    #[pyo3(signature = (*, timeout=None))]
    fn start_flush(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Request> {
        Request::plain(py, &self.handle.link, timeout, |core| core.flush(self.owner))
    }

    /// Lets go of the whole window, without blocking. What has been started runs on.
    fn close(&self) -> PyResult<()> {
        self.handle.close().map(|_| self.handle.release())
    }

    fn __repr__(&self) -> String {
        format!("<byway.RemoteWindow of {} at {}>", self.view.describe(), self.owner)
    }
}
