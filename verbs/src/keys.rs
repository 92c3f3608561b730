//! A software provider's registrations, and its only access to the memory behind them.
//!
//! A [`Source`] or [`Sink`] is proof that a key, range and right were checked. It borrows the
//! table, so the region cannot be deregistered under it.

use std::collections::hash_map::Entry;
use std::io;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use byway_process::racy;
use foldhash::HashMap;

use crate::{Access, LocalKey, RemoteAddress, RemoteKey, Sge};

struct Region<D> {
    domain: D,
    memory: NonNull<[u8]>,
    access: Access,
}

// SAFETY: the memory belongs to no thread, and is reached only by `memory::copy` and atomics.
unsafe impl<D: Send> Send for Region<D> {}

/// Regions by local key, each in a protection domain `D`. A remote key is the complement of the
/// local one, so using one for the other fails.
pub(crate) struct Keys<D>(HashMap<u32, Region<D>>);

/// Bytes that may be read.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a>(NonNull<[u8]>, PhantomData<&'a ()>);

/// Bytes that may be read and written.
#[derive(Clone, Copy)]
pub(crate) struct Sink<'a>(NonNull<[u8]>, PhantomData<&'a ()>);

#[cfg(target_arch = "x86_64")]
impl Source<'_> {
    /// Another thread or a device may be writing them.
    pub(crate) fn bytes(self) -> NonNull<[u8]> {
        self.0
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(bytes.into(), PhantomData)
    }
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(bytes.into(), PhantomData)
    }
}

impl<D> Default for Keys<D> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<D: Copy + Eq> Keys<D> {
    /// Gives a region keys that say nothing about any other's.
    ///
    /// # Safety
    ///
    /// As for [`Provider::register`](crate::Provider::register), until [`remove`](Self::remove).
    pub(crate) unsafe fn insert(
        &mut self,
        domain: D,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(LocalKey, RemoteKey)> {
        loop {
            let key = getrandom::u32().map_err(io::Error::other)?;
            if let Entry::Vacant(entry) = self.0.entry(key) {
                entry.insert(Region { domain, memory, access });
                return Ok((LocalKey(key), RemoteKey(!key)));
            }
        }
    }

    pub(crate) fn remove(&mut self, key: LocalKey) {
        self.0.remove(&key.0);
    }

    /// A local list to read, if every entry passes.
    pub(crate) fn sources(
        &self,
        domain: D,
        list: impl Iterator<Item = Sge> + Clone,
    ) -> Option<impl Iterator<Item = Source<'_>>> {
        Some(self.local(domain, list, Access::empty())?.map(|bytes| Source(bytes, PhantomData)))
    }

    /// A local list to write, if every entry passes.
    pub(crate) fn sinks(
        &self,
        domain: D,
        list: impl Iterator<Item = Sge> + Clone,
    ) -> Option<impl Iterator<Item = Sink<'_>>> {
        Some(self.local(domain, list, Access::LOCAL_WRITE)?.map(|bytes| Sink(bytes, PhantomData)))
    }

    /// The `len` bytes at `offset` in a local list, if its first entry has them all and passes.
    #[inline(always)]
    pub(crate) fn source_in_first(
        &self,
        domain: D,
        list: &[Sge],
        offset: u32,
        len: u32,
    ) -> Option<Source<'_>> {
        Some(Source(self.in_first(domain, list, offset, len, Access::empty())?, PhantomData))
    }

    /// Writes `bytes` at `offset` in a local list, if every entry that they reach passes.
    #[inline(always)]
    pub(crate) fn scatter(&self, domain: D, list: &[Sge], offset: u32, bytes: &[u8]) -> Option<()> {
        let (len, source) = (bytes.len() as u32, Source::from(bytes));
        match self.in_first(domain, list, offset, len, Access::LOCAL_WRITE) {
            // SAFETY: the key allows a write of as many bytes as the slice has.
            Some(room) => unsafe { racy::copy(bytes.as_ptr(), room.as_ptr().cast(), bytes.len()) },
            None => {
                std::hint::cold_path();
                transfer([source], self.sinks(domain, excerpt(list, offset, len))?);
            }
        }
        Some(())
    }

    #[inline(always)]
    fn in_first(
        &self,
        domain: D,
        list: &[Sge],
        offset: u32,
        len: u32,
        rights: Access,
    ) -> Option<NonNull<[u8]>> {
        let entry =
            list.first().filter(|entry| u64::from(offset) + u64::from(len) <= entry.len.into())?;
        self.check(domain, entry.key.0, entry.address.wrapping_add(offset.into()), len, rights)
    }

    /// What a peer asks to read.
    pub(crate) fn remote_source(
        &self,
        domain: D,
        at: RemoteAddress,
        len: u32,
    ) -> Option<Source<'_>> {
        Some(Source(self.remote(domain, at, len, Access::REMOTE_READ)?, PhantomData))
    }

    /// What a peer asks to write.
    pub(crate) fn remote_sink(&self, domain: D, at: RemoteAddress, len: u32) -> Option<Sink<'_>> {
        let rights = Access::REMOTE_WRITE | Access::LOCAL_WRITE;
        Some(Sink(self.remote(domain, at, len, rights)?, PhantomData))
    }

    /// The aligned word that a peer aims an atomic at.
    pub(crate) fn remote_word(&self, domain: D, at: RemoteAddress) -> Option<&AtomicU64> {
        let rights = Access::REMOTE_ATOMIC | Access::LOCAL_WRITE;
        let word = self.remote(domain, at, 8, rights)?.cast::<AtomicU64>();
        // SAFETY: the word is aligned, and writable for as long as the table is borrowed.
        Some(word).filter(|word| word.is_aligned()).map(|word| unsafe { word.as_ref() })
    }

    fn local(
        &self,
        domain: D,
        list: impl Iterator<Item = Sge> + Clone,
        rights: Access,
    ) -> Option<impl Iterator<Item = NonNull<[u8]>>> {
        let check =
            move |entry: Sge| self.check(domain, entry.key.0, entry.address, entry.len, rights);
        list.clone().all(|entry| check(entry).is_some()).then(|| list.filter_map(check))
    }

    fn remote(
        &self,
        domain: D,
        at: RemoteAddress,
        len: u32,
        rights: Access,
    ) -> Option<NonNull<[u8]>> {
        match len {
            // InfiniBand checks no key for a transfer of no bytes.
            0 => Some(NonNull::from(&[][..])),
            _ => self.check(domain, !at.key.0, at.address, len, rights),
        }
    }

    #[inline(always)]
    fn check(
        &self,
        domain: D,
        key: u32,
        address: u64,
        len: u32,
        rights: Access,
    ) -> Option<NonNull<[u8]>> {
        let region = self.0.get(&key)?;
        let start = region.memory.cast::<u8>();
        let offset = usize::try_from(address).ok()?.checked_sub(start.addr().get())?;
        let within = offset.checked_add(len as usize)? <= region.memory.len();
        (within && region.domain == domain && region.access.contains(rights)).then(|| {
            // SAFETY: the offset is within the region.
            NonNull::slice_from_raw_parts(unsafe { start.add(offset) }, len as usize)
        })
    }
}

/// The entries for the `len` bytes at `offset` in a list, or for as many of them as it has.
pub(crate) fn excerpt(list: &[Sge], offset: u32, len: u32) -> impl Iterator<Item = Sge> + Clone {
    let pieces = list.iter().scan((offset, len), |(skip, left), entry| {
        let skipped = entry.len.min(*skip);
        let len = (entry.len - skipped).min(*left);
        (*skip, *left) = (*skip - skipped, *left - len);
        Some(Sge { address: entry.address + u64::from(skipped), len, key: entry.key })
    });
    pieces.filter(|piece| !piece.is_empty())
}

/// Copies from one list to another, until either runs out.
#[inline(always)]
pub(crate) fn transfer<'a, 'b>(
    sources: impl IntoIterator<Item = Source<'a>>,
    sinks: impl IntoIterator<Item = Sink<'b>>,
) {
    let mut sinks = sinks.into_iter();
    let (mut to, mut room) = (NonNull::<u8>::dangling(), 0);
    for Source(source, _) in sources {
        let (mut from, mut left) = (source.cast::<u8>(), source.len());
        while left > 0 {
            if room == 0 {
                let Some(Sink(sink, _)) = sinks.next() else { return };
                (to, room) = (sink.cast(), sink.len());
            }
            let len = left.min(room);
            // SAFETY: `len` bytes remain of both the source and the sink.
            unsafe {
                racy::copy(from.as_ptr(), to.as_ptr(), len);
                (from, to) = (from.add(len), to.add(len));
            }
            (left, room) = (left - len, room - len);
        }
    }
}
