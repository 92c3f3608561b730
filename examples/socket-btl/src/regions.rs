//! Registered memory, and the keys that open it.

use byway_btl::{Error, Region, Registration, Segment};
use slab::Slab;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// This BTL's remote key has 12 bytes. The layers above copy it without looking inside.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    index: U32,
    /// Tells a registration from earlier ones at the same index.
    nonce: [u8; 8],
}

struct Registered {
    segment: Segment<Key>,
    is_writable: bool,
}

#[derive(Default)]
pub struct Regions(Slab<Registered>);

impl Regions {
    /// # Safety
    /// As for [`Btl::register`](byway_btl::Btl::register).
    pub unsafe fn insert(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        let nonce = getrandom::u64().map_err(|error| Error::Device(error.to_string().into()))?;
        let index = self.0.vacant_key() as u32;
        let key = Key { index: index.into(), nonce: nonce.to_ne_bytes() };
        let segment = Segment::new(region.memory, key);
        self.0.insert(Registered { segment, is_writable: region.access.remote_write });
        Ok(Registration(index))
    }

    pub fn segment(&self, Registration(index): Registration) -> &[u8] {
        self.0[index as usize].segment.as_bytes()
    }

    pub fn remove(&mut self, Registration(index): Registration) {
        self.0.remove(index as usize);
    }

    /// Carries out a peer's put, if its key allows that.
    pub fn write(&self, key: Key, offset: u64, data: &[u8]) -> Result<(), Error> {
        let found = self.0.get(key.index.get() as usize);
        let region = found.filter(|region| region.is_writable && region.segment.key() == key);
        let region = region.ok_or(Error::Malformed("a put with a key that does not allow it"))?;
        let address = region.segment.locate(offset, data.len())?;
        let to = std::ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the range lies in memory that is registered for peers to write.
        unsafe { std::ptr::copy_nonoverlapping(data.as_ptr(), to, data.len()) };
        Ok(())
    }
}
