//! Accumulates, atomics and signals. Each is atomic on every element that it touches.

use byway_btl::Convertor;
use byway_pml::Route;

use crate::{
    Endpoint, Error, Number, Op, Place, RemoteWindow, Request, Result, Scope, Source, Strided,
    Target,
};

/// A longer put is worth RDMA, although its signal must then wait for a flush.
const LONGEST_IN_ORDER: usize = 64 << 10;

/// The numbers that an origin combines into a window. Slices, arrays and vectors convert into
/// them, as does `(&slice, &layout)`.
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a, T> {
    numbers: &'a [T],
    layout: Option<&'a Strided>,
}

impl<'a, T: Number> Operands<'a, T> {
    fn source(self) -> Result<Source<'a>> {
        match self.layout {
            None => Ok(self.numbers.into()),
            Some(layout) if layout.is_aligned_to(size_of::<T>()) => {
                Ok(Source::strided(self.numbers, layout)?)
            }
            Some(_) => Err(Error::Misaligned { element: size_of::<T>() }),
        }
    }
}

impl<'a, T, S: AsRef<[T]> + ?Sized> From<&'a S> for Operands<'a, T> {
    fn from(numbers: &'a S) -> Self {
        Self { numbers: numbers.as_ref(), layout: None }
    }
}

impl<'a, T, S: AsRef<[T]> + ?Sized> From<(&'a S, &'a Strided)> for Operands<'a, T> {
    fn from((numbers, layout): (&'a S, &'a Strided)) -> Self {
        Self { numbers: numbers.as_ref(), layout: Some(layout) }
    }
}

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
        self.combine(window, at.into(), (op, operands.into().source()?), None)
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
        self.combine(window, at.into(), (op, operands.into().source()?), Some(old.into()))
    }

    fn combine<T: Number>(
        &self,
        window: &RemoteWindow,
        at: Place,
        (op, operands): (Op<T>, Source),
        old: Option<Target>,
    ) -> Result<()> {
        let id = window.id_at(self)?;
        if window.has_nic_atomics {
            return self.combine_by_nic(id, at, (op, operands), old);
        }
        let old: Option<Convertor> = old.map(Target::into_convertor);
        let mut engine = self.handle.enter()?;
        // SAFETY: both buffers are borrowed until the outcome is taken, and the operands are `T`s.
        let started = unsafe { engine.accumulate(id, at, (op, operands.convertor()), old)? };
        self.finish(engine, started)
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
        if !window.has_nic_atomics {
            let id = window.id_at(self)?;
            if let Some(old) = self.handle.enter()?.fetch_op_mapped(id, offset, (op, operand))? {
                return Ok(old);
            }
        }
        let mut old = [operand];
        self.combine(window, offset.into(), (op, (&[operand]).into()), Some((&mut old).into()))?;
        Ok(old[0])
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
        let (id, data) = (window.id_at(self)?, data.into());
        self.handle.enter()?.check_accumulate(id, (signal.into(), 8), op, None)?;
        if data.len() <= LONGEST_IN_ORDER && !window.has_nic_atomics {
            self.put_by(window, at.into(), data, Route::InOrder)?;
        } else {
            self.put(window, at, data)?;
            self.flush(window.owner())?;
        }
        self.accumulate(window, signal, op, &[operand])?;
        self.handle.enter()?.nudge(id)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts an [`accumulate`](Endpoint::accumulate). If the window's atomics are a NIC's, it also
    /// waits for it.
    pub fn accumulate<'a, T: Number>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        operands: impl Into<Operands<'scope, T>>,
    ) -> Result<Request<'scope>> {
        self.combine(window, at.into(), (op, operands.into().source()?), None)
    }

    /// Starts a [`get_accumulate`](Endpoint::get_accumulate), with the same proviso.
    pub fn get_accumulate<'a, T: Number>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        operands: impl Into<Operands<'scope, T>>,
        old: impl Into<Target<'scope>>,
    ) -> Result<Request<'scope>> {
        self.combine(window, at.into(), (op, operands.into().source()?), Some(old.into()))
    }

    fn combine<T: Number>(
        &'scope self,
        window: &RemoteWindow,
        at: Place,
        (op, operands): (Op<T>, Source<'scope>),
        old: Option<Target<'scope>>,
    ) -> Result<Request<'scope>> {
        let (endpoint, status) = (self.endpoint(), window.status(operands.len()));
        let id = window.id_at(endpoint)?;
        if window.has_nic_atomics {
            endpoint.combine_by_nic(id, at, (op, operands), old)?;
            return Ok(self.adopt(endpoint.handle.enter()?, None, status));
        }
        let (old, mut engine) = (old.map(Target::into_convertor), endpoint.handle.enter()?);
        // SAFETY: both buffers are borrowed until the scope has taken the outcome.
        let started = unsafe { engine.accumulate(id, at, (op, operands.convertor()), old)? };
        Ok(self.adopt(engine, started, status))
    }
}
