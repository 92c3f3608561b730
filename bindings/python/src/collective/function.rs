//! Reductions by a Python function.
//!
//! The engine never runs Python code, so each such collective has a thread that asks the engine for
//! combinations. The function sees only copies, so it may keep them, and the collective may end while it runs.
//! The thread's loop is in `_reductions.py`: Python ends threads when it exits, which no Rust frame would survive.

use std::sync::Arc;

use byway_pml::OpId;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::dtype::DType;
use crate::link::{Core, Link};
use crate::request::Cause;

/// What starts a thread that makes [`Combinations`] with a user's function.
pub struct Function(Py<PyAny>);

impl Function {
    /// Adapts a function of two arrays like `data`.
    pub fn new(
        function: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        dtype: DType,
    ) -> PyResult<Self> {
        let server = data.py().import("byway._reductions")?.getattr("server")?;
        let format = dtype.format().map(|it| it.to_string_lossy());
        Ok(Self(server.call1((function, data, format))?.unbind()))
    }

    /// Makes a collective's combinations until that is over. An exception cancels it, and is its cause.
    pub fn serve(&self, py: Python<'_>, link: &Arc<Link>, id: OpId) -> PyResult<Cause> {
        let cause = Cause::default();
        self.0.call1(py, (Combinations { link: link.clone(), id, cause: cause.clone() },))?;
        Ok(cause)
    }
}

/// The combinations that one run of a collective needs.
#[pyclass(frozen, name = "_Combinations", module = "byway._native")]
pub struct Combinations {
    link: Arc<Link>,
    id: OpId,
    cause: Cause,
}

#[pymethods]
impl Combinations {
    /// Waits for the next one, and gives copies of its operands, or `None` once the collective is over.
    fn next<'py>(&self, py: Python<'py>) -> Option<[Bound<'py, PyByteArray>; 2]> {
        let found = py.detach(|| self.link.worker().wait(|core| operands(core, self.id)));
        Some(found.ok()??.map(|it| PyByteArray::new(py, &it)))
    }

    /// Gives the engine that one's result, unless it has stopped waiting for it.
    fn finish(&self, result: &Bound<'_, PyByteArray>) {
        let (py, result) = (result.py(), result.to_vec());
        let finish = |core: &mut Core| match core.next_combination(self.id) {
            Some(next) if next.len == result.len() => {
                // SAFETY: as in `operands`, and the lengths agree.
                unsafe { next.to.copy_from_nonoverlapping(result.as_ptr(), next.len) };
                core.finish_combination(self.id);
            }
            _ => core.cancel(self.id),
        };
        let _forked = py.detach(|| self.link.worker().with(finish));
    }

    /// Cancels the collective because of an exception.
    fn fail(&self, exception: Bound<'_, PyAny>) {
        let _not_the_first = self.cause.set(PyErr::from_value(exception));
        let _forked = self.link.worker().with(|core| core.cancel(self.id));
    }
}

/// Copies of the next combination's operands, or `Some(None)` once the collective is over.
fn operands(core: &mut Core, id: OpId) -> Option<Option<[Vec<u8>; 2]>> {
    let Some(next) = core.next_combination(id) else {
        return (!core.is_pending(id)).then_some(None);
    };
    // SAFETY: the engine keeps the memory of a combination that it hands out, while this thread is inside it.
    let copy = |from| unsafe { std::slice::from_raw_parts(from, next.len) }.to_vec();
    Some(Some([next.left, next.right].map(copy)))
}
