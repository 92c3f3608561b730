//! A window's memory, and a CPU's operations on it: the owner's, or those of a peer that maps it.
//!
//! Peers may write it at any time, so it is reached only through raw pointers and racy accesses.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use byway_btl::{Convertor, Placement, SharedMemory, Source, Target};
use byway_process::racy::{load, store};

use super::mutex::{Control, Process, insist};
use crate::mem::{Number, Op, Reduction};
use crate::sync::barrier;
use crate::types::{Error, Result, Rights};
use crate::wire::{Place, Scope};

/// What makes a window's accumulates and atomics atomic. The two do not mix, since a NIC's atomics
/// are not coherent with the CPU's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomics {
    /// One mutex, which peers on any transport can use, and which survives its holder's death.
    #[default]
    Lock,
    /// The owner's first NIC that has atomics. A 64-bit integer sum or swap-if-equal then needs
    /// nothing of the owner's CPU, and anything else is a loop of those. Only peers that are linked
    /// through that NIC can take part.
    Nic,
}

/// A range of a window that this process can address.
#[derive(Clone, Copy)]
pub struct View {
    pub base: *mut u8,
    control: *const Control,
    /// This one, as the mutex knows it.
    process: Process,
}

// SAFETY: a view only points at memory that many threads share, and every use of it is `unsafe`.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// The view of a key's range in a mapping of its window's file, if the file holds what the key
    /// says, and we can take the window's mutex.
    pub fn of_file(
        file: &SharedMemory,
        (start, len): (usize, usize),
        control: usize,
    ) -> Option<Self> {
        let (base, (process, namespace)) = (file.as_ptr().cast::<u8>(), Process::this());
        let is_whole = start.checked_add(len)? <= control
            && control.checked_add(size_of::<Control>())? <= file.as_ptr().len()
            && control.is_multiple_of(align_of::<Control>());
        let control = base.wrapping_add(control).cast::<Control>();
        // SAFETY: the control block is aligned and mapped, and holds only atomics.
        (is_whole
            && namespace != 0
            && unsafe { (*control).namespace.load(Ordering::Acquire) } == namespace)
            .then_some(Self { base: base.wrapping_add(start), control, process })
    }

    /// Whether the owner may be asleep on a signal, as of after our earlier stores.
    ///
    /// # Safety
    /// The view must be alive.
    pub unsafe fn has_sleepers(self) -> bool {
        barrier::full();
        // SAFETY: passed on to the caller.
        unsafe { (*self.control).sleepers.load(Ordering::Relaxed) != 0 }
    }

    /// Combines `operands` into `to`, after copying its old values to `old` if there is one. This
    /// does nothing if the [mutex](Control::try_locked) cannot be had.
    ///
    /// # Safety
    /// The view must be alive, and `to` a checked place in it. All three must be equally long, and
    /// their blocks whole elements.
    pub unsafe fn try_accumulate(
        self,
        to: Convertor,
        reduction: Reduction,
        operands: Convertor,
        old: Option<Convertor>,
    ) -> Option<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            (*self.control).try_locked(self.process, || {
                old.into_iter().for_each(|old| old.copy_from(to));
                reduction.apply(to, operands);
            })
        }
    }

    /// Combines one element, and returns its old value, unless the mutex cannot be had.
    ///
    /// # Safety
    /// The view must be alive, and hold an element at `offset`.
    #[inline(always)]
    pub unsafe fn try_fetch_op<T: Number>(self, offset: usize, op: Op<T>, operand: T) -> Option<T> {
        // SAFETY: passed on to the caller; any bits are a `T`.
        unsafe {
            let element = self.base.add(offset);
            (*self.control).try_locked(self.process, || {
                let old = load::<T, false>(element);
                let new = op.apply(old, operand);
                if op.must_store(&[old], &[new]) {
                    store::<T, false>(element, new);
                }
                old
            })
        }
    }
}

enum Backing {
    /// The bytes and then the control block, and the file by which local peers may map them.
    Shared(#[expect(dead_code, reason = "it is only dropped")] SharedMemory, Option<OwnedFd>),
    /// Someone's bytes, with what owns them, and a control block apart.
    Private(Box<dyn Any + Send + Sync>, #[expect(dead_code, reason = "only dropped")] SharedMemory),
}

/// The memory of one of this process's windows.
pub struct Memory {
    view: View,
    atomics: Atomics,
    /// A peer may have it mapped, whatever became of the keys.
    has_stray_mapping: AtomicBool,
    len: usize,
    backing: Backing,
}

impl Memory {
    /// Makes `len` zeroed bytes that local peers can map.
    pub fn allocate(len: usize, placement: Placement, atomics: Atomics) -> Result<Self> {
        let control = len.checked_next_multiple_of(align_of::<Control>()).unwrap_or(usize::MAX);
        let size = control.saturating_add(size_of::<Control>());
        let (mapping, file) = SharedMemory::allocate("byway-window", size, placement)?;
        let base = mapping.as_ptr().cast::<u8>();
        let (control, backing) = (base.wrapping_add(control), Backing::Shared(mapping, file));
        // SAFETY: the fresh mapping holds both parts.
        unsafe {
            Self::new(std::ptr::slice_from_raw_parts_mut(base, len), control, backing, atomics)
        }
    }

    /// Takes over bytes that exist already, and `owner`, which [`take_owner`](Self::take_owner)
    /// gives back.
    ///
    /// # Safety
    /// Each byte that a key covers, or that is reached locally, must stay valid for that access, with
    /// no reference to it, while the access can be made. The rest are not touched, and need not exist.
    pub unsafe fn adopt(
        bytes: *mut [u8],
        owner: Box<dyn Any + Send + Sync>,
        atomics: Atomics,
    ) -> Result<Self> {
        let (mapping, _) =
            SharedMemory::allocate("byway-lock", size_of::<Control>(), Placement::default())?;
        let control = mapping.as_ptr().cast();
        // SAFETY: the fresh mapping holds a control block, and the caller gives the bytes.
        unsafe { Self::new(bytes, control, Backing::Private(owner, mapping), atomics) }
    }

    unsafe fn new(
        bytes: *mut [u8],
        control: *mut u8,
        backing: Backing,
        atomics: Atomics,
    ) -> Result<Self> {
        let (process, namespace) = Process::this();
        let view = View { base: bytes.cast(), control: control.cast(), process };
        // SAFETY: the caller gives aligned memory that `backing` keeps, and zeros are a `Control`.
        unsafe { (*view.control).namespace.store(namespace, Ordering::Release) };
        Ok(Self { view, atomics, has_stray_mapping: false.into(), len: bytes.len(), backing })
    }

    /// Gives up what was [adopted](Self::adopt) with the bytes, and leaves the window empty.
    pub fn take_owner(&mut self) -> Option<Box<dyn Any + Send + Sync>> {
        let Backing::Private(owner, _) = &mut self.backing else { return None };
        self.len = 0;
        Some(std::mem::replace(owner, Box::new(())))
    }

    /// Fails if a peer could write the bytes although its keys have ended.
    pub fn check_private(&self) -> Result<()> {
        let stray =
            Error::Misuse("a peer was cut off with the window mapped, and may still write it");
        (!self.has_stray_mapping.load(Ordering::Relaxed)).then_some(()).ok_or(stray)
    }

    /// Notes that a peer which may have mapped the window has been cut off.
    pub(super) fn note_stray_mapping(&self) {
        self.has_stray_mapping.fetch_or(self.file().is_some(), Ordering::Relaxed);
    }

    pub(super) fn atomics(&self) -> Atomics {
        self.atomics
    }

    /// The view of the bytes from `start` on.
    pub(super) fn view_from(&self, start: usize) -> View {
        View { base: self.view.base.wrapping_add(start), ..self.view }
    }

    /// The bytes.
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.view.base, self.len)
    }

    /// The file that local peers may map, and the control block's offset in it.
    pub(super) fn file(&self) -> Option<(BorrowedFd<'_>, usize)> {
        let Backing::Shared(_, Some(file)) = &self.backing else { return None };
        Some((file.as_fd(), self.view.control.addr() - self.view.base.addr()))
    }

    pub(super) fn scope(&self) -> Scope {
        Scope { start: 0, len: self.len, rights: Rights::all() }
    }

    /// `len` bytes at a place, to send or put from.
    pub fn source<'a>(&'a self, at: Place<'a>, len: usize) -> Result<Source<'a>> {
        self.scope().check(at, len, Rights::READ, 1)?;
        // SAFETY: the place is within the memory, and both are borrowed.
        Ok(unsafe { Source::from_convertor(at.within(self.view.base, len)) })
    }

    /// Copies out. Whatever the caller goes on to read is then at least as new.
    pub fn read(&self, at: Place, into: Target) -> Result<()> {
        let from = self.source(at, into.len())?;
        barrier::full();
        // SAFETY: both sides are borrowed, and equally long.
        unsafe { into.into_convertor().copy_from(from.convertor()) };
        barrier::after_observing();
        Ok(())
    }

    /// Copies in.
    pub fn write(&self, at: Place, from: Source) -> Result<()> {
        self.scope().check(at, from.len(), Rights::WRITE, 1)?;
        // SAFETY: the place is within the memory, into which no reference leads.
        unsafe { at.within(self.view.base, from.len()).copy_from(from.convertor()) };
        barrier::full();
        Ok(())
    }

    /// Combines one element atomically, and returns its old value.
    pub fn fetch_op<T: Number>(&self, offset: usize, op: Op<T>, operand: T) -> Result<T> {
        if self.atomics == Atomics::Nic {
            return Err(Error::Misuse(
                "the window's atomics are its NIC's, so a CPU cannot join in",
            ));
        }
        op.check()?;
        self.scope().check(offset.into(), size_of::<T>(), Rights::ATOMIC, size_of::<T>())?;
        // SAFETY: the element is within the memory.
        Ok(insist(|| unsafe { self.view.try_fetch_op(offset, op, operand) }))
    }

    fn control(&self) -> &Control {
        // SAFETY: the memory keeps its control block.
        unsafe { &*self.view.control }
    }

    /// Changes the count of the waits for a signal that may be asleep. Either a later look at the word
    /// sees the signal, or its origin [sees the count](View::has_sleepers).
    pub(super) fn count_sleeper(&self, change: i32) {
        self.control().sleepers.fetch_add(change.cast_unsigned(), Ordering::SeqCst);
        // Only on x86 is every atomic addition a full barrier too.
        if !cfg!(target_arch = "x86_64") {
            barrier::full();
        }
    }

    /// The word at `offset`. Unless it `is_locked`, it may show half of a change. If it is, there is
    /// none when the mutex cannot be had.
    ///
    /// # Safety
    /// The word must lie within the memory.
    pub(super) unsafe fn read_word(&self, offset: usize, is_locked: bool) -> Option<u64> {
        // SAFETY: passed on to the caller.
        let read = || unsafe { load::<u64, false>(self.view.base.add(offset)) };
        if is_locked { self.control().try_locked(self.view.process, read) } else { Some(read()) }
    }
}
