//! One buffer's registrations across rails.
//!
//! A buffer that lies in [registered memory](super::Registry) borrows that memory's registration.
//! Any other is registered for one operation, within a limit on what all of those may pin.

use byway_btl::{Btl, Error, Region, Registration};
use smallvec::SmallVec;

use super::{RailIndex, Rails, segments};

/// The most that registrations for single operations may pin. Past it, data is copied.
const MAX_PINNED: usize = 256 << 20;

#[derive(Clone, Copy)]
struct Entry {
    rail: RailIndex,
    registration: Registration,
    tenure: Tenure,
}

#[derive(Clone, Copy)]
enum Tenure {
    /// It is this grant's own, and counts this many bytes against [`MAX_PINNED`].
    Own { pinned: usize },
    /// It is the registry's, and the buffer lies at this offset in it.
    Borrowed { offset: usize },
}

#[derive(Default)]
pub struct Grant(SmallVec<[Entry; 1]>);

impl Grant {
    pub fn on(&self, rail: RailIndex) -> Option<Registration> {
        self.0.iter().find(|entry| entry.rail == rail).map(|entry| entry.registration)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes that it has pinned for one operation, on the rail that has most.
    pub fn pinned(&self) -> usize {
        let own = |it: &Entry| if let Tenure::Own { pinned } = it.tenure { pinned } else { 0 };
        self.0.iter().map(own).max().unwrap_or(0)
    }

    /// Registers long-lived memory on every rail that has RDMA, or on none.
    ///
    /// # Safety
    /// The memory must stay valid for the region's access until [`revoke`](Self::revoke).
    pub unsafe fn everywhere<B: Btl>(rails: &mut Rails<B>, region: Region) -> Result<Self, Error> {
        let mut grant = Self::default();
        for rail in (0..rails.all.len() as u8).map(RailIndex) {
            if region.memory.is_empty() || rails.attributes(rail).rdma.is_none() {
                continue;
            }
            // SAFETY: passed on to the caller.
            let registered = unsafe { rails[rail].btl.register(region) };
            let registration = registered.inspect_err(|_| grant.revoke(rails))?;
            grant.0.push(Entry { rail, registration, tenure: Tenure::Own { pinned: 0 } });
        }
        Ok(grant)
    }

    /// Makes the buffer usable on `rail` for one operation, unless it is already.
    ///
    /// # Safety
    /// As for [`everywhere`](Self::everywhere).
    pub unsafe fn extend<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        rail: RailIndex,
        region: Region,
    ) -> Result<(), Error> {
        if self.on(rail).is_some() {
            return Ok(());
        }
        let lasting = rails.registry.find(region.memory);
        let (registration, tenure) = match lasting.and_then(|(it, at)| Some((it.on(rail)?, at))) {
            Some((registration, offset)) => (registration, Tenure::Borrowed { offset }),
            None => {
                let pins = rails.attributes(rail).rdma.is_some_and(|rdma| rdma.pins());
                let pinned = if pins { region.memory.len() } else { 0 };
                if rails.pinned + pinned > MAX_PINNED {
                    return Err(Error::Unsupported("pinning more memory"));
                }
                // SAFETY: passed on to the caller.
                let registration = unsafe { rails[rail].btl.register(region)? };
                rails.pinned += pinned;
                (registration, Tenure::Own { pinned })
            }
        };
        self.0.push(Entry { rail, registration, tenure });
        Ok(())
    }

    pub fn revoke<B: Btl>(&mut self, rails: &mut Rails<B>) {
        for Entry { rail, registration, tenure } in self.0.drain(..) {
            if let Tenure::Own { pinned } = tenure {
                rails[rail].btl.revoke(registration);
                rails.pinned -= pinned;
            }
        }
    }

    /// Appends the list of the buffer's [segments].
    pub fn write_segments<B: Btl>(&self, rails: &Rails<B>, out: &mut Vec<u8>) {
        self.write_segments_on(rails, |_| true, out);
    }

    /// Appends the list of its segments on the rails that are `wanted`.
    pub fn write_segments_on<B: Btl>(
        &self,
        rails: &Rails<B>,
        wanted: impl Fn(RailIndex) -> bool,
        out: &mut Vec<u8>,
    ) {
        for &Entry { rail, registration, tenure } in self.0.iter().filter(|it| wanted(it.rail)) {
            let len = rails.attributes(rail).rdma.map_or(0, |rdma| rdma.segment_len);
            let offset = if let Tenure::Borrowed { offset } = tenure { offset } else { 0 };
            segments::begin_entry(out, rail, offset, len);
            rails[rail].btl.segment(registration, out);
        }
    }
}
