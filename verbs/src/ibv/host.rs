//! What the host says, where verbs has no query: a device's place, and the rules for pinning.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The inode that Linux fixes for the initial user namespace, `PROC_USER_INIT_INO`.
const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;

/// The file is missing for a virtual device, and holds -1 on a machine with one node.
pub(super) fn numa_node(sysfs: &Path) -> Option<u32> {
    fs::read_to_string(sysfs.join("device/numa_node")).ok()?.trim().parse().ok()
}

/// The PCI root, bridges and function above the device in sysfs.
pub(super) fn pci_path(sysfs: &Path) -> Vec<String> {
    let path = fs::canonicalize(sysfs.join("device")).unwrap_or_default();
    let parts = path.iter().filter_map(|part| part.to_str());
    parts.filter(|part| is_pci(part)).map(Into::into).collect()
}

/// Whether a folder is a root such as `pci0000:16`, or a function such as `0000:17:00.0`. Platform
/// devices may come above these, and a subfunction below.
fn is_pci(folder: &str) -> bool {
    let (numbers, count) = folder.strip_prefix("pci").map_or((folder, 4), |root| (root, 2));
    let mut numbers = numbers.split([':', '.']);
    numbers.clone().count() == count
        && numbers.all(|number| u32::from_str_radix(number, 16).is_ok())
}

/// The class for all of a port's RoCE traffic. Only NVIDIA's own build of the mlx5 driver has this
/// file. Any other lines in it are rules for single addresses, which the driver applies itself.
pub(super) fn traffic_class(sysfs: &Path, port: u8) -> Option<u8> {
    let rules = fs::read_to_string(sysfs.join(format!("tc/{port}/traffic_class"))).ok()?;
    rules.lines().find_map(|line| line.strip_prefix("Global tclass="))?.trim().parse().ok()
}

/// The kernel waives the limit for `CAP_IPC_LOCK`, but not for root in a user namespace.
pub(super) fn memlock_limit() -> Option<u64> {
    let is_exempt = || {
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
            && fs::metadata("/proc/self/ns/user")
                .is_ok_and(|namespace| namespace.ino() == INITIAL_USER_NAMESPACE)
    };
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn pci_path_of(device: &str) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join(device)).unwrap();
        symlink(device, root.path().join("device")).unwrap();
        pci_path(root.path())
    }

    #[test]
    fn only_a_global_traffic_class_is_taken() {
        let sysfs = tempfile::tempdir().unwrap();
        fs::create_dir_all(sysfs.path().join("tc/1")).unwrap();
        let cases = [
            ("Global tclass=106\n", Some(106)),
            ("Global tclass=-1\n", None),
            ("src_ip=10.0.0.1,tclass=40\n", None),
            ("", None),
        ];
        for (rules, expected) in cases {
            fs::write(sysfs.path().join("tc/1/traffic_class"), rules).unwrap();
            assert_eq!(traffic_class(sysfs.path(), 1), expected, "{rules}");
        }
        assert_eq!(traffic_class(sysfs.path(), 2), None);
    }

    #[test]
    fn a_pci_path_holds_only_the_root_bridges_and_function() {
        let expected = ["pci0000:16", "0000:16:02.0", "0000:17:00.0"];
        assert_eq!(pci_path_of("devices/pci0000:16/0000:16:02.0/0000:17:00.0"), expected);
        let subfunction = "platform/a000.pcie/pci0000:16/0000:16:02.0/0000:17:00.0/mlx5_core.sf.2";
        assert_eq!(pci_path_of(subfunction), expected);
        assert!(pci_path_of("devices/virtual/net/eth0").is_empty());
        assert!(pci_path(Path::new("/nonexistent")).is_empty());
    }
}
