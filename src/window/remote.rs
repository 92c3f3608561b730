//! A peer's window, and the numbers that are combined into one.

use byway_pml::{Action, AttachmentId, Reduction};

use crate::transport::{Worker, WorkerRef};
use crate::{Error, Number, Op, Peer, Result, Source, Strided, Target};

/// The part of a peer's [`Window`](crate::Window) that a key opens, as the endpoint that
/// [attached](crate::Endpoint::attach) it sees it.
///
/// A [`Place`](crate::Place) in it is an offset in bytes, or an offset and a [`Strided`] layout.
/// An operation that is refused has changed nothing, and later ones are unharmed.
pub struct RemoteWindow {
    worker: WorkerRef,
    id: AttachmentId,
    owner: Peer,
    len: usize,
}

impl RemoteWindow {
    /// Takes charge of an attachment, which may be under way. Its size is then 0.
    #[doc(hidden)]
    pub fn new(worker: &Worker, id: AttachmentId) -> Result<Self> {
        let (owner, len) = worker.with(|core| core.describe_attachment(id))?;
        Ok(Self { worker: worker.reference(), id, owner, len })
    }

    /// Notes the length that the owner has given.
    pub(crate) fn learn_size(&mut self) -> Result<()> {
        self.worker.with(|core| self.len = core.describe_attachment(self.id).1)
    }

    /// The attachment, if it is this worker's.
    #[doc(hidden)]
    #[inline(always)]
    pub fn id_at(&self, worker: &Worker) -> Result<AttachmentId> {
        if !worker.is_behind(&self.worker) {
            return Err(Error::Misuse("another endpoint attached the window"));
        }
        Ok(self.id)
    }

    pub(crate) fn parts(&self) -> (&WorkerRef, AttachmentId) {
        (&self.worker, self.id)
    }

    /// The peer whose memory it is.
    #[inline]
    pub fn owner(&self) -> Peer {
        self.owner
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for RemoteWindow {
    fn drop(&mut self) {
        let id = self.id;
        self.worker.clean_up(move |core| core.release(id));
    }
}

impl std::fmt::Debug for RemoteWindow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RemoteWindow({} bytes of {})", self.len, self.owner)
    }
}

/// The numbers that an origin combines into a window. Slices, arrays and vectors convert into
/// them, as does `(&slice, &layout)`.
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a, T> {
    numbers: &'a [T],
    layout: Option<&'a Strided>,
}

impl<'a, T: Number> Operands<'a, T> {
    /// The accumulate of these numbers, which may fetch the `old` ones.
    pub(crate) fn action(self, op: Op<T>, old: Option<Target>) -> Result<Action> {
        let (operands, old) = (self.source()?.convertor(), old.map(Target::into_convertor));
        Ok(Action::Accumulate { reduction: Reduction::of(op)?, operands, old })
    }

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
