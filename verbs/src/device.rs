//! An open device, with the port that its queue pairs use.
//!
//! Every other object holds its device, which is how an error from any of them names it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, io};

use crate::send::MAX_ENTRIES;
use crate::{
    DeviceInfo, Error, Event, Limits, PortOptions, PortSettings, Provider, ReceiveCapacity, Result,
    cache, inline,
};

/// An open device and one of its ports. Clones share it.
///
/// Its descriptor ([`AsFd`]) is readable while [`next_event`](Self::next_event) has something.
pub struct Device<P: Provider>(Arc<Shared<P>>);

struct Shared<P: Provider> {
    context: P::Context,
    info: DeviceInfo,
    port: PortSettings,
}

impl<P: Provider> Device<P> {
    /// The names of the devices present, usable or not.
    ///
    /// # Errors
    ///
    /// If the provider cannot look for devices, and sees no sign of any.
    pub fn names(provider: &P) -> Result<Vec<String>> {
        provider.devices()
    }

    /// Describes a device, even one whose ports are down. [`DeviceInfo::settings`] then says how it
    /// would be used, or why it cannot be. A card with no usable port shows no inline data.
    ///
    /// # Errors
    ///
    /// If there is no such device, or it cannot be opened or make a queue pair.
    pub fn describe(provider: &P, name: &str) -> Result<DeviceInfo> {
        Self::describe_with(provider, name, &PortOptions::default())
    }

    /// Does as [`describe`](Self::describe), but tests inline data on the port that `options` choose.
    ///
    /// # Errors
    ///
    /// Those of [`describe`](Self::describe).
    pub fn describe_with(provider: &P, name: &str, options: &PortOptions) -> Result<DeviceInfo> {
        let (_, mut info) = open_context(provider, name)?;
        let port = info.settings(options).ok();
        info.limits.inline = Self::proven_inline(provider, &info, port);
        Ok(info)
    }

    /// Opens the named device, or else the first that can be used with these options.
    ///
    /// # Errors
    ///
    /// Why the named device cannot be used; with no name, why the first cannot.
    pub fn open(provider: &P, name: Option<&str>, options: &PortOptions) -> Result<Self> {
        if let Some(name) = name {
            return Self::open_named(provider, name, options);
        }
        let mut first_error = None;
        for name in provider.devices()? {
            match Self::open_named(provider, &name, options) {
                Ok(device) => return Ok(device),
                Err(error) => {
                    tracing::debug!(%error, "passing over an RDMA device");
                    first_error.get_or_insert(error);
                }
            }
        }
        Err(first_error.unwrap_or(Error::NoDevice))
    }

    fn open_named(provider: &P, name: &str, options: &PortOptions) -> Result<Self> {
        let (context, mut info) = open_context(provider, name)?;
        let port = info.settings(options)?;
        info.limits.inline = Self::proven_inline(provider, &info, Some(port.clone()));
        tracing::debug!(device = name, ?port, limits = ?info.limits, "opened an RDMA device");
        Ok(Self(Arc::new(Shared { context, info, port })))
    }

    /// The inline data that `info` grants, or none if a send from `port` does not bear that out.
    fn proven_inline(provider: &P, info: &DeviceInfo, port: Option<PortSettings>) -> u32 {
        let granted = info.limits.inline;
        if !P::IS_FOREIGN || granted == 0 {
            return granted;
        }
        let Some(port) = port else { return 0 };
        // The send has a context of its own, which takes the events of a failure away with it.
        let proof = provider.open(&info.name).and_then(|context| {
            let send = || inline::arrives::<P>(&context, (&port, &info.limits));
            cache::evicting::<P, _>(&context, send).map_err(|cause| {
                pinning_error::<P>(&context, &info.name, "send to its own port", cause)
            })
        });
        match proof {
            Ok(true) => return granted,
            Ok(false) => tracing::info!(device = info.name, "the device ignores inline data"),
            Err(error) => byway_process::warn_once(&format!("inline {}", info.name), || {
                format!(
                    "small messages go without inline data, which is slower, since a test of it \
                     failed: {error}; check the port's loopback with ibv_rc_pingpong"
                )
            }),
        }
        0
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.info.name
    }

    /// What it said about itself when it was opened.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The most that it allows.
    pub fn limits(&self) -> &Limits {
        &self.0.info.limits
    }

    /// The port in use, and the values in force on it.
    pub fn port(&self) -> &PortSettings {
        &self.0.port
    }

    /// The bytes that this process may pin, on all devices together, if they are limited.
    pub fn memlock_limit(&self) -> Option<u64> {
        P::memlock_limit(self.context())
    }

    /// How many open devices share that limit now, this one included. One that has been opened
    /// twice counts twice.
    pub fn open_devices(&self) -> usize {
        P::open_devices(self.context())
    }

    /// Named counts of its own doings, such as retransmissions, if it keeps any.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        P::counters(self.context())
    }

    /// Takes and acknowledges the next asynchronous event, without blocking.
    ///
    /// # Errors
    ///
    /// If the device is gone.
    pub fn next_event(&self) -> Result<Option<Event>> {
        P::next_event(self.context()).map_err(|cause| self.error("read an event", cause))
    }

    /// Asks whether the port still has the LID, GID and partition that it was opened with.
    ///
    /// # Errors
    ///
    /// If one has changed, as after [`Event::AddressChanged`]. New queue pairs would then not work.
    pub fn check_address(&self) -> Result<()> {
        let info =
            P::query(self.context()).map_err(|cause| self.error("query the device", cause))?;
        let then = self.port();
        let is_same = info.ports.iter().any(|now| {
            (now.number, now.lid) == (then.number, then.lid)
                && now.gids.contains(&then.gid)
                && now.partitions.get(usize::from(then.partition_index))
                    == Some(&then.partition_key)
        });
        let cause = "its LID, GID or partition has changed since it was opened; open it again";
        if is_same { Ok(()) } else { Err(self.error("use the port", io::Error::other(cause))) }
    }

    pub(crate) fn context(&self) -> &P::Context {
        &self.0.context
    }

    /// Checks a size against the device's limit, for a better message than `EINVAL`.
    pub(crate) fn require<N: Into<u64>>(
        &self,
        what: &'static str,
        asked: N,
        most: N,
    ) -> Result<()> {
        let (asked, most) = (asked.into(), most.into());
        if (1..=most).contains(&asked) {
            return Ok(());
        }
        Err(Error::Limit { device: self.name().into(), what, asked, most })
    }

    #[cold]
    pub(crate) fn error(&self, action: &'static str, cause: io::Error) -> Error {
        Error::Os { device: self.name().into(), action, cause }
    }

    /// Makes a call that pins memory, for which cached registrations give way.
    pub(crate) fn pin<T>(
        &self,
        action: &'static str,
        call: impl FnMut() -> io::Result<T>,
    ) -> Result<T> {
        cache::evicting::<P, _>(self.context(), call)
            .map_err(|cause| pinning_error::<P>(self.context(), self.name(), action, cause))
    }
}

impl<P: Provider> Clone for Device<P> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<P: Provider> AsFd for Device<P> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context().as_fd()
    }
}

impl<P: Provider> fmt::Debug for Device<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} port {})", self.name(), self.port().number)
    }
}

fn open_context<P: Provider>(provider: &P, name: &str) -> Result<(P::Context, DeviceInfo)> {
    let present = provider.devices()?;
    if present.is_empty() {
        return Err(Error::NoDevice);
    }
    if !present.iter().any(|device| device == name) {
        return Err(Error::UnknownDevice { name: name.into(), present });
    }
    let context = provider.open(name)?;
    let mut info = P::query(&context).map_err(|cause| Error::Os {
        device: name.into(),
        action: "query the device",
        cause,
    })?;
    let limits = &mut info.limits;
    limits.send_entries = limits.send_entries.min(MAX_ENTRIES as u32);
    limits.read_entries = limits.read_entries.min(limits.send_entries);
    if limits.shared_depth > 0 && lacks_shared_queue::<P>(&context) {
        limits.shared_depth = 0;
    }
    limits.inline = cache::evicting::<P, _>(&context, || inline::granted::<P>(&context))
        .map_err(|cause| pinning_error::<P>(&context, name, "create a queue pair", cause))?;
    Ok((context, info))
}

/// The limits are the kernel's, and the provider in user space may be too old to make such a queue.
fn lacks_shared_queue<P: Provider>(context: &P::Context) -> bool {
    let smallest = ReceiveCapacity { depth: 1, entries: 1 };
    let made = P::create_pd(context).and_then(|pd| P::create_srq(&pd, smallest));
    made.is_err_and(|error| error.kind() == io::ErrorKind::Unsupported)
}

/// The kernel reports the memlock limit as `ENOMEM`, or as `EPERM` when the limit is zero.
fn pinning_error<P: Provider>(
    context: &P::Context,
    device: &str,
    action: &'static str,
    cause: io::Error,
) -> Error {
    let device = device.into();
    match (cause.raw_os_error(), P::memlock_limit(context)) {
        (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
            Error::Memlock { device, action, limit }
        }
        _ => Error::Os { device, action, cause },
    }
}
