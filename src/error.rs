//! Why an endpoint could not start. What goes wrong later is an [`Error`], into which these convert.

use crate::{Error, LayoutError, TransportError};

/// Why a setting was refused, and what would be valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingError(pub(crate) String);

impl SettingError {
    pub(crate) fn invalid(text: &str, expected: impl std::fmt::Display) -> Self {
        Self(format!("`{}` is not {expected}", text.escape_debug()))
    }
}

/// Why an endpoint could not be opened, a service reached, or a job joined.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// A `BYWAY_*` variable is unknown, or has a bad value.
    #[error("{name}: {cause}")]
    #[non_exhaustive]
    Setting {
        /// The variable.
        name: String,
        /// What is wrong, and the valid choices.
        cause: SettingError,
    },
    /// A transport that was asked for cannot be used.
    #[error("cannot use {name}: {cause}")]
    #[non_exhaustive]
    Transport {
        /// The transport, as in `BYWAY_BTL`.
        name: String,
        /// Why not, and the remedy.
        cause: TransportError,
    },
    /// No endpoint answered at a `host:port`.
    #[error("cannot reach {service}: {cause}")]
    #[non_exhaustive]
    Service {
        /// What was asked for.
        service: String,
        /// Why not.
        cause: String,
    },
    /// The ranks of a job could not meet.
    #[error("cannot join the job: {0}")]
    Join(String),
    /// The endpoint itself failed.
    #[error(transparent)]
    Endpoint(#[from] Error),
}

impl From<LayoutError> for StartError {
    fn from(error: LayoutError) -> Self {
        Self::Endpoint(error.into())
    }
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Endpoint(error) => error,
            other => Self::Start(other.to_string().into()),
        }
    }
}

impl From<SettingError> for Error {
    fn from(error: SettingError) -> Self {
        Self::Start(error.0.into())
    }
}
