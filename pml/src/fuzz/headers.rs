//! The harness for fragments: two engines do random work, over mocks that damage some of it.
//! They also forge whole fragments that name real operations, which damage alone would seldom do.

use std::ops::Range;
use std::sync::Arc;

use byway_btl::testing::fuzz::{Result, Unstructured, one_in, some_bytes};
use byway_btl::testing::{Fault, Mock, Probe, Quirks};
use byway_btl::{Convertor, Strided};

use super::{engine, turn};
use crate::engine::Engine;
use crate::wire::{Body, Label, Moved, key};
use crate::*;

/// The bytes on each side of a buffer, and their value. All other bytes start as 0.
const GUARD: usize = 64;
const UNTOUCHED: u8 = 0xa5;
const WINDOW: usize = 40 << 10;

/// Memory between two guards. It is freed only after both engines.
struct Guarded(Vec<u8>);

impl Guarded {
    fn new(len: usize) -> Self {
        Self([&[UNTOUCHED; GUARD][..], &vec![0; len], &[UNTOUCHED; GUARD]].concat())
    }

    fn inside(&self) -> Range<usize> {
        GUARD..self.0.len() - GUARD
    }

    fn is_intact(&self) -> bool {
        self.0[..GUARD] == [UNTOUCHED; GUARD] && self.0[self.inside().end..] == [UNTOUCHED; GUARD]
    }
}

struct Side {
    engine: Engine<Mock<8>>,
    probe: Arc<Probe>,
    peer: Peer,
    window: Arc<Memory>,
    key: (KeyId, Vec<u8>),
    requests: Vec<OpId>,
    /// Our way into the peer's window, and the request for it until that has succeeded.
    attachment: Option<(AttachmentId, Option<OpId>)>,
    lock: Option<OpId>,
    successes: usize,
}

fn buffer(memory: &mut Vec<Guarded>, len: usize) -> Convertor {
    Convertor::contiguous(
        memory.push_mut(Guarded::new(len)).0.as_mut_ptr().wrapping_add(GUARD),
        len,
    )
}

/// A length for each protocol.
fn length(input: &mut Unstructured) -> Result<usize> {
    Ok(input.choose(&[0, 0, 0, 4000, 9000, 33 << 10])? + 8 * input.int_in_range(0..=16)?)
}

fn loan(input: &mut Unstructured) -> Result<Loan> {
    input.choose(&[Loan::Firm, Loan::Cancellable, Loan::Recallable]).copied()
}

impl Side {
    fn new(quirks: &Quirks, lanes: u8, credit: u32, memory: &mut Vec<Guarded>) -> Self {
        let probe = Arc::<Probe>::default();
        let mock = |network| Mock::new(Quirks { network, probe: probe.clone(), ..quirks.clone() });
        let mut engine = engine((0..lanes).map(mock).collect(), credit);
        // The guards are part of the window, and only its key leaves them out.
        let window = memory.push_mut(Guarded::new(WINDOW));
        let bytes = std::ptr::slice_from_raw_parts_mut(window.0.as_mut_ptr(), window.0.len());
        // SAFETY: the bytes outlive both engines, and are read only after them.
        let adopted = unsafe { Memory::adopt(bytes, Box::new(()), Atomics::default()) };
        let (inside, window) = (window.inside(), Arc::new(adopted.expect("a window")));
        let key = engine.core().open_key(None, &window, inside, Rights::all());
        let (key, peer, requests) = (key.expect("a key"), Peer::ANY, Vec::new());
        Self {
            engine,
            probe,
            peer,
            window,
            key,
            requests,
            attachment: None,
            lock: None,
            successes: 0,
        }
    }

    fn turn(&mut self) {
        turn(&mut self.engine);
        while self.engine.core().next_call(0, &mut Vec::new()).is_some() {}
        if let Some((id, Some(request))) = self.attachment {
            match self.engine.core().take(request) {
                Some(Ok(_)) => self.attachment = Some((id, None)),
                Some(Err(_)) => self.detach(),
                None => {}
            }
        }
        self.requests.retain(|&id| {
            self.engine
                .core()
                .take(id)
                .map(|outcome| self.successes += outcome.iter().count())
                .is_none()
        });
    }

    fn detach(&mut self) {
        if let Some((id, request)) = self.attachment.take() {
            self.engine.core().release(id);
            self.requests.extend(request.filter(|&request| self.engine.core().exists(request)));
        }
        self.lock = None;
    }

    fn keep(&mut self, started: crate::Result<Started>) {
        if let Ok(Started::Pending(id)) = started {
            self.requests.push(id);
        }
    }

    /// Cancels, abandons or drops one of the operations.
    fn interrupt(&mut self, input: &mut Unstructured) -> Result<()> {
        let Ok(index) = input.choose_index(self.requests.len()) else { return Ok(()) };
        let (id, mut core) = (self.requests[index], self.engine.core());
        match input.int_in_range(0..=2)? {
            0 => core.cancel(id),
            1 if core.abandon(id).is_none() => {}
            1 => _ = self.requests.remove(index),
            _ => core.orphan(self.requests.remove(index), Box::new(())),
        }
        Ok(())
    }

    /// Sends a fragment that the protocol does not call for.
    fn forge(&mut self, input: &mut Unstructured, far: &Self) -> Result<()> {
        let (Ok(&ours), Ok(&op)) = (input.choose(&self.requests), input.choose(&far.requests))
        else {
            return Ok(());
        };
        let (len, key, flag) = (length(input)?, far.key.0, input.int_in_range(0..=1)?);
        let label = Label { tag: Tag(0), len, data: 0, has_data: 0 };
        let moved = Moved { put: !0, got: len as u64, stored: !0, loaded: !0 };
        let bodies = [
            Body::Rts { label, send: ours, reach: 1, is_tentative: 1, has_keys: flag },
            Body::Matched { send: op, receive: ours, total: len },
            Body::Keys { receive: op },
            Body::Cts { send: op, receive: ours, offset: 0, len, base: 0, total: len },
            Body::Withdraw { send: ours, is_final: flag },
            Body::Withdrawn { send: op },
            Body::Applied { cost: len },
            Body::Attach { op: ours, key },
            Body::AttachCovering { op: ours, key, offset: len },
            Body::Attached { op },
            Body::Reply { op },
            Body::Room { op, sink: ours },
            Body::Skip { sink: op },
            Body::Declined { op },
            Body::Notice { group: key.0, call: len as u64, rank: !0, fault: flag },
            Body::Report { read: !0, written: !0, accumulated: 0, moved, rail: flag },
        ];
        let (packed, digest) = (&self.key.1[..], key::digest(&far.key.1));
        let payload =
            input.choose(&[&[][..], packed, &packed[size_of::<key::Head>()..], &digest])?.to_vec();
        self.engine.parts().0.channels.post_with(self.peer, *input.choose(&bodies)?, payload);
        Ok(())
    }

    fn message(&mut self, input: &mut Unstructured, data: Convertor) -> Result<()> {
        let tag = Tag(input.int_in_range(0..=1)?);
        let plain = Envelope::new(self.peer, tag);
        let active = Context::ACTIVE.envelope(plain);
        let envelopes = [plain, plain.with_data(1), plain.synchronous(), plain.confirmed(), active];
        // SAFETY: the buffer is this request's alone, and outlives both engines.
        let started = unsafe {
            if input.arbitrary()? {
                self.engine.core().send(
                    *input.choose(&envelopes)?,
                    data,
                    Mode::NonBlocking,
                    loan(input)?,
                )
            } else {
                self.engine
                    .core()
                    .receive_returnably((self.peer, tag).into(), data, loan(input)?)
                    .map(Started::Pending)
            }
        };
        self.keep(started);
        Ok(())
    }

    /// Moves the pages at both ends of the two keys' ranges, in two layers.
    fn pages(&mut self, input: &mut Unstructured, remote: AttachmentId) -> Result<()> {
        let block = *input.choose(&[8, 4096])?;
        let page = Strided::of::<u8>(block, &[(2, WINDOW / 2)]).expect("a small layout");
        let indices = Vec::from_iter((1..WINDOW / 2 / block).rev().take(40).chain([0]));
        let [ours, theirs] = [GUARD, 0].map(|offset| Paging::strided(offset, block, &page));
        let pages = Pages::by_index((&ours, &indices), (&theirs, &indices)).expect("they fit");
        let access = PagedAccess {
            direction: *input.choose(&[Direction::Read, Direction::Write])?,
            parts: vec![(&self.window, remote, &pages)],
            notification: input.arbitrary::<bool>()?.then_some((Tag(1), &[])),
            timeout: None,
            after: None,
        };
        let started = self.engine.core().transfer(&access).map(Started::Pending);
        self.keep(started);
        Ok(())
    }

    fn access(
        &mut self,
        input: &mut Unstructured,
        (id, data): (AttachmentId, Convertor),
        memory: &mut Vec<Guarded>,
    ) -> Result<()> {
        let len = data.remaining();
        let layout = Strided::of::<u64>(1, &[(len / 8, 2)]).expect("a small layout");
        // At either end of the key's range, where a small error crosses into a guard.
        let offset = |extent| WINDOW.saturating_sub(extent);
        let places = [0.into(), offset(len).into(), (offset(layout.extent()), &layout).into()];
        let (at, mut core): (Place, _) = (*input.choose(&places)?, self.engine.core());
        let accumulate = |reduction: crate::Result<_>, old| Action::Accumulate {
            reduction: reduction.expect("it suits its type"),
            operands: data,
            old,
        };
        let signal = Signal { offset: WINDOW - 8, op: Op::Sum, operand: 1 };
        let choice = input.int_in_range(0..=7)?;
        let action = match choice {
            0 | 1 => Action::Put(data),
            2 => Action::Get(data),
            3 => accumulate(Reduction::of(Op::<u64>::And), None),
            _ => accumulate(Reduction::of(Op::<f64>::Product), Some(buffer(memory, len))),
        };
        let access =
            Access { signal: (choice == 1).then_some(signal), ..Access::new(id, at, action) };
        let started = match choice {
            // SAFETY: the buffers are this access's alone, are whole words, and outlive both engines.
            0..=4 => unsafe { core.access(access, loan(input)?) },
            5 => core.flush(self.peer),
            6 => return self.pages(input, id),
            _ => match self.lock.take() {
                Some(lock) => core.unlock(id, lock),
                None => core
                    .lock(id, LockKind::Exclusive)
                    .inspect(|&it| self.lock = Some(it))
                    .map(Started::Pending),
            },
        };
        self.keep(started);
        Ok(())
    }

    fn act(
        &mut self,
        input: &mut Unstructured,
        far: &Self,
        memory: &mut Vec<Guarded>,
    ) -> Result<()> {
        match (input.int_in_range(0..=34)?, self.attachment) {
            (0..=11, _) => {
                let data = buffer(memory, length(input)?);
                self.message(input, data)?;
            }
            (12..=25, Some((id, None))) => {
                let data = buffer(memory, length(input)?);
                self.access(input, (id, data), memory)?;
            }
            (choice @ 12..=25, None) => {
                let started = match choice % 2 {
                    0 => self.engine.core().attach(&far.key.1),
                    _ => self.engine.core().attach_by_id(self.peer, far.key.0),
                };
                self.attachment = started.ok().map(|(id, request)| (id, Some(request)));
            }
            (26 | 32 | 33, _) => self.interrupt(input)?,
            (34, _) => self.forge(input, far)?,
            (27, Some((_, None))) => self.detach(),
            (28, _) if one_in(input, 4)? => {
                let started = self.engine.core().revoke(&[self.key.0]);
                self.engine.core().forget(started);
            }
            (29..=31, _) => {
                let mut recipes = self.probe.recipes.lock().expect("no mock has panicked");
                recipes.extend(vec![Vec::new(); input.int_in_range(0..=2)?]);
                recipes.push_back(some_bytes(input, 24)?.into());
            }
            _ => {}
        }
        Ok(())
    }
}

/// No fragment may cause a panic, reach past a buffer or a key, or keep a request from ending.
pub fn headers(input: &mut Unstructured) -> Result<usize> {
    let (in_place, put, get) = input.arbitrary()?;
    let depth = *input.choose(&[16, 1])?;
    let quirks =
        Quirks { in_place, put, get, depth, fault: Some(Fault::Mangle), ..Quirks::default() };
    let (lanes, credit) = (input.int_in_range(1..=2)?, *input.choose(&[64 << 10, 300])?);
    let mut memory = Vec::new();
    let [mut near, mut far] = [(); 2].map(|()| Side::new(&quirks, lanes, credit, &mut memory));
    near.peer = near.engine.core().add_peer(&far.engine.core().address());
    far.peer = far.engine.core().add_peer(&near.engine.core().address());
    while near.engine.core().is_connected(near.peer) == Ok(false) {
        turn(&mut far.engine);
        turn(&mut near.engine);
    }
    turn(&mut far.engine);
    for _ in 0..input.len().min(100) {
        if input.arbitrary()? {
            std::mem::swap(&mut near, &mut far);
        }
        near.act(input, &far, &mut memory)?;
        near.turn();
    }
    for _ in 0..8 {
        near.turn();
        far.turn();
    }
    let successes = near.successes + far.successes;
    for mut side in [near, far] {
        side.engine.core().cut_off(side.peer);
        side.turn();
        assert_eq!(side.requests, [], "requests outlive their peer");
    }
    assert!(memory.iter().all(Guarded::is_intact), "a write went outside its buffer");
    Ok(successes)
}
