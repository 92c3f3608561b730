//! Two ends of `sm`, each of which sleeps whenever it has nothing to do.

use std::rc::Rc;
use std::time::Instant;

use byway_btl::*;
use loom::cell::UnsafeCell;
use loom::thread;

use crate::check;
use crate::sm::Sm;

const SLOTS: usize = 2;
/// A sleeper that has let the other end run this often will never be woken.
const TURNS: usize = 30;

/// Stands for the bytes of each slot, so that loom finds any access that races with another.
type Slots = Rc<[UnsafeCell<()>; SLOTS]>;

struct Reader {
    slots: Slots,
    count: usize,
}

// SAFETY: it gives no landing.
unsafe impl Sink for Reader {
    fn fragment(&mut self, _: PeerIndex, header: &[u8], payload: &[u8]) -> Appetite {
        self.slots[self.count % SLOTS].with(|_| ());
        assert_eq!((header, payload), (&b"head"[..], &[self.count as u8][..]));
        self.count += 1;
        Appetite::More
    }

    fn landing(&mut self, _: PeerIndex, _: &[u8], _: usize) -> Option<*mut u8> {
        None
    }

    fn landed(&mut self, _: PeerIndex, _: &[u8], _: usize) {}

    fn completed(&mut self, _: PeerIndex, _: Token, _: u64) {}

    fn link_up(&mut self, _: PeerIndex, _: Link) {}

    fn link_down(&mut self, _: PeerIndex, _: Link, error: Error) {
        panic!("{error}");
    }
}

struct End {
    sm: Sm,
    link: Link,
    reader: Reader,
    outbound: Slots,
    sent: usize,
}

fn pair() -> [End; 2] {
    let offer = |role| {
        // SAFETY: its card goes to the other end alone.
        let mut sm = unsafe { Sm::open(SLOTS as u32) }.unwrap();
        let contact = Contact::new(PeerIndex(0), role, Path::Unix { pid: None });
        let (link, card) = sm.offer(contact).unwrap();
        ((sm, link), card)
    };
    let ((near, call), (far, answer)) = (offer(Role::Initiator), offer(Role::Acceptor));
    let [there, back] = [(); 2].map(|()| Slots::default());
    let ends = [(near, answer, there.clone(), back.clone()), (far, call, back, there)];
    ends.map(|((mut sm, link), card, outbound, slots)| {
        sm.connect(link, card).unwrap();
        End { sm, link, reader: Reader { slots, count: 0 }, outbound, sent: 0 }
    })
}

impl End {
    /// Waits as the PML does: it polls, looks, arms, and sleeps.
    fn until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        loop {
            self.sm.poll(Instant::now(), &mut self.reader);
            if is_done(self) {
                return;
            }
            let is_asleep = self.sm.arm() != Armed::Busy;
            let mut turns = (0..TURNS).map(|_| thread::yield_now());
            let is_raised =
                || sleep_on([self.sm.signal().unwrap()], Some(Instant::now())) == [true];
            assert!(turns.any(|()| !is_asleep || is_raised()), "a wake-up was lost");
        }
    }

    fn send(&mut self) {
        self.until(|Self { sm, link, outbound, sent, .. }| {
            let Some((descriptor, payload)) = sm.alloc(*link, b"head", 1) else { return false };
            outbound[*sent % SLOTS].with_mut(|_| payload[0] = *sent as u8);
            *sent += 1;
            // SAFETY: the descriptor is fresh, and is not in place.
            unsafe { sm.send(*link, descriptor, Token(0), Urgency::Now) == Posted::Done }
        });
    }

    fn receive(&mut self, total: usize) {
        self.until(|end| end.reader.count >= total);
    }
}

fn run(near: fn(&mut End), far: fn(&mut End)) {
    let [mut ours, mut theirs] = pair();
    let other = thread::spawn(move || far(&mut theirs));
    near(&mut ours);
    other.join().unwrap();
}

/// The last fragment waits for room, and reuses the first one's slot.
fn overfill() {
    run(|end| (0..=SLOTS).for_each(|_| end.send()), |end| end.receive(SLOTS + 1));
}

/// Each end parks and sleeps, and one does so again after a wake-up.
fn converse() {
    let ask = |end: &mut End| {
        end.send();
        end.receive(1);
        end.send();
    };
    run(ask, |end| {
        end.receive(1);
        end.send();
        end.receive(2);
    });
}

#[test]
fn a_full_ring_wakes_its_sender_and_reuses_a_slot_only_once_it_is_read() {
    check(3, true, overfill);
}

#[test]
fn a_full_ring_does_the_same_where_membarrier_is_denied() {
    check(3, false, overfill);
}

#[test]
fn a_fragment_wakes_a_receiver_however_far_it_is_on_its_way_to_sleep() {
    check(3, true, converse);
}

#[test]
fn a_fragment_does_the_same_where_membarrier_is_denied() {
    check(3, false, converse);
}
