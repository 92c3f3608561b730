//! NVIDIA's ConnectX cards, which keep UDP port 4791 for their own RoCE while that is on.

use std::fs;
use std::path::Path;

use super::interface::Interface;
use crate::Result;

/// A ConnectX whose RoCE is on, so that neither XDP nor a socket sees what is sent to port 4791.
#[derive(Debug, PartialEq, Eq)]
pub struct RoceCard {
    /// Its RDMA device, such as `mlx5_0`.
    pub device: String,
    /// Its place on its bus, as devlink names it.
    pub address: String,
}

impl RoceCard {
    /// The one that has this interface, or has its parent if it is a VLAN.
    pub fn behind(interface: &Interface) -> Result<Option<Self>> {
        let vlan = interface.vlan()?;
        let nic = vlan.as_ref().map_or(interface, |vlan| &vlan.parent);
        let card = nic.driver().filter(|(driver, _)| driver == "mlx5_core");
        Ok(card.and_then(|(_, address)| Self::among(Path::new("/sys/class/infiniband"), address)))
    }

    /// With its RoCE off, a card still has an RDMA device for raw Ethernet, but no table of GIDs.
    fn among(devices: &Path, address: String) -> Option<Self> {
        let is_the_card = |device: &Path| {
            fs::read_link(device.join("device")).is_ok_and(|parent| parent.ends_with(&address))
                && device.join("ports/1/gids/0").exists()
        };
        let device = fs::read_dir(devices).ok()?.flatten().find(|it| is_the_card(&it.path()))?;
        Some(Self { device: device.file_name().to_string_lossy().into(), address })
    }

    /// What to do about it.
    pub fn remedy(&self) -> String {
        let Self { device, address } = self;
        let bus = if address.contains(':') { "pci" } else { "auxiliary" };
        format!(
            "use the card's, which is faster, as verbs:{device}; or run `devlink dev param set \
             {bus}/{address} name enable_roce value false cmode driverinit` and \
             `devlink dev reload {bus}/{address}`"
        )
    }
}

/// Whether the card under an interface takes UDP port 4791 for its own RoCE, as a ConnectX does
/// unless that is turned off. It is false for an interface that does not exist.
pub fn keeps_roce_port(interface: &str) -> bool {
    matches!(Interface::find(interface).and_then(|it| RoceCard::behind(&it)), Ok(Some(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_card_with_gids_keeps_the_port() {
        let devices = tempfile::tempdir().unwrap();
        for (device, address) in [("mlx5_0", "0000:3b:00.0"), ("mlx5_1", "0000:3b:00.1")] {
            let device = devices.path().join(device);
            fs::create_dir_all(device.join("ports/1/gids")).unwrap();
            std::os::unix::fs::symlink(format!("../../../{address}"), device.join("device"))
                .unwrap();
        }
        fs::write(devices.path().join("mlx5_1/ports/1/gids/0"), "").unwrap();
        let find = |address: &str| RoceCard::among(devices.path(), address.into());
        assert_eq!((find("0000:3b:00.0"), find("0000:5e:00.1")), (None, None));
        let remedy = find("0000:3b:00.1").unwrap().remedy();
        assert!(remedy.contains("verbs:mlx5_1") && remedy.contains("reload pci/0000:3b:00.1`"));
        assert!(!keeps_roce_port("lo") && !keeps_roce_port("no-such-nic"));
    }
}
