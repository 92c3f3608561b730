//! A ring of legacy descriptors, which works alike in both directions.
//!
//! A descriptor is a buffer's address and a word, whose `DONE` bit the device sets. What each one
//! stands for is kept in private, so that word is all that is ever read back.

use super::device::Device;
use super::registers::{BASE_HIGH, BASE_LOW, DCTL, HEAD, LENGTH, TAIL};
use crate::Result;
use crate::pages::Pages;
use crate::pci::{Function, IoAddress};
use crate::sync::{barrier, read_volatile, write_volatile};

const DESCRIPTOR_LEN: usize = 16;
/// DD, the first bit of the status.
const DONE: u64 = 1 << 32;

/// Descriptors, and a `T` for each whose completion matters.
pub struct Ring<T> {
    descriptors: Pages,
    held: Box<[Option<T>]>,
    /// Where its registers begin.
    registers: usize,
    /// The oldest descriptor that has not been taken back.
    head: usize,
    /// The next one to fill.
    tail: usize,
}

impl<T> Ring<T> {
    /// `size` is a power of two, and at least 8.
    pub fn new(registers: usize, size: usize) -> Result<Self> {
        let descriptors = Pages::new(size * DESCRIPTOR_LEN)?;
        let held = (0..size).map(|_| None).collect();
        Ok(Self { descriptors, held, registers, head: 0, tail: 0 })
    }

    /// Gives the empty ring to a device that is stopped.
    ///
    /// # Safety
    /// The ring must outlive the device.
    pub unsafe fn attach<F: Function>(&self, device: &mut Device<F>, control: u32) -> Result<()> {
        // SAFETY: the pages last as long as the ring.
        let IoAddress(base) = unsafe { device.function.map_dma(self.descriptors.as_ptr()) }?;
        device.write(self.registers + BASE_LOW, base as u32);
        device.write(self.registers + BASE_HIGH, (base >> 32) as u32);
        device.write(self.registers + LENGTH, (self.held.len() * DESCRIPTOR_LEN) as u32);
        device.write(self.registers + HEAD, 0);
        device.write(self.registers + TAIL, 0);
        device.write(self.registers + DCTL, control);
        Ok(())
    }

    /// How many more descriptors fit. One always stays unused, or full would look like empty.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.wrap(self.head.wrapping_sub(self.tail + 1))
    }

    /// Fills a descriptor, for which there must be room. With no `item`, it is taken back along
    /// with the next that has one.
    #[inline(always)]
    pub fn push(&mut self, IoAddress(buffer): IoAddress, word: u64, item: Option<T>) {
        debug_assert!(self.room() > 0);
        let descriptor = self.descriptor(self.tail);
        // SAFETY: the descriptor is within our pages, and is not the device's until the doorbell.
        unsafe {
            write_volatile(descriptor, buffer.to_le());
            write_volatile(descriptor.add(1), word.to_le());
        }
        self.held[self.tail] = item;
        self.tail = self.wrap(self.tail + 1);
    }

    /// Hands the device every descriptor that has been filled.
    #[inline(always)]
    pub fn ring_doorbell<F: Function>(&self, device: &Device<F>) {
        device.write(self.registers + TAIL, self.tail as u32);
    }

    /// The oldest item's descriptor, if the device is done with it.
    #[inline(always)]
    pub fn completed(&mut self) -> Option<Completion<'_, T>> {
        let mut index = self.head;
        while index != self.tail && self.held[index].is_none() {
            index = self.wrap(index + 1);
        }
        if index == self.tail {
            return None;
        }
        // SAFETY: the word is within our pages and aligned, and any value of it is valid.
        let word = unsafe { read_volatile(self.descriptor(index).add(1)) };
        let word = u64::from_le(word);
        barrier::after_observing();
        (word & DONE != 0).then_some(Completion { ring: self, index, word })
    }

    #[inline(always)]
    fn descriptor(&self, index: usize) -> *mut u64 {
        self.descriptors.as_ptr().cast::<u64>().wrapping_byte_add(index * DESCRIPTOR_LEN)
    }

    #[inline(always)]
    fn wrap(&self, index: usize) -> usize {
        index & (self.held.len() - 1)
    }
}

/// A descriptor that the device is done with. It stays in its ring unless it is taken.
pub struct Completion<'a, T> {
    ring: &'a mut Ring<T>,
    index: usize,
    /// What the device wrote, unchecked.
    pub word: u64,
}

impl<T> Completion<'_, T> {
    #[inline(always)]
    pub fn take(self) -> T {
        self.ring.head = self.ring.wrap(self.index + 1);
        self.ring.held[self.index].take().expect("only a descriptor with an item completes")
    }
}
