//! Addresses, as values that can be compared, printed and pickled.

use std::hash::{Hash, Hasher};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyString, PyType};

use crate::error::{misuse, translate};

/// What a peer needs in order to connect. It holds the endpoint's secret.
///
/// `bytes(address)` and `str(address)` give forms that `Address(...)` reads. It can also be pickled.
#[pyclass(frozen, eq, hash, module = "byway")]
#[derive(PartialEq)]
pub struct Address(pub byway::Address);

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bytes().hash(state);
    }
}

#[pymethods]
impl Address {
    #[new]
    pub fn new(form: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(address) = form.cast::<Self>() {
            return Ok(Self(address.get().0));
        }
        let bytes = if form.is_instance_of::<PyString>() {
            let decoded = form.py().get_type::<PyBytes>().call_method1("fromhex", (form,));
            decoded.map_err(|_| {
                misuse("the text is not that of an Address; for a host:port, use connect")
            })?
        } else {
            form.clone()
        };
        byway::Address::from_bytes(&bytes.extract::<PyBackedBytes>()?).map(Self).map_err(translate)
    }

    /// Each `host:port` at which the endpoint listens for other hosts.
    #[getter]
    fn candidates(&self) -> Vec<String> {
        self.0.candidates().map(|socket| socket.to_string()).collect()
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.to_bytes().into()
    }

    fn __str__(&self) -> String {
        self.0.to_bytes().map(|byte| format!("{byte:02x}")).concat()
    }

    fn __repr__(&self) -> String {
        format!("<byway.{:?}>", self.0)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u8>,)) {
        (py.get_type::<Self>(), (self.__bytes__(),))
    }
}
