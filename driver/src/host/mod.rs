//! This host's PCI NICs as sysfs shows them, and handing them to VFIO and back.
//!
//! Looking at a NIC never opens it, so it disturbs no program that drives one.

pub(crate) mod address;
mod binding;
mod duty;
mod neighbours;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use virtio_bindings::virtio_config::VIRTIO_F_ACCESS_PLATFORM;

pub use self::binding::Bind;
pub use self::neighbours::Neighbours;
use crate::error::During;
#[doc(inline)]
pub use crate::pci::Address;
use crate::vfio::diagnosis::{self, linked_name};
pub use crate::xdp::connectx::keeps_roce_port;
use crate::{Error, Model, Result};

const NETWORK_CLASS: u32 = 0x02;

/// A PCI network controller, as it was when it was looked up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Nic {
    /// Where it is.
    pub address: Address,
    /// Its vendor and device ids.
    pub ids: (u16, u16),
    /// The kernel's interfaces on it, in this network namespace.
    pub interfaces: Vec<String>,
    /// The kernel driver that has it.
    pub driver: Option<String>,
    /// Its IOMMU group, if it is behind an IOMMU.
    pub iommu_group: Option<u32>,
}

/// Every PCI NIC, in the order of their addresses.
pub fn nics() -> Result<Vec<Nic>> {
    let devices = match fs::read_dir("/sys/bus/pci/devices") {
        // Some virtual machines have no PCI bus.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        devices => devices.during("list the PCI devices")?,
    };
    let addresses = devices.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
    let mut nics: Vec<_> = addresses.filter_map(|address| Nic::at(address).ok()).collect();
    nics.sort_by_key(|nic| nic.address);
    Ok(nics)
}

impl Nic {
    /// The NIC at a PCI address.
    pub fn at(address: Address) -> Result<Self> {
        let folder = address.sysfs();
        let missing = |cause| Error::unusable(address, cause, "see `byway nic list`");
        let number = |file| {
            let text = fs::read_to_string(folder.join(file)).unwrap_or_default();
            let number = u32::from_str_radix(text.trim().trim_start_matches("0x"), 16);
            number.map_err(|_| missing("there is no such device"))
        };
        if number("class")? >> 16 != NETWORK_CLASS {
            return Err(missing("it is not a NIC"));
        }
        Ok(Self {
            address,
            ids: (number("vendor")? as u16, number("device")? as u16),
            interfaces: names_in(&kernel_device(address).join("net")),
            driver: linked_name(&folder.join("driver")),
            iommu_group: linked_name(&folder.join("iommu_group")).and_then(|it| it.parse().ok()),
        })
    }

    /// The NIC with this PCI address or interface, or which had that interface until it was bound.
    pub fn find(name: &str) -> Result<Self> {
        if let Ok(address) = name.parse() {
            return Self::at(address);
        }
        let current = nics()?.into_iter().find(|nic| nic.interfaces.iter().any(|it| it == name));
        let former = || Self::at(binding::former_owner(name)?).ok();
        current.or_else(former).ok_or_else(|| {
            Error::unusable(name, "no PCI NIC has this address or name", "see `byway nic list`")
        })
    }

    /// Which of Byway's drivers is for it. With none, the error says what to do instead.
    pub fn model(&self) -> Result<Model> {
        Model::of(self.ids).ok_or_else(|| {
            let (vendor, device) = self.ids;
            let cause = format!("Byway has no driver for device {vendor:04x}:{device:04x}");
            let remedy = match self.interfaces.first() {
                Some(interface) => format!("use it through the kernel's, as xdp/{interface}"),
                None => {
                    "give it to the kernel's with `byway nic unbind`, and use xdp/INTERFACE".into()
                }
            };
            Error::unusable(self.address, cause, remedy)
        })
    }

    /// Gives the first thing that keeps this user from driving it through VFIO.
    pub fn check(&self) -> Result<()> {
        self.model()?;
        let group = self.group()?;
        if self.evades_iommu() {
            let remedy = "have the hypervisor set iommu_platform=on for it";
            return Err(Error::unusable(self.address, "its DMA goes round the IOMMU", remedy));
        }
        diagnosis::check_bound(self.address)?;
        if !diagnosis::companions(self.address).is_empty() {
            return Err(diagnosis::shared_group(self.address));
        }
        access(group_node(group), Access::READ_OK | Access::WRITE_OK)
            .map_err(|_| diagnosis::not_granted(self.address, group))
    }

    fn group(&self) -> Result<u32> {
        self.iommu_group.ok_or_else(|| diagnosis::no_iommu(self.address))
    }

    /// Known only while the kernel drives a virtio device, when it shows a digit per feature.
    fn evades_iommu(&self) -> bool {
        let features = fs::read(kernel_device(self.address).join("features")).unwrap_or_default();
        features.get(VIRTIO_F_ACCESS_PLATFORM as usize) == Some(&b'0')
    }
}

/// The folder of the device that the kernel's network driver has: for virtio, a child of the PCI one.
fn kernel_device(address: Address) -> PathBuf {
    let folder = address.sysfs();
    let child = names_in(&folder).into_iter().find(|name| name.starts_with("virtio"));
    folder.join(child.unwrap_or_default())
}

fn group_node(group: u32) -> PathBuf {
    format!("/dev/vfio/{group}").into()
}

/// A folder's entries in order, or none if it is not there.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.map(|it| it.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}
