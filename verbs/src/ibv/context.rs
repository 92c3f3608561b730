//! Finding and opening devices, and reading their asynchronous events.
//!
//! libibverbs silently leaves out a device that it has no driver or device node for. The kernel's
//! list is read too, so that such a device is reported with its remedy.

use std::ffi::c_int;
use std::mem::{self, offset_of};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use rustix::fs::{Access, access};

use super::library::Library;
use super::object::{Object, check, check_ready, set_nonblocking, supported};
use super::sys;
use crate::{Error, Event, QpNumber, Result};

/// Where the kernel lists its RDMA devices.
const SYSFS: &str = "/sys/class/infiniband";

/// PCI's numbers for the vendors whose providers need care.
pub(super) const ALIBABA: u32 = 0x1ded;
pub(super) const BROADCOM: u32 = 0x14e4;

/// Each open device holds a clone.
static OPEN: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// How many devices this process has open, with one that is open twice counted twice.
pub(super) fn open_devices() -> usize {
    Arc::strong_count(&OPEN) - 1
}

/// The names of the devices that either the library or the kernel knows.
pub(super) fn devices() -> Result<Vec<String>> {
    let entries = fs::read_dir(SYSFS).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    match DeviceList::new("libibverbs") {
        Ok(list) => names.extend(list.iter().map(|(device, _)| text(&device.name))),
        Err(error) if names.is_empty() => return Err(error),
        // Opening any of them meets the same error.
        Err(_) => {}
    }
    names.sort();
    names.dedup();
    Ok(names)
}

/// The library's devices.
struct DeviceList {
    library: &'static Library,
    /// `None` if the kernel has no RDMA support.
    devices: Option<NonNull<[*mut sys::ibv_device]>>,
}

impl DeviceList {
    /// Errors are blamed on `device`.
    fn new(device: &str) -> Result<Self> {
        let library = Library::load()?;
        let mut count = 0;
        // SAFETY: `count` is writable.
        let first = NonNull::new(unsafe { (library.ibv_get_device_list)(&mut count) });
        let cause = io::Error::last_os_error();
        if first.is_none() && cause.raw_os_error() != Some(libc::ENOSYS) {
            return Err(open_error(device, "list devices", cause));
        }
        let len = count.max(0) as usize;
        Ok(Self { library, devices: first.map(|first| NonNull::slice_from_raw_parts(first, len)) })
    }

    /// Each device's description, and the pointer by which to open it while the list lives.
    fn iter(&self) -> impl Iterator<Item = (&sys::ibv_device, *mut sys::ibv_device)> {
        // SAFETY: the library returned this many, and they stay until the list is freed.
        let devices = self.devices.map_or(&[][..], |devices| unsafe { devices.as_ref() });
        // SAFETY: a device stays as it is until the list is freed.
        devices.iter().map(|&device| (unsafe { &*device }, device))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if let Some(devices) = self.devices {
            // SAFETY: the list came from `ibv_get_device_list`. Open devices outlive it.
            unsafe { (self.library.ibv_free_device_list)(devices.as_ptr().cast()) };
        }
    }
}

/// The C string in an array.
fn text(array: &[u8]) -> String {
    String::from_utf8_lossy(array.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// What a device is, if it has no InfiniBand reliable connections.
fn foreign_transport(transport: c_int) -> Option<&'static str> {
    Some(match transport {
        sys::IBV_TRANSPORT_IB => return None,
        sys::IBV_TRANSPORT_IWARP => {
            "it is in iWARP mode, whose connections need librdmacm, which Byway does not use"
        }
        // No other driver in Linux leaves its transport unspecified.
        sys::IBV_TRANSPORT_UNSPECIFIED => {
            "it is an AWS EFA or the like, with no reliable connections, and Byway does not speak \
             its datagram transport (SRD)"
        }
        sys::IBV_TRANSPORT_USNIC | sys::IBV_TRANSPORT_USNIC_UDP => {
            "it is a Cisco usNIC, with no reliable connections"
        }
        _ => "it is neither InfiniBand nor RoCE",
    })
}

/// When it is denied a device node, libibverbs tries another path and reports that one's `ENOENT`.
fn denial(node: &str) -> Option<io::Error> {
    let path = format!("/dev/infiniband/{node}");
    let refused = access(path, Access::READ_OK | Access::WRITE_OK).err().map(io::Error::from);
    refused.filter(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

fn open_error(device: &str, action: &'static str, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => Error::Permission { device: device.into() },
        _ => Error::Os { device: device.into(), action, cause },
    }
}

/// An entry of an extended context's table, if the context has one and it reaches that far.
macro_rules! extended {
    ($context:expr, $entry:ident) => {{
        let context: *mut sys::ibv_context = $context.raw();
        let extended = context.wrapping_byte_sub(offset_of!(sys::verbs_context, context));
        let extended = extended.cast::<sys::verbs_context>();
        let needed = size_of::<sys::verbs_context>() - offset_of!(sys::verbs_context, $entry);
        // SAFETY: the context is open. Its mark says that `sz` is there, and `sz` that the entry is.
        unsafe {
            let exists =
                (*context).abi_compat == sys::__VERBS_ABI_IS_EXTENDED && (*extended).sz >= needed;
            if exists { (*extended).$entry } else { None }
        }
    }};
}

/// An open device.
#[derive(Clone)]
pub struct Context {
    object: Arc<Object<sys::ibv_context, Arc<()>>>,
    pub(super) library: &'static Library,
    pub(super) name: Arc<str>,
    /// The device's folder in sysfs.
    pub(super) sysfs: Arc<Path>,
}

impl Context {
    pub(super) fn open(name: &str) -> Result<Self> {
        let unusable = |reason: &str, remedy| Error::Unusable {
            device: name.into(),
            reason: reason.into(),
            remedy,
        };
        let list = DeviceList::new(name)?;
        let library = list.library;
        let Some((device, raw)) = list.iter().find(|(device, _)| text(&device.name) == name) else {
            return Err(unusable(
                "the kernel has it, but libibverbs does not see it",
                "install ibverbs-providers, load ib_uverbs, and give a container /dev/infiniband",
            ));
        };
        if let Some(reason) = foreign_transport(device.transport_type) {
            return Err(unusable(
                reason,
                match device.transport_type {
                    sys::IBV_TRANSPORT_IWARP => {
                        "put the card in RoCE mode if it has one, or use tcp"
                    }
                    _ => "use tcp, or verbs:udp/INTERFACE",
                },
            ));
        }
        let node = text(&device.dev_name);
        let mut sysfs = PathBuf::from(text(&device.ibdev_path));
        if !sysfs.is_absolute() {
            sysfs = Path::new(SYSFS).join(name);
        }
        // SAFETY: the list is alive, and the context is new and refers to nothing else.
        let object = unsafe {
            Object::new((library.ibv_open_device)(raw), library.ibv_close_device, OPEN.clone())
        }
        .map_err(|cause| open_error(name, "open the device", denial(&node).unwrap_or(cause)))?;
        let context =
            Self { object: Arc::new(object), library, name: name.into(), sysfs: sysfs.into() };
        set_nonblocking(context.as_fd())
            .map_err(|cause| open_error(name, "set up asynchronous events", cause))?;
        Ok(context)
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_context {
        self.object.raw()
    }

    /// The provider's functions for the data path. A queue keeps its own copy of those it calls.
    pub(super) fn table(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and the table does not change once it is.
        unsafe { &(*self.raw()).ops }
    }

    /// How many interrupts the device has for its completion queues.
    pub(super) fn completion_vectors(&self) -> c_int {
        // SAFETY: the context is open.
        unsafe { (*self.raw()).num_comp_vectors }.max(1)
    }

    pub(super) fn is_made_by(&self, vendor: u32) -> io::Result<bool> {
        Ok(self.query_device()?.orig_attr.vendor_id == vendor)
    }

    /// As `ibv_query_device_ex`. What an old library or driver does not know is zero.
    pub(super) fn query_device(&self) -> io::Result<sys::ibv_device_attr_ex> {
        // SAFETY: the struct is all integers.
        let mut attr: sys::ibv_device_attr_ex = unsafe { mem::zeroed() };
        let size = size_of_val(&attr);
        let answer = supported(extended!(self, query_device_ex)).and_then(|query| {
            // SAFETY: the context is open, and `attr` is writable and of that size.
            check(unsafe { query(self.raw(), ptr::null(), &mut attr, size) })
        });
        match answer {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                // SAFETY: the context is open, and `attr` is writable.
                check(unsafe { (self.library.ibv_query_device)(self.raw(), &mut attr.orig_attr) })?;
            }
            other => other?,
        }
        Ok(attr)
    }

    /// As the header's `ibv_query_port`. The exported function leaves out the newest fields.
    pub(super) fn query_port(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        // SAFETY: the struct is all integers.
        let mut attr: sys::ibv_port_attr = unsafe { mem::zeroed() };
        let size = size_of_val(&attr);
        check(match extended!(self, query_port) {
            // SAFETY: the context is open, and `attr` is writable and of that size.
            Some(query) => unsafe { query(self.raw(), port, &mut attr, size) },
            // SAFETY: the context is open, and `attr` is writable.
            None => unsafe { (self.library.ibv_query_port)(self.raw(), port, &mut attr) },
        })?;
        Ok(attr)
    }

    pub(super) fn next_event(&self) -> io::Result<Option<Event>> {
        // SAFETY: the struct is integers and raw pointers.
        let mut event: sys::ibv_async_event = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and `event` is writable.
        if !check_ready(unsafe { (self.library.ibv_get_async_event)(self.raw(), &mut event) })? {
            return Ok(None);
        }
        let acknowledge = supported(self.library.ibv_ack_async_event)?;
        // SAFETY: the event was just read, and is acknowledged once, after its last use.
        unsafe {
            let decoded = decode(&event);
            acknowledge(&mut event);
            Ok(Some(decoded))
        }
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }
}

/// # Safety
///
/// `event` must have been read and not yet acknowledged. Until it is, destroying the object that
/// it names blocks.
unsafe fn decode(event: &sys::ibv_async_event) -> Event {
    // SAFETY: it is called only for the types that name a queue pair.
    let qp = || QpNumber(unsafe { (*event.element.qp).qp_num });
    // SAFETY: it is called only for the types that name a port.
    let port = || unsafe { event.element.port_num } as u8;
    match event.event_type {
        sys::IBV_EVENT_QP_FATAL => Event::QueuePairFailed(qp()),
        sys::IBV_EVENT_QP_ACCESS_ERR => Event::AccessViolation(qp()),
        sys::IBV_EVENT_QP_REQ_ERR => Event::InvalidRequest(qp()),
        sys::IBV_EVENT_QP_LAST_WQE_REACHED => Event::LastReceiveTaken(qp()),
        sys::IBV_EVENT_CQ_ERR => Event::CompletionQueueOverrun,
        sys::IBV_EVENT_SRQ_ERR => Event::SharedReceiveQueueFailed,
        sys::IBV_EVENT_PORT_ACTIVE => Event::PortUp(port()),
        sys::IBV_EVENT_PORT_ERR => Event::PortDown(port()),
        sys::IBV_EVENT_LID_CHANGE | sys::IBV_EVENT_GID_CHANGE | sys::IBV_EVENT_PKEY_CHANGE => {
            Event::AddressChanged(port())
        }
        sys::IBV_EVENT_DEVICE_FATAL => Event::DeviceFailed,
        code => Event::Other(code),
    }
}
