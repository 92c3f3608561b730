//! Accumulates, atomics and signals. Each is atomic on every element that it touches.

use byway_pml::{Access, Action, Reduction, Signal};

use crate::buffer::source_of;
use crate::{
    Buffer, Endpoint, Error, Number, Op, Operands, Place, RemoteWindow, Request, Result, Source,
    Target,
};

impl Endpoint {
    /// Combines numbers into a window, and returns when they may be changed. A
    /// [`flush`](Self::flush) makes the result visible there.
    pub fn accumulate<'a, T: Number>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        operands: impl Into<Operands<'a, T>>,
    ) -> Result<()> {
        self.combine(window, at.into(), operands.into().action(op, None)?)
    }

    /// As [`accumulate`](Self::accumulate), and fills `old` with what each element held before.
    pub fn get_accumulate<'a, T: Number>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        operands: impl Into<Operands<'a, T>>,
        old: impl Into<Target<'a>>,
    ) -> Result<()> {
        self.combine(window, at.into(), operands.into().action(op, Some(old.into()))?)
    }

    #[inline(never)]
    fn combine(&self, window: &RemoteWindow, at: Place, action: Action) -> Result<()> {
        let access = Access::new(window.id_at(&self.worker)?, at, action);
        // SAFETY: the caller borrows the buffers until the outcome is taken.
        self.worker.run(|core, loan| unsafe { core.access(access, loan) })
    }

    /// Starts an [`accumulate`](Self::accumulate) of a buffer of numbers, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_accumulate<'a, T: Number, B: Buffer + AsRef<[T]>>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        buffer: B,
    ) -> Request<'_, B> {
        let (id, at) = (window.id_at(&self.worker), at.into());
        Request::begin(&self.worker, (window.owner(), buffer), source_of, |core, operands, loan| {
            operands
                .address()
                .ok_or(Error::Misuse("the operands of an owned accumulate must be contiguous"))?;
            let action = Action::Accumulate { reduction: Reduction::of(op)?, operands, old: None };
            // SAFETY: the request keeps the buffer until the outcome is taken.
            unsafe { core.access(Access::new(id?, at, action), loan) }
        })
    }

    /// Combines one number into a window, and returns what the element held before.
    #[inline(always)]
    pub fn fetch_op<T: Number>(
        &self,
        window: &RemoteWindow,
        offset: usize,
        op: Op<T>,
        operand: T,
    ) -> Result<T> {
        let id = window.id_at(&self.worker)?;
        if let Some(old) = self.worker.enter()?.core().fetch_op_mapped(id, offset, (op, operand))? {
            return Ok(old);
        }
        let mut old = [operand];
        self.get_accumulate(window, offset, op, &[operand], &mut old).map(|()| old[0])
    }

    /// Replaces an element, and returns what it held before.
    #[inline]
    pub fn swap<T: Number>(&self, window: &RemoteWindow, offset: usize, new: T) -> Result<T> {
        self.fetch_op(window, offset, Op::Replace, new)
    }

    /// Replaces an element if it has the bits of `expected`, and returns what it held before.
    #[inline]
    pub fn compare_swap<T: Number>(
        &self,
        window: &RemoteWindow,
        offset: usize,
        expected: T,
        new: T,
    ) -> Result<T> {
        self.fetch_op(window, offset, Op::ReplaceIf(expected), new)
    }

    /// A [`put`](Self::put), and then an operation on the 64-bit word at `signal`, which becomes
    /// visible only after the data. The owner sees it with [`wait_signal`](Self::wait_signal).
    pub fn put_signal<'a>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        data: impl Into<Source<'a>>,
        (signal, op, operand): (usize, Op<u64>, u64),
    ) -> Result<()> {
        let plain = Access::new(
            window.id_at(&self.worker)?,
            at.into(),
            Action::Put(data.into().convertor()),
        );
        let access = Access { signal: Some(Signal { offset: signal, op, operand }), ..plain };
        // SAFETY: the data is borrowed until the outcome is taken.
        self.worker.run(|core, loan| unsafe { core.access(access, loan) })
    }

    /// Starts a [`put_signal`](Self::put_signal) of a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_put_signal<'a, B: Buffer>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: B,
        (offset, op, operand): (usize, Op<u64>, u64),
    ) -> Request<'_, B> {
        let (id, at, signal) =
            (window.id_at(&self.worker), at.into(), Some(Signal { offset, op, operand }));
        // SAFETY: the request keeps the buffer until the outcome is taken.
        Request::begin(
            &self.worker,
            (window.owner(), buffer),
            source_of,
            |core, data, loan| unsafe {
                core.access(Access { signal, ..Access::new(id?, at, Action::Put(data)) }, loan)
            },
        )
    }
}
