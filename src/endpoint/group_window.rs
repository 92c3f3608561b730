//! A window at each member of a group, with fences.
//!
//! The members' keys never leave this type, and its fences have a group of their own that no other
//! collective can join in. So when every member is inside [`Endpoint::compute`], each holding its
//! own `GroupWindow` exclusively, nobody can touch any of the windows.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use byway_pml::KeyId;

use super::access::attach;
use super::collective::{allgather, as_member, run};
use super::groups::duplicate_for_fences;
use super::waiter::{Waiter, block};
use crate::{
    Collective, Element, Endpoint, Error, Group, Op, Rank, RemoteWindow, Result, Rights, Window,
};

/// This member's [`Window`], to which it derefs, and a way into every other member's.
///
/// Dropping it revokes the others' access, so end with a [fence](Endpoint::fence).
///
/// ```
/// # use byway::{Job, Rank};
/// let job = Job::join()?;
/// let mut cells = job.group_window(job.world(), job.window(16)?)?;
/// job.compute(&mut cells, |own: &mut [f64]| own[0] = 1.5)?;
///
/// let next = job.window_at(&cells, Rank((job.rank().0 + 1) % job.size()))?;
/// job.put(next, 8, cells.source(0, 8)?)?;
/// assert_eq!(job.compute(&mut cells, |own: &mut [f64]| own[1])?, 1.5);
/// # Ok::<(), byway::Error>(())
/// ```
///
/// No way in outlives the start of a computation:
///
/// ```compile_fail,E0502
/// # let job = byway::Job::join().unwrap();
/// let mut cells = job.group_window(job.world(), job.window(8).unwrap()).unwrap();
/// let own = job.window_at(&cells, job.rank()).unwrap();
/// job.compute(&mut cells, |_: &mut [u8]| job.put(own, 0, &[1_u8]));
/// ```
pub struct GroupWindow<B = ()> {
    /// Each member's key, and its window once that has been used.
    members: Vec<(Vec<u8>, OnceLock<RemoteWindow>)>,
    window: Window<B>,
    /// The members' key to this one's window.
    key: KeyId,
    fences: Group,
    /// A fence has failed, or a computation has not ended, so the members may be out of step, and one may
    /// be computing.
    is_closed: AtomicBool,
}

/// What a member is doing when it meets the others. They must agree.
#[derive(Clone, Copy)]
enum Fence {
    Plain = 1,
    BeforeComputing = 2,
    AfterComputing = 4,
    AfterPanicking = 8,
    /// Its operations may be lost.
    Unflushed = 16,
}

impl<B> GroupWindow<B> {
    pub(super) async fn new(
        waiter: &impl Waiter,
        group: &Group,
        window: Window<B>,
    ) -> Result<Self> {
        // A member that has no key still takes part, so that the others learn of it.
        let key = window.memory_at(waiter.worker()).and_then(|_| window.key(.., Rights::all()));
        let own = key.as_ref().map_or(&[][..], |key| key.as_bytes());
        let (lengths, (fences, keys)) = as_member(waiter, group, async {
            let lengths = allgather(waiter, group, &[own.len()]).await?;
            if lengths.iter().any(|&len| len == 0 || len > usize::from(u16::MAX)) {
                return Err(key
                    .as_ref()
                    .err()
                    .cloned()
                    .unwrap_or(Error::BadKey("another member could not make one")));
            }
            let mut padded = own.to_vec();
            padded.resize(lengths.iter().copied().max().unwrap_or(1), 0);
            Ok((lengths, duplicate_for_fences(waiter, group, &padded).await?))
        })
        .await?;
        let member = |(key, len): (&Vec<u8>, usize)| (key[..len].to_vec(), OnceLock::new());
        let members = keys.iter().zip(lengths).map(member).collect();
        Ok(Self { members, window, key: KeyId(key?.id()), fences, is_closed: false.into() })
    }

    fn check_usable(&self, waiter: &impl Waiter) -> Result<()> {
        self.window.memory_at(waiter.worker())?;
        let broken = Error::Misuse("a fence on this window failed, so it is closed for good");
        if self.is_closed.load(Ordering::Relaxed) { Err(broken) } else { Ok(()) }
    }

    pub(super) async fn member(&self, waiter: &impl Waiter, rank: Rank) -> Result<&RemoteWindow> {
        self.check_usable(waiter)?;
        self.fences.peer(rank)?;
        let (key, slot) = &self.members[rank.0 as usize];
        match slot.get() {
            Some(remote) => Ok(remote),
            None => attach(waiter, |core| core.attach(key))
                .await
                .map(|remote| slot.get_or_init(|| remote)),
        }
    }

    pub(super) async fn fence(&self, waiter: &impl Waiter) -> Result<()> {
        self.check_usable(waiter)?;
        self.meet(waiter, Fence::Plain)
            .await
            .inspect_err(|_| self.is_closed.store(true, Ordering::Relaxed))
    }

    pub(super) async fn compute<T: Element, R>(
        &mut self,
        waiter: &impl Waiter,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        self.check_usable(waiter)?;
        // It stays closed if this fails, unwinds, or is a future that is dropped or forgotten.
        *self.is_closed.get_mut() = true;
        self.meet(waiter, Fence::BeforeComputing).await?;
        let memory = self.window.memory_at(waiter.worker())?;
        let slice = if waiter
            .worker()
            .with(|core| core.keys_to(memory))?
            .iter()
            .any(|&key| key != self.key)
        {
            Err(Error::Misuse("the window has a key besides the group's, which is not revoked"))
        } else {
            // SAFETY: only the members have a key. Each has flushed, and cannot start anything
            // until this member has reached the next fence.
            unsafe { self.window.slice_unchecked(0..self.window.size()) }
        };
        match catch_unwind(AssertUnwindSafe(|| slice.map(work))) {
            Ok(result) => {
                self.meet(waiter, Fence::AfterComputing).await?;
                *self.is_closed.get_mut() = false;
                result
            }
            Err(panic) => {
                // This always fails, here and at the others, who would otherwise wait for ever.
                let _ = self.meet(waiter, Fence::AfterPanicking).await;
                resume_unwind(panic)
            }
        }
    }

    async fn flush(&self, waiter: &impl Waiter) -> Result<()> {
        for index in 0..self.members.len() {
            let Some(remote) = self.members[index].1.get() else { continue };
            waiter.run(|core| core.flush(remote.owner())).await?;
            // The program's own flush may have taken the news that the connection broke.
            let id = remote.id_at(waiter.worker())?;
            waiter.worker().with(|core| core.check_attached(id))??;
        }
        Ok(())
    }

    async fn meet(&self, waiter: &impl Waiter, fence: Fence) -> Result<()> {
        let flushed = as_member(waiter, &self.fences, self.flush(waiter)).await;
        // A member whose flush failed still comes, or the others would wait for ever.
        let own = if flushed.is_ok() { fence } else { Fence::Unflushed };
        let kinds = flushed.and(
            run(waiter, &self.fences, Collective::allreduce(Op::<u8>::Or), vec![own as u8]).await,
        )?;
        if kinds[0] & Fence::Unflushed as u8 != 0 {
            return Err(Error::Misuse("another member could not flush its operations"));
        }
        if kinds[0] & Fence::AfterPanicking as u8 != 0 {
            return Err(Error::Misuse("a member panicked in its computation"));
        }
        let discord = Error::Misuse("some members called `fence` where others called `compute`");
        (kinds == [fence as u8]).then_some(()).ok_or(discord)
    }
}

impl Endpoint {
    /// Opens each member's window to all the others, with every right. Every member calls it, and
    /// their windows may differ in length.
    pub fn group_window<B>(&self, group: &Group, window: Window<B>) -> Result<GroupWindow<B>> {
        block(GroupWindow::new(self, group, window))
    }

    /// A member's window, this one's included. It is attached on first use.
    pub fn window_at<'w, B>(
        &self,
        windows: &'w GroupWindow<B>,
        rank: Rank,
    ) -> Result<&'w RemoteWindow> {
        block(windows.member(self, rank))
    }

    /// Returns when every member has called it, and all their earlier operations are complete. If
    /// it fails, even by a deadline, this member cannot use the windows again.
    pub fn fence<B>(&self, windows: &GroupWindow<B>) -> Result<()> {
        block(windows.fence(self))
    }

    /// Lends `work` this member's window as a slice, between two [fences](Self::fence). Every
    /// member calls it at the same point. If a fence fails, or `work` panics, no member can use the
    /// windows again.
    pub fn compute<B, T: Element, R>(
        &self,
        windows: &mut GroupWindow<B>,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        block(windows.compute(self, work))
    }
}

impl<B> Deref for GroupWindow<B> {
    type Target = Window<B>;

    fn deref(&self) -> &Window<B> {
        &self.window
    }
}

impl<B> std::fmt::Debug for GroupWindow<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GroupWindow({} bytes here, {} members)", self.size(), self.members.len())
    }
}
