//! A window at each member of a group, with fences.
//!
//! The members' keys never leave this type, and its fences have a group of their own that no other
//! collective can join in. So when every member is inside [`Endpoint::compute`], each holding its
//! own `GroupWindow` exclusively, nobody can touch any of the windows.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use byway_pml::{KeyId, collective};

use crate::{Element, Endpoint, Error, Group, Rank, RemoteWindow, Result, Rights, Window};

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
/// # Ok::<(), byway::StartError>(())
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
    /// A fence has failed, so the members may be out of step, and one may be computing.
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
    fn check_usable(&self, endpoint: &Endpoint) -> Result<()> {
        self.window.memory_at(endpoint)?;
        let broken = Error::Misuse("a fence on this window failed, so it is closed for good");
        if self.is_closed.load(Ordering::Relaxed) { Err(broken) } else { Ok(()) }
    }

    fn meet(&self, endpoint: &Endpoint, fence: Fence) -> Result<()> {
        // A fence that unwinds has failed too, though another member may have passed it.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.agree(endpoint, fence)));
        if !matches!(outcome, Ok(Ok(()))) {
            self.is_closed.store(true, Ordering::Relaxed);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn agree(&self, endpoint: &Endpoint, fence: Fence) -> Result<()> {
        let mut attached = self.members.iter().filter_map(|(_, remote)| remote.get());
        let flushed = attached.try_for_each(|remote| {
            endpoint.flush(remote.owner())?;
            // The program's own flush may have taken the news that the connection broke.
            endpoint.handle.enter()?.check_attached(remote.id_at(endpoint)?)
        });
        // A member whose flush failed still comes, or the others would wait for ever.
        let mut kinds = [if flushed.is_ok() { fence } else { Fence::Unflushed } as u8];
        flushed.and(endpoint.allreduce(&self.fences, &mut kinds, |a, b| a | b))?;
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
        // A member that has no key still takes part, so that the others learn of it.
        let key = window.memory_at(self).and_then(|_| window.key(.., Rights::all()));
        let own = key.as_ref().map_or(&[][..], |key| key.as_bytes());
        let fences = collective::duplicate(&self.handle, group)?;
        let mut lengths = vec![0; group.members().len()];
        self.allgather(&fences, &[own.len()], &mut lengths)?;
        let lengths = || lengths.iter().copied();
        if lengths().any(|len| len == 0 || len > usize::from(u16::MAX)) {
            return key.and(Err(Error::BadKey("another member could not make one")));
        }

        let longest = lengths().max().unwrap_or(1);
        let (mut padded, mut keys) = (own.to_vec(), vec![0; longest * lengths().len()]);
        padded.resize(longest, 0);
        self.allgather(&fences, &padded, &mut keys)?;
        let member = |(key, len): (&[u8], usize)| (key[..len].to_vec(), OnceLock::new());
        let members = keys.chunks(longest).zip(lengths()).map(member).collect();
        Ok(GroupWindow { members, window, key: key?.id, fences, is_closed: false.into() })
    }

    /// A member's window, this one's included. It is attached on first use.
    pub fn window_at<'w, B>(
        &self,
        windows: &'w GroupWindow<B>,
        rank: Rank,
    ) -> Result<&'w RemoteWindow> {
        windows.check_usable(self)?;
        windows.fences.peer(rank)?;
        let (key, slot) = &windows.members[rank.0 as usize];
        match slot.get() {
            Some(remote) => Ok(remote),
            None => self.attach(key).map(|remote| slot.get_or_init(|| remote)),
        }
    }

    /// Returns when every member has called it, and all their earlier operations are complete. If
    /// it fails, even by a deadline, this member cannot use the windows again.
    pub fn fence<B>(&self, windows: &GroupWindow<B>) -> Result<()> {
        windows.check_usable(self)?;
        windows.meet(self, Fence::Plain)
    }

    /// Lends `work` this member's window as a slice, between two [fences](Self::fence). Every
    /// member calls it at the same point. If a fence fails, or `work` panics, no member can use the
    /// windows again.
    pub fn compute<B, T: Element, R>(
        &self,
        windows: &mut GroupWindow<B>,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        windows.check_usable(self)?;
        windows.meet(self, Fence::BeforeComputing)?;
        let window = &mut windows.window;
        let engine = self.handle.enter()?;
        let others =
            engine.count_keys_to(&window.memory) - usize::from(engine.has_key(windows.key));
        drop(engine);
        let slice = if others > 0 {
            Err(Error::Misuse("the window has a key besides the group's, which is not revoked"))
        } else {
            // SAFETY: only the members have a key. Each has flushed, and cannot start anything
            // until this member has reached the next fence.
            unsafe { window.slice_unchecked(0..window.size()) }
        };
        match catch_unwind(AssertUnwindSafe(|| slice.map(work))) {
            Ok(result) => windows.meet(self, Fence::AfterComputing).and(result),
            Err(panic) => {
                // This always fails, here and at the others, who would otherwise wait for ever.
                let _ = windows.meet(self, Fence::AfterPanicking);
                resume_unwind(panic)
            }
        }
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
