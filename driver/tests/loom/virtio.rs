//! Each format of virtqueue, between a driver and a device that are both on their way to sleep.

#[path = "../../src/virtio/packed.rs"]
mod packed;
#[expect(dead_code, reason = "one chain makes one trip")]
#[path = "../../src/virtio/ring.rs"]
mod ring;
#[path = "../../src/virtio/split.rs"]
mod split;

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use self::packed::Packed;
use self::ring::{Part, Queue, Ring};
use self::split::Split;
use crate::pages::Pages;
use crate::pci::{IoAddress, bar};
use crate::sync::{barrier, read_volatile, write_volatile};
use crate::{Pool, check};

const SIZE: u16 = 2;
const WRITTEN: u32 = 60;
/// A packed descriptor's `AVAIL` and `USED` flags, and an event structure's `DISABLE`.
const AVAILABLE: u32 = 1 << 23;
const USED: u32 = 1 << 31;
const DISABLED: u32 = 1 << 16;

#[derive(Clone, Copy)]
enum Format {
    Split,
    EventIndex,
    Packed,
}

/// A device that knows only the ring's first chain, whose id is 0.
#[derive(Clone, Copy)]
struct Device {
    format: Format,
    descriptors: usize,
    driver_area: usize,
    device_area: usize,
}

fn read<T: Into<u32>>(address: usize) -> u32 {
    // SAFETY: the callers' types are integers.
    unsafe { read_volatile::<T>(std::ptr::without_provenance(address)) }.into()
}

fn write<T: Into<u32>>(address: usize, value: T) {
    // SAFETY: the callers' types are integers.
    unsafe { write_volatile(std::ptr::without_provenance_mut(address), value) }
}

impl Device {
    fn set_doorbells(self, are_wanted: bool) {
        let (area, is_quiet) = (self.device_area, u16::from(!are_wanted));
        match self.format {
            Format::Split => write(area, is_quiet),
            Format::EventIndex => write(area + 4 + 8 * usize::from(SIZE), is_quiet.wrapping_neg()),
            Format::Packed => write(area, DISABLED * u32::from(is_quiet)),
        }
    }

    fn has_chain(self) -> bool {
        match self.format {
            Format::Split | Format::EventIndex => read::<u16>(self.driver_area + 2) == 1,
            Format::Packed => read::<u32>(self.descriptors + 12) & AVAILABLE != 0,
        }
    }

    fn use_chain(self) {
        let is_packed = matches!(self.format, Format::Packed);
        write(if is_packed { self.descriptors } else { self.device_area } + 8, WRITTEN);
        barrier::before_publishing();
        match is_packed {
            true => write(self.descriptors + 12, AVAILABLE | USED),
            false => write(self.device_area + 2, 1_u16),
        }
    }

    fn must_interrupt(self) -> bool {
        match self.format {
            Format::Split => read::<u16>(self.driver_area) == 0,
            Format::EventIndex => read::<u16>(self.driver_area + 4 + 2 * usize::from(SIZE)) == 0,
            Format::Packed => read::<u32>(self.driver_area) != DISABLED,
        }
    }

    /// Asks for doorbells and looks once more. If it finds the chain, it says whether it interrupted.
    fn last_look(self, bytes: &Cell<u8>) -> Option<bool> {
        self.set_doorbells(true);
        barrier::full();
        self.has_chain().then(|| {
            barrier::after_observing();
            assert_eq!(bytes.replace(2), 1);
            self.use_chain();
            barrier::full();
            self.must_interrupt()
        })
    }
}

/// A ring, its device, and the bytes of its one buffer.
struct Rig<R> {
    queue: Queue<R, (crate::pci::Bar, usize)>,
    bytes: Rc<Cell<u8>>,
    device: thread::JoinHandle<Option<bool>>,
}

impl<R: Ring> Rig<R> {
    /// Starts the device, and offers it the buffer.
    fn start(ring: R, format: Format) -> Self {
        let (memory, offsets) = ring.memory();
        let [descriptors, driver_area, device_area] = offsets.map(|at| memory.as_ptr().addr() + at);
        let device = Device { format, descriptors, driver_area, device_area };
        device.set_doorbells(false);
        let (mut queue, bytes) = (Queue::new(ring, (bar(), 0), 0), Rc::new(Cell::new(0)));
        let devices = bytes.clone();
        let device = thread::spawn(move || device.last_look(&devices));

        let buffer = Pool::new(1, 128, 0, 128).unwrap().take_buffers(1).next().unwrap();
        bytes.set(1);
        queue.ring.push::<true>(buffer, &[Part { address: IoAddress(0), len: 128 }]);
        queue.kick();
        // The device gets its turn here even if nothing above races with it.
        thread::yield_now();
        Self { queue, bytes, device }
    }

    fn poll(mut self) {
        if let Some(used) = self.queue.ring.pop::<true>().unwrap() {
            assert_eq!((used.len, self.bytes.get()), (WRITTEN as usize, 2));
        }
        let has_served = self.device.join().unwrap().is_some();
        assert!(has_served || self.queue.doorbells == 1, "a doorbell was lost");
    }

    fn sleep(mut self) {
        let (is_asleep, has_interrupted) = (self.queue.arm(), self.device.join().unwrap());
        assert!(!is_asleep || has_interrupted != Some(false), "an interrupt was lost");
    }
}

fn split(format: Format) -> Rig<Split> {
    Rig::start(Split::new(SIZE, matches!(format, Format::EventIndex), Pages::new).unwrap(), format)
}

fn packed() -> Rig<Packed> {
    Rig::start(Packed::new(SIZE, Pages::new).unwrap(), Format::Packed)
}

#[test]
fn a_buffer_goes_to_the_device_and_back_and_no_doorbell_is_lost() {
    check(|| split(Format::Split).poll());
    check(|| split(Format::EventIndex).poll());
    check(|| packed().poll());
}

#[test]
fn a_driver_that_sleeps_is_interrupted() {
    check(|| split(Format::Split).sleep());
    check(|| split(Format::EventIndex).sleep());
    check(|| packed().sleep());
}
