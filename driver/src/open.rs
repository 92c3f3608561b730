//! From a port's name to its driver.

use crate::e1000e::E1000e;
use crate::host::Nic;
use crate::vfio::Vfio;
use crate::virtio::Virtio;
use crate::xdp::Xdp;
use crate::{Error, Model, Options, Port, Result};

/// Opens `vfio/ADDRESS`, a bare PCI address, or `xdp/INTERFACE`.
///
/// # Errors
/// [`Error::Invalid`] for any other name or a bad option, and [`Error::Unusable`] if the host is
/// not set up for the port.
pub fn open(name: &str, options: &Options) -> Result<Box<dyn Port>> {
    options.check()?;
    let address = match name.split_once('/') {
        Some(("xdp", interface)) => return Ok(Box::new(Xdp::open(interface, options)?)),
        Some(("vfio", address)) => address.parse()?,
        _ => name.parse().map_err(|_| {
            Error::Invalid(format!("{name:?} is not a port such as vfio/0000:00:05.0 or xdp/eth1"))
        })?,
    };
    // First, so that nobody is told to bind a device that would be of no use.
    let model = Nic::at(address)?.model()?;
    let function = Vfio::open(address)?;
    Ok(match model {
        Model::Virtio => Box::new(Virtio::open(function, options)?),
        Model::E1000e => Box::new(E1000e::open(function, options)?),
    })
}
