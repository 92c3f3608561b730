//! The list of ranges that one vectored system call takes.
//!
//! The memory may be a window that peers are writing, so it never becomes a slice.

use std::mem::MaybeUninit;

use crate::Convertor;

/// Its storage is within it and is left uninitialised, so it costs little to make one on the stack.
pub(crate) struct Iovecs {
    /// The first `len` are initialised.
    entries: [MaybeUninit<libc::iovec>; Self::CAPACITY],
    len: usize,
    bytes: usize,
}

impl Iovecs {
    /// Linux's `IOV_MAX`.
    pub const CAPACITY: usize = libc::UIO_MAXIOV as usize;

    #[inline(always)]
    pub fn new() -> Self {
        Self { entries: [const { MaybeUninit::uninit() }; Self::CAPACITY], len: 0, bytes: 0 }
    }

    #[inline]
    pub fn entries(&self) -> &[libc::iovec] {
        // SAFETY: `push` has written that many.
        unsafe { self.entries[..self.len].assume_init_ref() }
    }

    /// The bytes in all its ranges.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a range, for which there must be room. One that continues the last is merged with it.
    #[inline]
    pub fn push(&mut self, start: *mut u8, len: usize) {
        self.bytes += len;
        // SAFETY: that many have been written.
        match unsafe { self.entries[..self.len].assume_init_mut() }.last_mut() {
            Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == start.cast() => {
                last.iov_len += len;
            }
            _ => {
                self.entries[self.len].write(libc::iovec { iov_base: start.cast(), iov_len: len });
                self.len += 1;
            }
        }
    }

    /// Adds the first blocks of `data`, at most `count` of them, and says how many bytes that was.
    ///
    /// # Safety
    /// The description of `data` must be alive.
    pub unsafe fn extend(&mut self, mut data: Convertor, count: usize) -> usize {
        let before = self.bytes;
        for _ in 0..count {
            if data.remaining() == 0 {
                break;
            }
            // SAFETY: bytes remain, and the caller keeps the description.
            let block = unsafe { data.stretch() };
            self.push(block.start, block.len);
            data.skip(block.len);
        }
        self.bytes - before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Strided;

    fn ranges(list: &Iovecs) -> Vec<(usize, usize)> {
        list.entries().iter().map(|entry| (entry.iov_base.addr(), entry.iov_len)).collect()
    }

    #[test]
    fn neighbours_merge_and_a_layout_is_cut_at_the_count() {
        let (mut list, at) = (Iovecs::new(), std::ptr::without_provenance_mut);
        list.push(at(90), 4);
        list.push(at(94), 8);
        let layout = Strided::of::<u8>(10, &[(5, 20)]).unwrap();
        let mut data = Convertor::strided(at(100), &layout);
        data.skip(2);
        // SAFETY: the layout is alive.
        assert_eq!(unsafe { list.extend(data, 3) }, 28);
        assert_eq!((ranges(&list), list.bytes()), (vec![(90, 20), (120, 10), (140, 10)], 40));
    }
}
