//! An endpoint's keyword options. Each is a `BYWAY_*` variable in lower case, without the prefix.

use byway::{Config, StartError};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::error::{misuse, translate_start};

/// The environment's settings, as changed by the options.
pub fn configure(options: Option<&Bound<'_, PyDict>>) -> PyResult<Config> {
    let mut config = Config::from_env().map_err(|error| translate_start(&error))?;
    for (name, value) in options.into_iter().flatten() {
        let name = name.to_string();
        let variable = format!("BYWAY_{}", name.to_uppercase());
        if name != "secret" && !config.variables().any(|(known, _)| known == variable) {
            let names = config.variables().map(|(known, _)| known["BYWAY_".len()..].to_lowercase());
            let names = Vec::from_iter(names).join(", ");
            let message = format!("there is no option `{name}`; choose from: secret, {names}");
            return Err(PyTypeError::new_err(message));
        }
        if value.is_none() {
        } else if name == "secret" {
            config.secret =
                Some(byway::secret_from_text(value.extract::<&str>()?).map_err(misuse)?);
        } else {
            config.set(&variable, text_of(&value)?).map_err(|error| match error {
                StartError::Setting { cause, .. } => misuse(format!("{name}: {cause}")),
                other => translate_start(&other),
            })?;
        }
    }
    Ok(config)
}

/// A value as its variable would spell it.
fn text_of(value: &Bound<'_, PyAny>) -> PyResult<String> {
    if !value.is_instance_of::<PyList>() && !value.is_instance_of::<PyTuple>() {
        return Ok(value.str()?.to_string());
    }
    let items = value.try_iter()?.map(|item| Ok(item?.str()?.to_string()));
    Ok(items.collect::<PyResult<Vec<_>>>()?.join(","))
}
