//! The peer's files that long transfers have lately used, kept mapped so that a copy is a `memcpy`.
//!
//! Nobody tells us when the peer is done with one. It gives a pool's pages back itself, so a stale
//! mapping holds only addresses until a newer one takes its place. A window keeps its pages that
//! long, but comes here only if its attachment could not map it.

use super::single_copy::{PeerProcess, SmSegment};
use crate::SharedMemory;

/// As many as a peer has pools that can be mapped.
const MAX_MAPPED: usize = 128;

/// Each file's identity and its mapping, if it allowed one. The latest used is last.
#[derive(Default)]
pub struct Mapped(Vec<([u64; 2], Option<SharedMemory>)>);

impl Mapped {
    /// Our address for a peer's segment, if all of that can be mapped.
    pub fn locate(&mut self, process: &PeerProcess, segment: SmSegment) -> Option<*mut u8> {
        let (identity, start) = segment.key().place()?;
        let entry = match self.0.iter().rposition(|(known, _)| *known == identity) {
            Some(at) => self.0.remove(at),
            None => (identity, process.map(segment).ok()),
        };
        if self.0.len() == MAX_MAPPED {
            self.0.remove(0);
        }
        let file = self.0.push_mut(entry).1.as_ref()?.as_ptr();
        let fits = start.checked_add(segment.size())? <= file.len() as u64;
        fits.then(|| file.cast::<u8>().wrapping_add(start as usize))
    }
}
