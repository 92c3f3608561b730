//! One engine for each NIC in a process. A NIC serves one port at a time, and a process may have
//! several endpoints.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use byway_process::{Origin, lock};

use super::{Handle, LinkName, Progress, Roce};
use crate::Result;

struct Entry {
    /// An interface's name means something only within its network namespace.
    key: (LinkName, Progress, Option<PathBuf>),
    handle: Weak<Handle>,
    /// It outlives the handle for as long as the port takes to close.
    tenancy: Weak<()>,
    origin: Origin,
}

static ENGINES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// The engine that is running on a link, or else a new one.
pub fn find_or_open(
    name: &LinkName,
    progress: Progress,
    open: impl FnOnce() -> Result<Roce>,
) -> Result<Roce> {
    let is_interface = matches!(name, LinkName::Xdp(..));
    let namespace = std::fs::read_link("/proc/thread-self/ns/net").ok().filter(|_| is_interface);
    let key = (name.clone(), progress, namespace);
    let mut engines = lock(&ENGINES);
    engines.retain(|entry| entry.origin.is_here() && entry.tenancy.strong_count() > 0);
    if let Some(entry) = engines.iter().find(|entry| entry.key == key) {
        if let Some(handle) = entry.handle.upgrade() {
            return Ok(Roce(handle));
        }
        while entry.tenancy.strong_count() > 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let roce = open()?;
    engines.push(Entry {
        key,
        handle: Arc::downgrade(&roce.0),
        tenancy: Arc::downgrade(&roce.0.tenancy),
        origin: Origin::here(),
    });
    Ok(roce)
}
