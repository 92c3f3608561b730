//! A model of the crate's `sync` module.
//!
//! Each shared address stands for one of loom's atomics, which it draws when it is first used. A
//! volatile access is a relaxed one, so only the barriers order it, as on Arm.

use std::cell::RefCell;
use std::rc::Rc;

use loom::sync::atomic::{AtomicU64, Ordering};

/// More than any test uses.
const WORDS: usize = 16;
/// Every page's size is a multiple of this.
const PAGE: usize = 4096;

// Loom runs all of an execution's threads on the one that calls it.
thread_local! {
    static POOL: RefCell<Vec<(Option<usize>, Rc<AtomicU64>)>> = const { RefCell::new(Vec::new()) };
}

/// Makes the words before any thread starts, as a fresh mapping's zeros are.
pub fn begin_execution() {
    POOL.set((0..WORDS).map(|_| Default::default()).collect());
}

fn word(address: usize) -> Rc<AtomicU64> {
    POOL.with_borrow_mut(|pool| {
        let found = pool.iter_mut().find(|(place, _)| place.is_none_or(|it| it == address));
        let (place, word) = found.expect("the model needs more words");
        *place = Some(address);
        word.clone()
    })
}

/// # Safety
/// `T` must be an integer.
pub unsafe fn read_volatile<T>(from: *const T) -> T {
    let value = word(from.addr()).load(Ordering::Relaxed).to_le_bytes();
    // SAFETY: any bytes are an integer, and this checks that there are enough.
    unsafe { std::mem::transmute_copy(&value) }
}

/// # Safety
/// `T` must be an integer.
pub unsafe fn write_volatile<T>(to: *mut T, value: T) {
    let mut bytes = [0; 8];
    // SAFETY: the room is cut to the size of a `T`, which has no padding.
    unsafe { bytes[..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) };
    word(to.addr()).store(u64::from_le_bytes(bytes), Ordering::Relaxed);
}

pub mod racy {
    pub unsafe fn load<T, const AVX: bool>((base, offset): (*mut u8, usize)) -> T {
        // SAFETY: a register is an integer.
        unsafe { super::read_volatile(base.wrapping_add(offset).cast()) }
    }

    pub unsafe fn store<T, const AVX: bool>((base, offset): (*mut u8, usize), value: T) {
        // SAFETY: a register is an integer.
        unsafe { super::write_volatile(base.wrapping_add(offset).cast(), value) }
    }
}

pub mod barrier {
    use loom::sync::atomic::{Ordering, fence};

    pub fn before_publishing() {
        fence(Ordering::Release);
    }

    pub fn after_observing() {
        fence(Ordering::Acquire);
    }

    pub fn full() {
        fence(Ordering::SeqCst);
    }
}

/// It is known by its place in its page, which is the same through both ends' mappings.
#[repr(transparent)]
pub struct AtomicU32(u32);

impl AtomicU32 {
    fn word(&self) -> Rc<AtomicU64> {
        word(std::ptr::from_ref(self).addr() % PAGE)
    }

    pub fn load(&self, order: Ordering) -> u32 {
        self.word().load(order) as u32
    }

    pub fn store(&self, value: u32, order: Ordering) {
        self.word().store(value.into(), order);
    }
}
