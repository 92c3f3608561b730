//! The tables in which handles find their objects, with no lock.
//!
//! An object lives, and its handle stays valid, until the program has freed it and the library keeps it no longer.

use std::collections::LinkedList;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use byway_process::lock;

use crate::abi::{Handle, MPI_ERR_OTHER};
use crate::error::{Error, Result, fail, require};

/// A handle's low bits are its slot. The next six count the slot's uses, so that a stale handle is likely to be noticed.
const SLOTS: u32 = 1 << 20;
const GENERATIONS: u32 = 63 * SLOTS;
/// In either interface, the predefined handles of a kind have different slots, all below this.
const FIRST_FREE: u32 = 1 << 14;

/// What a handle names.
pub trait Object: Sized + Send + Sync + 'static {
    type Handle: Handle;

    fn table() -> &'static Table<Self>;

    /// Makes the object of a predefined handle, when it is first used.
    fn predefined(_: Self::Handle) -> Option<Self> {
        None
    }
}

/// Implements [`Object::table`].
macro_rules! table {
    ($object:ty) => {
        #[inline(always)]
        fn table() -> &'static $crate::handle::Table<Self> {
            static TABLE: $crate::handle::Table<$object> = $crate::handle::Table::new();
            &TABLE
        }
    };
}

pub(crate) use table;

/// It is all zeros at first, so only the pages that are used take any memory.
pub struct Table<T: Object> {
    slots: [AtomicPtr<Entry<T>>; SLOTS as usize],
    used: AtomicUsize,
    /// The last handles of the slots that are free again, oldest first.
    vacated: Mutex<LinkedList<u32>>,
}

#[repr(C)]
struct Entry<T: Object> {
    handle: T::Handle,
    /// How many more times the program may free it. Each stands for a count of the `Arc`.
    lent: AtomicUsize,
    object: T,
}

impl<T: Object> Table<T> {
    pub const fn new() -> Self {
        let slots = [const { AtomicPtr::new(null_mut()) }; SLOTS as usize];
        Self { slots, used: AtomicUsize::new(0), vacated: Mutex::new(LinkedList::new()) }
    }

    #[inline(always)]
    fn slot(&self, handle: T::Handle) -> &AtomicPtr<Entry<T>> {
        &self.slots[(handle.bits() % SLOTS) as usize]
    }

    fn next_handle(&self) -> Result<T::Handle> {
        let mut vacated = lock(&self.vacated);
        if let Some(last) = vacated.pop_front() {
            return Ok(Handle::from_bits(last & !GENERATIONS | (last + SLOTS) & GENERATIONS));
        }
        let (used, noun) = (self.used.load(Ordering::Relaxed) as u32, T::Handle::NOUN);
        let limit = SLOTS - FIRST_FREE;
        require!(used < limit, MPI_ERR_OTHER, "no {noun} can be made while {limit} exist");
        self.used.fetch_add(1, Ordering::Relaxed);
        Ok(Handle::from_bits(3 << 30 | T::Handle::KIND << 26 | (FIRST_FREE + used)))
    }

    /// Gives a predefined handle its object for good, unless another thread has just done so.
    pub fn define(&self, handle: T::Handle, object: T) {
        let entry = Arc::into_raw(Arc::new(Entry { handle, lent: 0.into(), object })).cast_mut();
        let (success, failure) = (Ordering::Release, Ordering::Relaxed);
        if self.slot(handle).compare_exchange(null_mut(), entry, success, failure).is_err() {
            // SAFETY: it was made above, and nothing else has seen it.
            drop(unsafe { Arc::from_raw(entry) });
        }
    }

    /// Makes every handle invalid. The objects are never dropped.
    pub fn abolish(&self) {
        let used = FIRST_FREE as usize + self.used.load(Ordering::Relaxed);
        let filled = self.slots[..used].iter().filter(|it| !it.load(Ordering::Relaxed).is_null());
        filled.for_each(|slot| slot.store(null_mut(), Ordering::Relaxed));
    }
}

impl<T: Object> Drop for Entry<T> {
    fn drop(&mut self) {
        if !is_predefined(self.handle) {
            T::table().slot(self.handle).store(null_mut(), Ordering::Relaxed);
            lock(&T::table().vacated).push_back(self.handle.bits());
        }
    }
}

pub fn is_predefined(handle: impl Handle) -> bool {
    handle.bits() % SLOTS < FIRST_FREE
}

/// An object, for the length of the call that was given its handle. Whatever goes on using it after a wait, in which
/// another thread might free it, must [keep](Self::keep) it.
pub struct Ref<'a, T: Object>(NonNull<Entry<T>>, PhantomData<&'a T>);

impl<T: Object> Clone for Ref<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Object> Copy for Ref<'_, T> {}

// SAFETY: it is a shared reference to an object that is `Sync`.
unsafe impl<T: Object> Send for Ref<'_, T> {}
// SAFETY: likewise.
unsafe impl<T: Object> Sync for Ref<'_, T> {}

impl<'a, T: Object> Ref<'a, T> {
    /// The object of a handle that the program has given. It must not free that meanwhile.
    #[inline(always)]
    pub fn find(handle: T::Handle) -> Option<Self> {
        Self::look_up(handle).or_else(|| Self::define(handle))
    }

    /// The same, where it is an error if there is none. The message calls the handle by `name`.
    #[inline(always)]
    pub fn named(handle: T::Handle, name: &'static &str) -> Result<Self> {
        Self::find(handle).ok_or_else(|| invalid(handle, name))
    }

    /// As [`find`](Self::find), but a predefined object is there only once it has been used.
    #[inline(always)]
    pub fn look_up(handle: T::Handle) -> Option<Self> {
        let entry = NonNull::new(T::table().slot(handle).load(Ordering::Acquire))?;
        Some(Self(entry, PhantomData)).filter(|it| it.handle() == handle)
    }

    #[cold]
    #[inline(never)]
    fn define(handle: T::Handle) -> Option<Self> {
        T::table().define(handle, T::predefined(handle)?);
        Self::look_up(handle)
    }

    #[inline(always)]
    fn entry(self) -> &'a Entry<T> {
        // SAFETY: a slot is cleared before its entry is freed, and MPI forbids a program to free an object
        // while it starts a call with it.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn handle(self) -> T::Handle {
        self.entry().handle
    }

    /// The object, for as long as the call lasts.
    #[inline(always)]
    pub fn get(self) -> &'a T {
        &self.entry().object
    }

    pub fn keep(self) -> Kept<T> {
        // SAFETY: the pointer is that of a living `Arc`.
        unsafe {
            Arc::increment_strong_count(self.0.as_ptr());
            Kept(Arc::from_raw(self.0.as_ptr()))
        }
    }

    /// Gives the program a reference, which it is to free.
    pub fn lend(self) -> T::Handle {
        self.entry().lent.fetch_add(1, Ordering::Relaxed);
        std::mem::forget(self.keep());
        self.handle()
    }

    /// How many times the program may still free it.
    pub fn loans(self) -> usize {
        self.entry().lent.load(Ordering::Relaxed)
    }

    /// Fails unless the program has a reference that it may free.
    pub fn check_lent(self) -> Result {
        let (class, noun) = (T::Handle::CLASS, T::Handle::NOUN);
        match self.loans() {
            0 if is_predefined(self.handle()) => {
                fail!(class, "a predefined {noun} cannot be freed")
            }
            0 => fail!(class, "the {noun} has been freed already"),
            _ => Ok(()),
        }
    }

    /// Takes back a reference that was [lent](Self::lend). The object lasts at least as long as the result.
    pub fn take_back(self) -> Result<Kept<T>> {
        let (lent, order) = (&self.entry().lent, Ordering::Relaxed);
        while lent.fetch_update(order, order, |it| it.checked_sub(1)).is_err() {
            self.check_lent()?;
        }
        // SAFETY: that reference had a count of the `Arc`.
        Ok(Kept(unsafe { Arc::from_raw(self.0.as_ptr()) }))
    }
}

impl<T: Object> Deref for Ref<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.get()
    }
}

/// The error for a handle that names nothing.
#[cold]
#[inline(never)]
pub fn invalid<H: Handle>(handle: H, name: &&str) -> Error {
    let (noun, bits) = (H::NOUN, handle.bits());
    match handle == H::NULL {
        true => Error::new(H::CLASS, format_args!("`{name}` is the null {noun}")),
        false => Error::new(H::CLASS, format_args!("`{name}` is {bits:#x}, which names no {noun}")),
    }
}

/// An object that the library keeps, whether or not the program frees it.
pub struct Kept<T: Object>(Arc<Entry<T>>);

impl<T: Object> Kept<T> {
    /// Gives an object a handle.
    pub fn new(object: T) -> Result<Self> {
        let handle = T::table().next_handle()?;
        let entry = Arc::new(Entry { handle, lent: 0.into(), object });
        T::table().slot(handle).store(Arc::as_ptr(&entry).cast_mut(), Ordering::Release);
        Ok(Self(entry))
    }

    pub fn as_ref(&self) -> Ref<'_, T> {
        Ref(
            NonNull::new(Arc::as_ptr(&self.0).cast_mut()).expect("an `Arc` is not null"),
            PhantomData,
        )
    }

    pub fn handle(&self) -> T::Handle {
        self.0.handle
    }

    /// Gives the program a reference, which it is to free.
    pub fn lend(&self) -> T::Handle {
        self.as_ref().lend()
    }

    /// The same, but that a predefined object is not the program's to free.
    pub fn share(&self) -> T::Handle {
        if is_predefined(self.handle()) { self.handle() } else { self.lend() }
    }
}

impl<T: Object> Clone for Kept<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Object> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.object
    }
}

/// Gives an object a handle, and the program the one reference to it.
pub fn publish<T: Object>(object: T) -> Result<T::Handle> {
    Ok(Kept::new(object)?.lend())
}
