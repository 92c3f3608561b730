//! A window's memory, and a CPU's operations on it: the owner's, or those of a peer that maps it.
//!
//! Peers may write it at any time, so it is reached only through raw pointers and racy accesses.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use byway_btl::gpu::{GpuBuffer, GpuRef};
use byway_btl::{Convertor, Placement, SharedMemory, Source, Target};
use byway_process::racy::{load, store};

use super::mutex::{Control, Process, insist};
use super::{Arena, NOT_ON_GPU};
use crate::mem::{CustomReductions, Number, Op, Reduction};
use crate::sync::barrier;
use crate::types::{Error, KeyId, Result, Rights};
use crate::wire::pages::Blocks;
use crate::wire::{Place, Scope, Site};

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
    /// laid out as the reduction needs.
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
    Shared(Arc<Arena>),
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
    /// If there is one, the view's base is a GPU's address.
    gpu_buffer: Option<GpuBuffer>,
    pub(super) reductions: Option<&'static CustomReductions>,
    pub(super) may_be_unregistered: bool,
    pub(super) is_searchable: bool,
}

impl Memory {
    /// Makes `len` zeroed bytes that local peers can map.
    pub fn allocate(len: usize, placement: Placement, atomics: Atomics) -> Result<Self> {
        Self::within(Arena::allocate(len, 1, placement)?.sparing_descriptors().into(), 0, atomics)
    }

    /// A window over all of an arena, whose atomics take the mutex of this index. Its locks are its own.
    pub fn within(arena: Arc<Arena>, mutex: usize, atomics: Atomics) -> Result<Self> {
        // SAFETY: the arena holds both parts.
        unsafe { Self::new(arena.bytes(), arena.mutex(mutex)?, Backing::Shared(arena), atomics) }
    }

    /// Lets accumulates on it use these reductions too.
    pub fn with_reductions(self, reductions: &'static CustomReductions) -> Self {
        Self { reductions: Some(reductions), ..self }
    }

    /// Has a key that cannot be registered go without RDMA, and warn, where it would fail.
    pub fn registered_if_possible(self) -> Self {
        Self { may_be_unregistered: true, ..self }
    }

    /// Lets whoever has attached one of its keys [attach](crate::Core::attach_covering) any other, by an offset.
    pub fn searchable(self) -> Self {
        Self { is_searchable: true, ..self }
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

    /// Takes over a GPU's bytes, which must lie side by side.
    pub fn on_gpu(buffer: GpuBuffer) -> Result<Self> {
        // SAFETY: the buffer keeps its description.
        let start = unsafe { buffer.convertor().addresses() }.address();
        let start = start.ok_or(Error::Misuse("a window's GPU memory must be contiguous"))?;
        let bytes = std::ptr::slice_from_raw_parts_mut(start, buffer.len());
        // SAFETY: the buffer keeps the bytes, and tells every access that they are not the CPU's to touch.
        let memory = unsafe { Self::adopt(bytes, Box::new(()), Atomics::Lock)? };
        Ok(Self { gpu_buffer: Some(buffer), ..memory })
    }

    /// The bytes, if they are a GPU's.
    pub fn gpu_buffer(&self) -> Option<&GpuBuffer> {
        self.gpu_buffer.as_ref()
    }

    pub(super) fn gpu(&self) -> Option<GpuRef> {
        self.gpu_buffer().map(GpuBuffer::gpu)
    }

    /// Those of a GPU's bytes that are at a place, counted from `start`.
    ///
    /// # Safety
    /// The place must have been checked for `len` bytes.
    pub(super) unsafe fn gpu_view(&self, start: usize, at: Place, len: usize) -> Option<GpuBuffer> {
        let (buffer, Site { offset, layout, .. }) =
            (self.gpu_buffer()?, Site::new(KeyId(0), at, len));
        // SAFETY: passed on to the caller.
        Some(unsafe { buffer.strided_unchecked(start + offset, &layout) })
    }

    /// Some of the bytes, and what must be kept with them if they are a GPU's.
    ///
    /// # Safety
    /// The blocks must lie within the memory.
    pub(super) unsafe fn listed(&self, blocks: &Blocks) -> (Convertor, Option<GpuBuffer>) {
        // SAFETY: passed on to the caller.
        let view = self.gpu_buffer().map(|it| unsafe { it.listed(blocks.as_slice()) });
        (view.as_ref().map_or_else(|| blocks.convertor(), GpuBuffer::convertor), view)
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
        Ok(Self {
            view,
            atomics,
            has_stray_mapping: false.into(),
            len: bytes.len(),
            backing,
            gpu_buffer: None,
            reductions: None,
            may_be_unregistered: false,
            is_searchable: false,
        })
    }

    /// Gives up what was [adopted](Self::adopt) with the bytes, and leaves the window empty.
    pub fn take_owner(&mut self) -> Option<Box<dyn Any + Send + Sync>> {
        let Backing::Private(owner, _) = &mut self.backing else { return None };
        self.len = 0;
        Some(std::mem::replace(owner, Box::new(())))
    }

    /// Fails if the bytes are not the CPU's to address, or if a peer could write them although its keys have ended.
    pub fn check_private(&self) -> Result<()> {
        if self.gpu_buffer.is_some() {
            return Err(Error::Misuse("GPU memory cannot be a slice; read or write it instead"));
        }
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

    /// The bytes, which may be [a GPU's](Self::gpu_buffer).
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.view.base, self.len)
    }

    /// The file that local peers may map, and the control block's offset in it.
    pub(super) fn file(&self) -> Option<(BorrowedFd<'_>, usize)> {
        let Backing::Shared(arena) = &self.backing else { return None };
        Some((arena.file()?, self.view.control.addr() - self.view.base.addr()))
    }

    pub(super) fn scope(&self) -> Scope {
        Scope { start: 0, len: self.len, rights: Rights::all() }
    }

    /// `len` bytes at a place, to send or put from.
    pub fn source<'a>(&'a self, at: Place<'a>, len: usize) -> Result<Source<'a>> {
        self.scope().check(at, len, Rights::READ, 1)?;
        let mut bytes = at.within(self.view.base, len);
        if let Some(buffer) = &self.gpu_buffer {
            let strided =
                Error::Misuse("blocks of GPU memory are sent as a strided view of its buffer");
            let offset = bytes.address().ok_or(strided)?.addr() - self.view.base.addr();
            // SAFETY: the memory keeps the buffer's description.
            bytes = unsafe { buffer.convertor().slice(offset, len) };
        }
        // SAFETY: the place is within the memory, and both are borrowed.
        Ok(unsafe { Source::from_convertor(bytes) })
    }

    /// Copies between a place and a buffer, in the direction that the `right` allows.
    ///
    /// # Safety
    /// The buffer must be valid for that.
    unsafe fn copy(&self, at: Place, buffer: Convertor, right: Rights) -> Result<()> {
        let len = buffer.remaining();
        self.scope().check(at, len, right, 1)?;
        // SAFETY: the place is within the memory, into which no reference leads.
        unsafe {
            let view = self.gpu_view(0, at, len);
            let ours = view.as_ref().map_or(at.within(self.view.base, len), GpuBuffer::convertor);
            let (to, from) = if right == Rights::READ { (buffer, ours) } else { (ours, buffer) };
            Ok(to.copy_in_order(from)?)
        }
    }

    /// Copies out. Whatever the caller goes on to read is then at least as new.
    pub fn read(&self, at: Place, into: Target) -> Result<()> {
        barrier::full();
        // SAFETY: the buffer is borrowed.
        unsafe { self.copy(at, into.into_convertor(), Rights::READ)? };
        barrier::after_observing();
        Ok(())
    }

    /// Copies in.
    pub fn write(&self, at: Place, from: Source) -> Result<()> {
        // SAFETY: the buffer is borrowed.
        unsafe { self.copy(at, from.convertor(), Rights::WRITE)? };
        barrier::full();
        Ok(())
    }

    /// Fails unless the CPU can do atomics on the bytes, and watch them for signals.
    pub(super) fn check_on_host(&self) -> Result<()> {
        self.gpu_buffer.is_none().then_some(()).ok_or(NOT_ON_GPU)
    }

    /// Combines one element atomically, and returns its old value.
    pub fn fetch_op<T: Number>(&self, offset: usize, op: Op<T>, operand: T) -> Result<T> {
        if self.atomics == Atomics::Nic {
            return Err(Error::Misuse(
                "the window's atomics are its NIC's, so a CPU cannot join in",
            ));
        }
        self.check_on_host()?;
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
