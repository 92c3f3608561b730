//! Reading a [`Config`] from the environment.
//!
//! Every `BYWAY_*` name must be known, since a misspelt one would otherwise do nothing, silently.

use std::ffi::OsStr;

use super::variables::{JOB_VARIABLES, VARIABLES};
use super::{Config, SettingError};
use crate::{LogLevel, StartError};

const PREFIX: &str = "BYWAY_";

impl Config {
    /// The defaults, as changed by the `BYWAY_*` variables. A blank variable counts as unset.
    ///
    /// # Errors
    ///
    /// [`StartError::Setting`], if a `BYWAY_*` name is unknown or a value is bad.
    pub fn from_env() -> Result<Self, StartError> {
        Self::default().with_env()
    }

    /// These settings, as changed by the `BYWAY_*` variables. It fails as [`from_env`](Self::from_env) does.
    pub fn with_env(self) -> Result<Self, StartError> {
        self.with_pairs(std::env::vars_os())
    }

    /// Changes a setting by the name and the text of its variable, as in `set("BYWAY_BTL", "sm,tcp")`.
    /// Blank text changes nothing.
    ///
    /// # Errors
    ///
    /// [`StartError::Setting`], if the name is unknown or the value is bad.
    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> Result<(), StartError> {
        let variable = VARIABLES.iter().find(|variable| variable.name == name);
        let value = value.as_ref();
        match (variable, value.to_str().map(str::trim)) {
            (_, Some("")) => Ok(()),
            (Some(variable), Some(text)) => (variable.set)(self, text),
            (Some(_), None) => Err(SettingError::invalid(&value.to_string_lossy(), "UTF-8 text")),
            (None, _) if JOB_VARIABLES.contains(&name) => {
                Err(SettingError("it can be set only in the environment".into()))
            }
            (None, _) => Err(unknown(name)),
        }
        .map_err(|cause| StartError::Setting { name: name.into(), cause })
    }

    /// Each setting's variable and its value here, which is `None` where the choice is left to
    /// Byway. A secret is only said to be set.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, Option<String>)> {
        VARIABLES.iter().map(|variable| (variable.name, (variable.show)(self)))
    }

    /// The level in force. A user can turn diagnostics on in any program, even one that reads no
    /// other variable.
    pub(crate) fn log_level(&self) -> Result<Option<LogLevel>, StartError> {
        let asked = std::env::var_os("BYWAY_LOG").filter(|_| self.log.is_none());
        let asked = Self::from_pairs(asked.map(|level| ("BYWAY_LOG".into(), level)))?;
        Ok(self.log.or(asked.log))
    }

    fn from_pairs<S: AsRef<OsStr>>(
        pairs: impl IntoIterator<Item = (S, S)>,
    ) -> Result<Self, StartError> {
        Self::default().with_pairs(pairs)
    }

    fn with_pairs<S: AsRef<OsStr>>(
        mut self,
        pairs: impl IntoIterator<Item = (S, S)>,
    ) -> Result<Self, StartError> {
        for (name, value) in pairs {
            let name = name.as_ref().to_string_lossy();
            if name.starts_with(PREFIX) && !JOB_VARIABLES.contains(&&*name) {
                self.set(&name, value)?;
            }
        }
        Ok(self)
    }
}

/// The value is left out: under a misspelt name it may be a secret.
fn unknown(name: &str) -> SettingError {
    let names: Vec<_> =
        VARIABLES.iter().map(|variable| variable.name).chain(JOB_VARIABLES).collect();
    let typed = name.to_ascii_uppercase();
    let guess = names
        .iter()
        .map(|known| (strsim::damerau_levenshtein(&typed, known), known))
        .min()
        .filter(|&(edits, _)| edits <= 2)
        .map_or(String::new(), |(_, known)| format!(" (did you mean {known}?)"));
    SettingError(format!("no such setting{guess}; choose from: {}", names.join(", ")))
}

#[cfg(test)]
mod tests;
