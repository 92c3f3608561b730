//! An e1000e ring, and a device that serves one descriptor.

#[expect(dead_code, reason = "a ring uses few of them")]
#[path = "../../src/e1000e/registers.rs"]
mod registers;
#[path = "../../src/e1000e/ring.rs"]
mod ring;

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use self::registers::{BASE_HIGH, BASE_LOW, TAIL};
use self::ring::Ring;
use crate::pci::{Bar, IoAddress, Registers, bar};
use crate::sync::{barrier, read_volatile, write_volatile};

const BUFFER: u64 = 0xb000;
const LEN: u64 = 60;
const DONE: u64 = 1 << 32;

mod device {
    use crate::pci::{Bar, Registers};

    pub struct Device<F> {
        pub function: F,
        pub bar: Bar,
    }

    impl<F> Device<F> {
        pub fn write(&self, register: usize, value: u32) {
            self.bar.write(register, value);
        }
    }
}

fn serve(bar: &Bar, bytes: &Cell<u8>) {
    let [low, high] = [BASE_LOW, BASE_HIGH].map(|register| bar.read::<u32>(register) as usize);
    let [address, word] =
        [0, 8].map(|at| std::ptr::without_provenance_mut((high << 32 | low) + at));
    while bar.read::<u32>(TAIL) == 0 {
        thread::yield_now();
    }
    // SAFETY: both words are integers.
    unsafe {
        assert_eq!([read_volatile::<u64>(address), read_volatile(word)], [BUFFER, LEN]);
        assert_eq!(bytes.replace(2), 1);
        barrier::before_publishing();
        write_volatile(word, LEN | DONE);
    }
}

#[test]
fn the_doorbell_hands_over_a_descriptor_and_its_buffer_and_the_status_hands_them_back() {
    crate::check(|| {
        let (mut ring, bytes) = (Ring::new(0, 8).unwrap(), Rc::new(Cell::new(0)));
        let mut device = device::Device { function: (), bar: bar() };
        // SAFETY: the device's thread is joined before the ring is dropped.
        unsafe { ring.attach(&mut device, 0) }.unwrap();
        let (bar, devices) = (device.bar.clone(), bytes.clone());
        let serving = thread::spawn(move || serve(&bar, &devices));

        bytes.set(1);
        ring.push(IoAddress(BUFFER), LEN, Some(&bytes));
        ring.ring_doorbell(&device);
        loop {
            let Some(completion) = ring.completed() else {
                thread::yield_now();
                continue;
            };
            assert_eq!((completion.word, completion.take().get()), (LEN | DONE, 2));
            break;
        }
        serving.join().unwrap();
    });
}
