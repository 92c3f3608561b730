//! The package's exceptions, which `_errors.py` defines.

use byway::{Error, StartError};
use pyo3::prelude::*;

/// The exception class of this name, with a message.
pub fn exception(class: &str, message: impl ToString) -> PyErr {
    Python::attach(|py| {
        let class = py.import("byway._errors")?.getattr(class)?;
        class.call1((message.to_string(),)).map(PyErr::from_value)
    })
    .unwrap_or_else(|failure| failure)
}

/// The arguments do not fit together.
pub fn misuse(message: impl ToString) -> PyErr {
    exception("UsageError", message)
}

/// An index or a range falls outside.
pub fn out_of_range(message: impl ToString) -> PyErr {
    exception("RangeError", message)
}

/// The elements are not of a type that will do.
pub fn wrong_dtype(message: impl ToString) -> PyErr {
    exception("DTypeError", message)
}

/// The exception for an error, without the attributes that only an endpoint can give it.
pub fn translate(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let class = match &error {
        Error::Unreachable { .. } => "UnreachableError",
        _ if error.gone_peer().is_some() => "PeerLostError",
        Error::TimedOut => "TimeoutError",
        Error::Cancelled | Error::Aborted => "CancelledError",
        Error::InDoubt(_) | Error::Uncertain(_) => "InDoubtError",
        Error::Truncated { .. } => "TruncatedError",
        Error::Withdrawn(_) => "WithdrawnError",
        Error::Closed => "ClosedError",
        Error::Forked => "ForkedError",
        Error::Backlog(_) => "BacklogError",
        Error::OutsideWindow { .. } | Error::BadPage { .. } | Error::UnknownRank { .. } => {
            "RangeError"
        }
        Error::Forbidden(_) | Error::Revoked(_) | Error::BadKey(_) => "AccessError",
        Error::Misaligned { .. }
        | Error::LengthMismatch { .. }
        | Error::RepeatedPage { .. }
        | Error::Layout(_)
        | Error::Misuse(_)
        | Error::Address(_) => "UsageError",
        Error::System(_) | Error::Start(_) => "ResourceError",
        _ => "Error",
    };
    exception(class, error)
}

/// The exception for an endpoint that could not open, or could not meet others.
pub fn translate_start(error: &StartError) -> PyErr {
    match error {
        StartError::Endpoint(error) => translate(error.clone()),
        StartError::Setting { .. } => misuse(error),
        StartError::Service { .. } | StartError::Join(_) => exception("UnreachableError", error),
        _ => exception("ResourceError", error),
    }
}
