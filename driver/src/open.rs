//! From a port's name to its driver.

use crate::e1000e::E1000e;
use crate::host::Nic;
use crate::vfio::Vfio;
use crate::virtio::pci::Pci;
use crate::virtio::vhost::{Role, Vhost};
use crate::xdp::Xdp;
use crate::{Error, Model, Options, Port, Result};

/// Opens `vfio/ADDRESS`, a bare PCI address, `xdp/INTERFACE`, `vhost/SOCKET` or
/// `vhost-server/SOCKET`.
///
/// # Errors
/// [`Error::Invalid`] for any other name or a bad option, and [`Error::Unusable`] if the host is
/// not set up for the port.
pub fn open(name: &str, options: &Options) -> Result<Box<dyn Port>> {
    options.check()?;
    let (kind, rest) = name.trim().split_once('/').unwrap_or_default();
    let address = match &*kind.to_ascii_lowercase() {
        "xdp" => return Ok(Box::new(Xdp::open(rest, options)?)),
        "vhost" => return Ok(Box::new(Vhost::open(rest, Role::Client, options)?)),
        "vhost-server" => return Ok(Box::new(Vhost::open(rest, Role::Server, options)?)),
        "vfio" => rest.parse()?,
        _ => name.parse().map_err(|_| {
            let examples = "vfio/0000:00:05.0, xdp/eth1 or vhost//run/switch.sock";
            Error::Invalid(format!("{name:?} is not a port such as {examples}"))
        })?,
    };
    // First, so that nobody is told to bind a device that would be of no use.
    let model = Nic::at(address)?.model()?;
    let function = Vfio::open(address)?;
    Ok(match model {
        Model::Virtio => Box::new(Pci::open(function, options)?),
        Model::E1000e => Box::new(E1000e::open(function, options)?),
    })
}
