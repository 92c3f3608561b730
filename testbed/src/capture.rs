//! A pcap file of Ethernet frames, which many threads write.
//!
//! Each frame is one unbuffered write, so a run that is killed leaves a readable capture.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result};

/// The longest frame, which is the size of QEMU's own frame buffer.
pub const MAX_FRAME: usize = 68 * 1024;
const MAGIC: u32 = 0xa1b2_c3d4;
/// Format 2.4, as two little-endian halves.
const VERSION: u32 = 0x0004_0002;
const LINKTYPE_ETHERNET: u32 = 1;

pub struct Capture {
    path: PathBuf,
    /// The first error takes the file's place.
    file: Mutex<io::Result<File>>,
}

impl Capture {
    pub fn create(path: &Path) -> Result<Self> {
        let header = [MAGIC, VERSION, 0, 0, MAX_FRAME as u32, LINKTYPE_ETHERNET];
        let file = File::create(path)
            .and_then(|mut file| {
                file.write_all(header.map(u32::to_le_bytes).as_flattened()).and(Ok(file))
            })
            .with_context(|| {
                format!("cannot write {}; give --pcap another file", path.display())
            })?;
        Ok(Self { path: path.into(), file: Mutex::new(Ok(file)) })
    }

    /// Appends `frame`. A failure does not hold up traffic; [`Self::finish`] reports it.
    pub fn record(&self, frame: &[u8]) {
        let mut state = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let Ok(file) = &mut *state else { return };
        // Read under the lock, so that times never run backwards in the file.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let length = frame.len() as u32;
        let header = [now.as_secs() as u32, now.subsec_micros(), length, length];
        let record = [header.map(u32::to_le_bytes).as_flattened(), frame].concat();
        if let Err(error) = file.write_all(&record) {
            *state = Err(error);
        }
    }

    /// Closes the file between two frames, and says whether it holds all that were recorded.
    pub fn finish(&self) -> Result<()> {
        let mut state = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *state, Err(io::Error::other("already closed")))
            .map(drop)
            .with_context(|| format!("the capture in {} is incomplete", self.path.display()))
    }
}
