//! A guest's virtual hardware, as a QEMU command line.
//!
//! Sockets and the initramfs are passed as descriptors, so that no other process can reach them
//! and no limit on a socket's path applies.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::kernel::Kernel;
use crate::network::Cable;
use crate::options::{Device, Options};
use crate::program::QEMU;
use crate::topology::{Link, Node, Slot, Topology};

const KERNEL_ARGUMENTS: &[&str] = &[
    // Warnings and worse; the serial port is too slow for more.
    "console=ttyS0 loglevel=5",
    // An oops becomes a panic, and a panic ends QEMU.
    "oops=panic panic=-1",
    // A guest that a busy host starves is not broken.
    "no_timer_check nowatchdog",
    // Slow under emulation, and of no use to a test.
    "mitigations=off cryptomgr.notests",
    // Has no effect on a guest without one.
    "intel_iommu=on",
];

/// What all the guests of a run have in common.
pub struct Machine<'a> {
    options: &'a Options,
    kernel: &'a Kernel,
    out: Option<&'a Path>,
    kvm: bool,
}

impl<'a> Machine<'a> {
    pub fn new(options: &'a Options, kernel: &'a Kernel, out: Option<&'a Path>) -> Self {
        Self { options, kernel, out, kvm: kvm_is_usable() }
    }

    /// A guest with no console, ports or NICs as yet.
    pub fn qemu(&self, node: Node, initramfs: OwnedFd) -> Result<Qemu> {
        let (device, topology) = (self.options.net.device_of(node), self.options.topology());
        let mut command = QEMU.command()?;
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        command.args(["-name", "debug-threads=on"]);
        if self.kvm {
            command.args(["-accel", "kvm"]);
        }
        // QEMU takes the first accelerator that works.
        command.args(["-accel", "tcg", "-machine", "q35", "-cpu", "max"]);
        command.arg("-smp").arg(self.options.cpus.to_string());
        command.arg("-m").arg(format!("{}M", self.options.memory));
        command.arg("-kernel").arg(self.kernel.image());
        command.arg("-append").arg(KERNEL_ARGUMENTS.join(" "));
        if device.uses_vfio() {
            // VFIO insists on remapped interrupts, and the IOMMU must precede every other device.
            command.args(["-machine", "kernel-irqchip=split"]);
            command.args(["-device", "intel-iommu,intremap=on"]);
        }
        command.args(["-device", "virtio-serial-pci"]);

        let mut qemu = Qemu { command, inherited: Vec::new(), device, topology };
        let initramfs = qemu.inherit(initramfs);
        qemu.option("-initrd", format!("/proc/self/fd/{initramfs}"));
        qemu.share("root", Path::new("/"), "readonly=on");
        qemu.share("kernel", self.kernel.root(), "readonly=on");
        if let Some(out) = self.out {
            qemu.share("out", out, "readonly=off");
        }
        Ok(qemu)
    }
}

/// A QEMU process in the making.
pub struct Qemu {
    command: Command,
    inherited: Vec<OwnedFd>,
    device: Device,
    topology: Topology,
}

impl Qemu {
    /// Adds the console, and returns the host's end, which also gets QEMU's own complaints.
    pub fn console(&mut self) -> io::Result<UnixStream> {
        let (host, guest) = UnixStream::pair()?;
        self.command.stderr(OwnedFd::from(guest.try_clone()?));
        self.character_device("console", guest);
        self.option("-serial", "chardev:console");
        Ok(host)
    }

    /// Adds a virtio serial port, and returns the host's end.
    pub fn port(&mut self, name: &str) -> io::Result<UnixStream> {
        let (host, guest) = UnixStream::pair()?;
        self.character_device(name, guest);
        self.option("-device", format!("virtserialport,chardev={name},name={name}"));
        Ok(host)
    }

    /// Adds a NIC. The guest numbers its interfaces in the order of these calls.
    pub fn nic(&mut self, Cable { link, mac, socket }: Cable) {
        let fd = self.inherit(socket.into());
        self.option("-netdev", format!("socket,id=net{fd},fd={fd}"));
        let mut device = model(self.device, link);
        if let Link::Rail(rail) = link {
            let Slot { device: slot, function } = self.topology.slot(rail);
            let shared = if self.topology.one_card { "on" } else { "off" };
            device += &format!(",addr={slot:x}.{function},multifunction={shared}");
        }
        self.option("-device", format!("{device},netdev=net{fd},mac={mac},romfile="));
    }

    pub fn spawn(self) -> Result<Child> {
        let Self { mut command, inherited, .. } = self;
        // Done in the child, so that no other child inherits these.
        let keep_open =
            move || Ok(inherited.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?);
        // SAFETY: between fork and exec, `keep_open` only makes system calls; it neither allocates
        // nor locks.
        unsafe { command.pre_exec(keep_open) };
        command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().context("cannot run QEMU")
    }

    fn share(&mut self, tag: &str, folder: &Path, access: &str) {
        let mut value =
            format!("local,mount_tag={tag},{access},security_model=none,multidevs=remap,path=")
                .into_bytes();
        // QEMU reads a doubled comma as a literal one.
        let pieces: Vec<_> = folder.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
        value.extend(pieces.join(&b",,"[..]));
        self.option("-virtfs", OsString::from_vec(value));
    }

    fn character_device(&mut self, id: &str, socket: UnixStream) {
        let fd = self.inherit(socket.into());
        self.option("-chardev", format!("socket,id={id},fd={fd}"));
    }

    fn option(&mut self, name: &str, value: impl Into<OsString>) {
        self.command.arg(name).arg(value.into());
    }

    fn inherit(&mut self, fd: OwnedFd) -> RawFd {
        let number = fd.as_raw_fd();
        self.inherited.push(fd);
        number
    }
}

/// Puts the threads that run a QEMU's virtual CPUs in `SCHED_IDLE`. Any other thread that wakes,
/// such as a NIC's or a switch's, then takes the core at once and not after a time slice.
pub fn idle_cpus(qemu: &Child) -> io::Result<()> {
    let mut is_found = false;
    for entry in fs::read_dir(format!("/proc/{}/task", qemu.id()))? {
        let entry = entry?;
        // A worker thread may have ended since the listing.
        let name = fs::read_to_string(entry.path().join("comm")).unwrap_or_default();
        if name.ends_with("/TCG\n") || name.ends_with("/KVM\n") {
            let thread = entry.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
            let parameters = libc::sched_param { sched_priority: 0 };
            // SAFETY: the call only reads `parameters`.
            if unsafe { libc::sched_setscheduler(thread, libc::SCHED_IDLE, &parameters) } != 0 {
                return Err(io::Error::last_os_error());
            }
            is_found = true;
        }
    }
    is_found.then_some(()).ok_or_else(|| io::Error::other("QEMU names no thread as a CPU's"))
}

/// The kind of NIC on a link, with its features.
fn model(device: Device, link: Link) -> String {
    match (link, device) {
        (Link::Management, _) | (_, Device::Rxe) => "virtio-net-pci".into(),
        // Without `iommu_platform`, a virtio device goes round the IOMMU.
        (_, Device::Virtio) => format!(
            "virtio-net-pci,disable-legacy=on,iommu_platform=on,\
             packed=on,mrg_rxbuf=on,event_idx=on,host_mtu={}",
            link.mtu()
        ),
        (_, Device::E1000e) => "e1000e".into(),
    }
}

/// Some containers have a `/dev/kvm` although their CPU offers no virtualisation.
fn kvm_is_usable() -> bool {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpus.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
