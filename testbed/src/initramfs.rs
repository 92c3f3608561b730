//! A guest's first file system: busybox, the modules needed to boot, and the scripts in `guest/`.
//!
//! The archive lives in memory only, since it holds the job's key.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;
use rustix::fs::{FileType, MemfdFlags, memfd_create};

use crate::kernel::Kernel;
use crate::options::Net;
use crate::program::{BUSYBOX, LDD};

const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_net",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    // rxe needs this for its checksums, but does not declare it.
    "crc32_generic",
    "rdma_rxe",
    "rdma_ucm",
];

/// What a network needs besides. A NIC's own driver is there for when it is given back.
fn modules_of(net: Net) -> &'static [&'static str] {
    match net {
        Net::Rxe => &[],
        Net::Virtio | Net::Mixed => &["vfio_iommu_type1", "vfio_pci"],
        Net::E1000e => &["vfio_iommu_type1", "vfio_pci", "e1000e"],
    }
}

/// A path in the archive, and the file's contents.
pub type Entry = (String, Vec<u8>);

/// The files that all guests have in common.
pub struct Initramfs {
    entries: Vec<Entry>,
}

impl Initramfs {
    pub fn new(kernel: &Kernel, net: Net) -> Result<Self> {
        let mut entries = vec![
            ("init".into(), include_bytes!("../guest/init.sh").into()),
            ("testbed/node.sh".into(), include_bytes!("../guest/node.sh").into()),
            ("testbed/busybox".into(), static_busybox()?),
        ];
        for (position, file) in
            kernel.modules(&[MODULES, modules_of(net)].concat())?.iter().enumerate()
        {
            let module =
                fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
            // `init` loads them in the order of their names.
            let name = file.file_name().unwrap_or_default().display();
            entries.push((format!("modules/{position:03}-{name}"), module));
        }
        Ok(Self { entries })
    }

    /// Archives the common files together with one guest's `own`.
    pub fn pack(&self, own: Vec<Entry>) -> io::Result<OwnedFd> {
        let mut archive = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
        for folder in ["modules", "testbed"] {
            append(&mut archive, folder, FileType::Directory, &[])?;
        }
        for (path, contents) in self.entries.iter().chain(&own) {
            append(&mut archive, path, FileType::RegularFile, contents)?;
        }
        Ok(cpio::newc::trailer(archive)?.into())
    }
}

fn append(archive: &mut File, path: &str, kind: FileType, contents: &[u8]) -> io::Result<()> {
    let length = contents.len().try_into().map_err(io::Error::other)?;
    let mut entry = NewcBuilder::new(path).mode(kind.as_raw_mode() | 0o755).write(archive, length);
    entry.write_all(contents)?;
    entry.finish().map(drop)
}

fn static_busybox() -> Result<Vec<u8>> {
    let path = BUSYBOX.locate()?;
    let is_dynamic = LDD.command()?.arg(&path).output()?.status.success();
    ensure!(
        !is_dynamic,
        "{} needs shared libraries; install the Debian package busybox-static",
        path.display()
    );
    fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
}
