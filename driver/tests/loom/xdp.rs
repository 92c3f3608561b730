//! An AF_XDP ring, with our producer at one end and our consumer at the other.

#[expect(dead_code, reason = "no kernel asks to be woken here")]
#[path = "../../src/xdp/ring.rs"]
mod ring;

use std::os::fd::AsFd;
use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;
use rustix::net::xdp::XdpRingOffset;

use self::ring::{Consumer, Producer, Ring};

const LAYOUT: XdpRingOffset = XdpRingOffset { producer: 0, consumer: 64, desc: 128, flags: None };

/// The ring has one entry, which is used twice. The cell stands for it and its buffer.
#[test]
fn an_entry_is_read_only_once_it_is_written_and_reused_only_once_it_is_read() {
    crate::check(|| {
        let file = crate::file(256);
        // SAFETY: the file holds an unused ring of one integer.
        let map = || unsafe { Ring::<u64>::map(file.as_fd(), 0, LAYOUT, 1) }.unwrap();
        let (mut producer, mut consumer) = (Producer::new(map()), Consumer::new(map()));
        let ours = Rc::new(Cell::new(0));
        let theirs = ours.clone();
        let consuming = thread::spawn(move || {
            for expected in 1..=2 {
                thread::yield_now();
                if consumer.is_empty() {
                    break;
                }
                assert_eq!((theirs.get(), consumer.pop()), (expected, Some(expected)));
            }
        });
        for entry in 1..=2 {
            producer.produce([entry].into_iter().inspect(|&it| ours.set(it)));
            thread::yield_now();
        }
        consuming.join().unwrap();
    });
}
