//! The harness for fragments: two engines do random work, over mocks that damage some of it.

use std::ops::Range;
use std::sync::Arc;

use byway_btl::testing::fuzz::{Result, Unstructured, one_in, some_bytes};
use byway_btl::testing::{Fault, Mock, Probe, Quirks};
use byway_btl::{Convertor, Strided};

use super::{engine, turn};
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
    key: (KeyId, Vec<u8>),
    requests: Vec<RequestId>,
    /// Our way into the peer's window, and the request for it until that has succeeded.
    attachment: Option<(AttachmentId, Option<RequestId>)>,
    lock: Option<RequestId>,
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
        let key =
            engine.open_key(&adopted.expect("a window").into(), window.inside(), Rights::all());
        let (key, peer, requests) = (key.expect("a key"), Peer::ANY, Vec::new());
        Self { engine, probe, peer, key, requests, attachment: None, lock: None, successes: 0 }
    }

    fn turn(&mut self) {
        turn(&mut self.engine);
        while self.engine.next_call(0, &mut Vec::new()).is_some() {}
        if let Some((id, Some(request))) = self.attachment {
            match self.engine.take(request) {
                Some(Ok(_)) => self.attachment = Some((id, None)),
                Some(Err(_)) => self.detach(),
                None => {}
            }
        }
        self.requests.retain(|&id| {
            self.engine.take(id).map(|outcome| self.successes += outcome.iter().count()).is_none()
        });
    }

    fn detach(&mut self) {
        if let Some((id, request)) = self.attachment.take() {
            self.engine.release_attachment(id);
            self.requests.extend(request.filter(|&request| self.engine.has_request(request)));
        }
        self.lock = None;
    }

    fn message(&mut self, input: &mut Unstructured, data: Convertor) -> Result<()> {
        let tag = Tag(input.int_in_range(0..=1)?);
        let plain = Envelope::new(self.peer, tag);
        let active = Context::ACTIVE.envelope(plain);
        let envelopes = [plain, plain.with_data(1), plain.synchronous(), plain.confirmed(), active];
        // SAFETY: the buffer is this request's alone, and outlives both engines.
        let started = unsafe {
            if input.arbitrary()? {
                self.engine.send(*input.choose(&envelopes)?, data, Mode::NonBlocking)
            } else {
                self.engine.receive((self.peer, tag).into(), data).map(Some)
            }
        };
        self.requests.extend(started.ok().flatten());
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
        let (at, engine): (Place, _) = (*input.choose(&places)?, &mut self.engine);
        // SAFETY: the buffers are this request's alone, are whole words, and outlive both engines.
        let started = unsafe {
            match input.int_in_range(0..=6)? {
                0 => engine.put(id, at, data, Route::Fastest),
                1 => engine.put(id, at, data, Route::InOrder),
                2 => engine.get(id, at, data),
                3 => engine.accumulate(id, at, (Op::<u64>::And, data), None),
                4 => {
                    engine.accumulate(id, at, (Op::<f64>::Product, data), Some(buffer(memory, len)))
                }
                5 => engine.flush(self.peer),
                _ => match self.lock.take() {
                    Some(lock) => engine.unlock(id, lock).map(Some),
                    None => {
                        self.lock = engine.lock(id, LockKind::Exclusive).ok();
                        Ok(self.lock)
                    }
                },
            }
        };
        self.requests.extend(started.ok().flatten());
        Ok(())
    }

    fn act(
        &mut self,
        input: &mut Unstructured,
        far: &Self,
        memory: &mut Vec<Guarded>,
    ) -> Result<()> {
        match (input.int_in_range(0..=31)?, self.attachment) {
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
                    0 => self.engine.attach(&far.key.1),
                    _ => self.engine.attach_by_id(self.peer, far.key.0),
                };
                self.attachment = started.ok().map(|(id, request)| (id, Some(request)));
            }
            (26, _) => self.requests.last().into_iter().for_each(|&id| self.engine.cancel(id)),
            (27, Some((_, None))) => self.detach(),
            (28, _) if one_in(input, 4)? => self.engine.revoke(self.key.0),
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
    near.peer = near.engine.add_peer(&far.engine.address());
    far.peer = far.engine.add_peer(&near.engine.address());
    while near.engine.is_connected(near.peer) == Ok(false) {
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
        side.engine.cut_off(side.peer);
        side.turn();
        assert_eq!(side.requests, [], "requests outlive their peer");
    }
    assert!(memory.iter().all(Guarded::is_intact), "a write went outside its buffer");
    Ok(successes)
}
