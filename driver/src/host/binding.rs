//! Moving a NIC between its kernel driver and vfio-pci.
//!
//! Whatever can be checked is checked before the NIC leaves its driver, since an interface's
//! settings go with it. After a later failure, the NIC is returned to the driver that it had.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{chown, symlink};
use std::path::{Path, PathBuf};

use super::{Nic, duty, group_node};
use crate::error::During;
use crate::pci::Address;
use crate::vfio::diagnosis::{self, linked_name};
use crate::{Error, Result};

const VFIO_PCI: &str = "vfio-pci";
/// Has a link, named for each interface that was taken from the kernel, to its NIC.
const FORMER_NAMES: &str = "/run/byway/nics";

/// How to hand a NIC to VFIO.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Bind {
    /// Take it even if the kernel is using it.
    pub force: bool,
    /// The id of a user who may then drive it, and the rest of its IOMMU group.
    pub user: Option<u32>,
}

impl Nic {
    /// Hands it to vfio-pci, unless that has it already, and returns it as it is then.
    pub fn bind(&self, Bind { force, user }: Bind) -> Result<Self> {
        let node = group_node(self.group()?);
        if !force && let Some(duty) = duty::of(self)? {
            let remedy = "pass --force if the host can do without it";
            return Err(Error::unusable(self.address, duty, remedy));
        }
        if !Path::new("/sys/bus/pci/drivers").join(VFIO_PCI).exists() {
            let remedy = "run `modprobe vfio-pci`";
            return Err(Error::unusable(self.address, "vfio-pci is not loaded", remedy));
        }
        let grant = || user.map_or(Ok(()), |user| chown(&node, Some(user), None));
        if self.is_bound() {
            grant().map_err(|cause| self.failure("grant it", cause))?;
        } else {
            self.or_restore(|| {
                self.reprobe(VFIO_PCI).map_err(|cause| self.failure("bind it", cause))?;
                if !Self::at(self.address)?.is_bound() {
                    return Err(self.failure("bind it", io::Error::other("vfio-pci refused")));
                }
                grant().map_err(|cause| self.failure("grant it", cause))
            })?;
            self.remember_names();
        }
        Self::at(self.address)
    }

    /// Gives it to the kernel's own driver, if one is loaded, and returns it as it is then.
    pub fn unbind(&self) -> Result<Self> {
        if self.is_bound() {
            // The kernel would make us wait, beyond interrupting, until the program let go.
            let group = File::open(group_node(self.group()?));
            if group.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
                return Err(diagnosis::in_use(self.address));
            }
        }
        if self.is_bound() || self.driver.is_none() {
            self.or_restore(|| self.reprobe("").map_err(|cause| self.failure("unbind it", cause)))?;
        }
        Self::at(self.address)
    }

    fn is_bound(&self) -> bool {
        self.driver.as_deref() == Some(VFIO_PCI)
    }

    /// Takes it from its driver, and offers it to `wanted`, or to any if that is empty.
    fn reprobe(&self, wanted: &str) -> io::Result<()> {
        self.set_override(wanted)?;
        self.detach()?;
        self.write_address("/sys/bus/pci/drivers_probe".into())
    }

    /// Makes a change, and if that fails puts back the driver and the override that were there.
    fn or_restore(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = self.driver_override()?;
        change().inspect_err(|_| {
            if let Err(error) = self.restore(&before) {
                tracing::warn!(%error, "cannot put {} back as it was", self.address);
            }
        })
    }

    fn restore(&self, driver_override: &str) -> io::Result<()> {
        self.set_override(driver_override)?;
        if linked_name(&self.address.sysfs().join("driver")) == self.driver {
            return Ok(());
        }
        self.detach()?;
        let Some(driver) = &self.driver else { return Ok(()) };
        self.write_address(format!("/sys/bus/pci/drivers/{driver}/bind").into())
    }

    fn driver_override(&self) -> Result<String> {
        let text = fs::read_to_string(self.address.sysfs().join("driver_override"));
        Ok(text.during("read a NIC's driver_override")?.trim().replace("(null)", ""))
    }

    fn set_override(&self, driver: &str) -> io::Result<()> {
        fs::write(self.address.sysfs().join("driver_override"), format!("{driver}\n"))
    }

    fn detach(&self) -> io::Result<()> {
        let driver = self.address.sysfs().join("driver");
        if driver.exists() { self.write_address(driver.join("unbind")) } else { Ok(()) }
    }

    fn write_address(&self, file: PathBuf) -> io::Result<()> {
        fs::write(file, self.address.to_string())
    }

    fn failure(&self, action: &str, cause: io::Error) -> Error {
        let remedy = match cause.kind() {
            ErrorKind::PermissionDenied => "run this as root",
            ErrorKind::ReadOnlyFilesystem => "run this outside any container",
            _ => "the kernel's log may say more",
        };
        Error::unusable(self.address, format!("cannot {action}: {cause}"), remedy)
    }

    /// Lets the NIC still be called by its interface. Its address works anyway, so this may fail.
    fn remember_names(&self) {
        for interface in &self.interfaces {
            let link = Path::new(FORMER_NAMES).join(interface);
            let _ = fs::remove_file(&link);
            let _ =
                fs::create_dir_all(FORMER_NAMES).and_then(|()| symlink(self.address.sysfs(), link));
        }
    }
}

/// The NIC that had this interface when it was last bound.
pub fn former_owner(interface: &str) -> Option<Address> {
    if interface.contains('/') {
        return None;
    }
    linked_name(&Path::new(FORMER_NAMES).join(interface))?.parse().ok()
}
