//! Byte vectors for reuse, so that steady traffic allocates nothing.

use byway_btl::Source;

/// The most that idle vectors may hold in all. The rest of a burst goes back to the allocator.
const RETAINED: usize = 8 << 20;
const SMALLEST: usize = 32;

/// Idle vectors, by the logarithm of their capacity.
#[derive(Default)]
pub struct Pool {
    classes: Vec<Vec<Vec<u8>>>,
    retained: usize,
    /// The bytes that have gone back to the allocator, which may not have passed them on.
    freed: usize,
}

impl Pool {
    pub fn freed(&self) -> usize {
        self.freed
    }

    /// A vector that holds `header`, and then all that is left of `data`.
    pub fn pack(&mut self, header: &[u8], data: Source) -> Vec<u8> {
        let len = data.len();
        let mut bytes = self.copy(header, header.len() + len);
        // SAFETY: the data is borrowed, and fills the room that the vector has for it.
        unsafe {
            data.convertor().pack(bytes.as_mut_ptr().add(header.len()), len);
            bytes.set_len(header.len() + len);
        }
        bytes
    }

    /// A copy of `bytes`, with room for `capacity` in all.
    #[inline]
    pub fn copy(&mut self, bytes: &[u8], capacity: usize) -> Vec<u8> {
        if capacity == 0 {
            return Vec::new();
        }
        let capacity = capacity.max(SMALLEST).next_power_of_two();
        let idle = self.classes.get_mut(capacity.ilog2() as usize).and_then(Vec::pop);
        self.retained -= idle.as_ref().map_or(0, Vec::capacity);
        let mut vector = idle.unwrap_or_else(|| Vec::with_capacity(capacity));
        vector.extend_from_slice(bytes);
        vector
    }

    #[inline]
    pub fn recycle(&mut self, mut vector: Vec<u8>) {
        let Some(class) = vector.capacity().checked_ilog2() else { return };
        if self.retained + vector.capacity() <= RETAINED {
            if self.classes.len() <= class as usize {
                self.classes.resize_with(class as usize + 1, Vec::new);
            }
            self.retained += vector.capacity();
            vector.clear();
            self.classes[class as usize].push(vector);
        } else {
            self.freed += vector.capacity();
        }
    }
}
