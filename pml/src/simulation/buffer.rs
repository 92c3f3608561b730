//! The memory that simulated operations borrow. It outlives the run, so that a use after an
//! operation has ended shows as wrong bytes.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::LazyLock;

use byway_btl::gpu::{After, GpuBuffer};
use byway_btl::{Convertor, Strided};
use fastrand::Rng;

use super::gpu;
use super::network::Network;

/// No buffer is longer.
pub const LONGEST: usize = 5 << 20;
/// What memory holds when nothing may use it.
pub const POISON: u8 = 0xEE;
/// The bytes between two blocks of a strided buffer.
const GAP: usize = 8;

/// Some bytes that are unlike any others.
pub fn noise(rng: &mut Rng, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; LONGEST + (1 << 16)];
        Rng::with_seed(0).fill(&mut bytes);
        bytes
    });
    &NOISE[rng.usize(..1 << 16)..][..len]
}

pub fn is_poisoned(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| chunk == &[POISON; 4096][..chunk.len()])
}

/// Dropping one poisons it, and leaves its memory in the [`Graveyard`].
pub struct Buffer {
    bytes: Vec<u8>,
    layout: Option<Box<Strided>>,
    /// The same bytes, if they are a GPU's.
    on_gpu: Option<GpuBuffer>,
}

impl Buffer {
    /// Room for `len` bytes, which now and then has a gap in the middle.
    pub fn new(rng: &mut Rng, len: usize) -> Self {
        Self::in_blocks(len, if len.is_multiple_of(16) && rng.bool() { 2 } else { 1 })
    }

    fn in_blocks(len: usize, blocks: usize) -> Self {
        let layout = (len > 0 && blocks > 1)
            .then(|| Strided::of::<u8>(len / blocks, &[(blocks, len / blocks + GAP)]).unwrap());
        let bytes = poisoned(layout.map_or(len, |it| it.extent()));
        Self { bytes, layout: layout.map(Box::new), on_gpu: None }
    }

    /// Now and then makes it a GPU's, on which a kernel may still be writing it.
    pub fn anywhere(mut self) -> Self {
        if gpu::is_chosen() {
            let after = gpu::is_chosen().then(|| gpu::write_late(&mut self.bytes).into());
            let layout = self.layout.as_deref().copied();
            // SAFETY: the graveyard keeps the bytes.
            let whole = unsafe { gpu::buffer(&mut self.bytes[..], ()) };
            let view = layout.map_or(whole.clone(), |it| whole.strided(0, &it).unwrap());
            self.on_gpu = Some(view.after(after.unwrap_or(After::Nothing)));
        }
        self
    }

    pub fn holding(rng: &mut Rng, bytes: &[u8]) -> Self {
        Self::new(rng, bytes.len()).filled(bytes)
    }

    /// As [`holding`](Self::holding), but it may have more gaps, and have them inside elements.
    pub fn scattering(rng: &mut Rng, bytes: &[u8]) -> Self {
        let blocks = (1..=rng.usize(1..6)).rfind(|&it| bytes.len().is_multiple_of(it));
        Self::in_blocks(bytes.len(), blocks.filter(|_| rng.bool()).unwrap_or(1)).filled(bytes)
    }

    fn filled(mut self, bytes: &[u8]) -> Self {
        // SAFETY: the convertor describes the buffer's own bytes.
        unsafe { self.convertor().unpack(bytes) };
        self
    }

    pub fn convertor(&mut self) -> Convertor {
        match &self.layout {
            _ if let Some(view) = &self.on_gpu => view.convertor(),
            Some(layout) => Convertor::strided(self.bytes.as_mut_ptr(), layout),
            None => Convertor::contiguous(self.bytes.as_mut_ptr(), self.bytes.len()),
        }
    }

    pub fn contiguous(bytes: &[u8]) -> Self {
        Self::in_blocks(bytes.len(), 1).filled(bytes)
    }

    /// All of a buffer that is contiguous.
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// Its packed bytes. This checks that the gaps are untouched.
    pub fn contents(&self) -> Cow<'_, [u8]> {
        let Some(block) = self.layout.as_ref().map(|it| it.block_len()) else {
            return self.bytes[..].into();
        };
        let strides = self.bytes.chunks(block + GAP);
        assert!(strides.clone().all(|it| is_poisoned(&it[block..])), "a gap was written");
        Vec::from_iter(strides.map(|it| &it[..block])).concat().into()
    }

    /// Whether it starts with these bytes.
    pub fn holds(&self, expected: &[u8]) -> bool {
        self.contents().starts_with(expected)
    }

    pub fn is_strided(&self) -> bool {
        self.layout.is_some()
    }

    pub fn is_on_gpu(&self) -> bool {
        self.on_gpu.is_some()
    }

    /// Whether it is a GPU's, and neither its kernel nor anything else has written it yet.
    pub fn awaits_kernel(&self) -> bool {
        self.is_on_gpu() && is_poisoned(&self.bytes)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        poison(&mut self.bytes);
        let remains = (std::mem::take(&mut self.bytes), (self.layout.take(), self.on_gpu.take()));
        GRAVEYARD.with_borrow_mut(|it| it.buffers.push(remains));
    }
}

pub fn poison(bytes: &mut [u8]) {
    // SAFETY: the range is the slice's own. Unlike `fill`, this is quick in a debug build.
    unsafe { bytes.as_mut_ptr().write_bytes(POISON, bytes.len()) };
}

thread_local!(pub static GRAVEYARD: RefCell<Graveyard> = RefCell::default());

type Descriptions = (Option<Box<Strided>>, Option<GpuBuffer>);

/// The buffers that their callers have had back.
#[derive(Default)]
pub struct Graveyard {
    buffers: Vec<(Vec<u8>, Descriptions)>,
    /// How many are known to be out of the network's reach.
    checked: usize,
    /// Those of earlier runs, by the logarithm of their capacity. Fresh memory is slower.
    spare: [Vec<Vec<u8>>; 32],
}

fn poisoned(len: usize) -> Vec<u8> {
    let capacity = len.next_power_of_two();
    let spare = GRAVEYARD.with_borrow_mut(|it| it.spare[capacity.ilog2() as usize].pop());
    let mut bytes = spare.unwrap_or_else(|| vec![POISON; capacity]);
    // SAFETY: all of the vector's capacity was filled when it was made.
    unsafe { bytes.set_len(len) };
    bytes
}

impl Graveyard {
    pub fn check_newest(&mut self, network: &Network) {
        for (bytes, _) in self.buffers[self.checked..].iter().filter(|it| !it.0.is_empty()) {
            assert!(!network.can_reach(bytes), "a buffer came back while a link could touch it");
        }
        self.checked = self.buffers.len();
    }

    /// Checks all the buffers, and keeps them for the next run.
    pub fn clear(&mut self) {
        for (bytes, _) in self.buffers.drain(..) {
            assert!(is_poisoned(&bytes), "a buffer was written after its operation had ended");
            self.spare[bytes.capacity().ilog2() as usize].push(bytes);
        }
        self.checked = 0;
    }
}
