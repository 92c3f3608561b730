//! The e1000e driver against a model of its device.

mod faults;
mod lifetime;
mod model;
mod traffic;
mod waking;

use byway_driver::testing::{E1000e, FakeBar, FakeFunction};
use byway_driver::{Frame, Gathered, Mapping, Options, Port, Result};

use self::model::Model;

/// A port, and a hand on its device.
struct Rig {
    port: E1000e<FakeFunction<Model>>,
    device: FakeBar<Model>,
}

impl Rig {
    /// A sound device, with rings of 16 unless `adjust` says otherwise.
    fn new(adjust: impl FnOnce(&mut Options)) -> Self {
        Self::open(Model::default(), adjust).unwrap()
    }

    fn open(model: Model, adjust: impl FnOnce(&mut Options)) -> Result<Self> {
        let mut options = Options::default();
        options.ring_size = 16;
        adjust(&mut options);
        // SAFETY: the model touches only the descriptors and buffers that the driver gives it.
        let (function, device) = unsafe { FakeFunction::new(model) };
        Ok(Self { port: E1000e::open(function, &options)?, device })
    }

    /// Returns the buffers that the frame took.
    fn arrive(&self, frame: &[u8]) -> usize {
        self.device.with(|model, host| model.arrive(host, frame))
    }

    /// Every frame that is waiting.
    fn receive(&mut self) -> Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        assert_eq!(self.port.receive(&mut frames, usize::MAX)?, frames.len());
        let mut pool = self.port.pool();
        let copies = frames.iter().map(|frame| pool.bytes(frame).to_vec()).collect();
        frames.into_iter().for_each(|frame| pool.give(frame));
        Ok(copies)
    }

    fn frames(&mut self, contents: &[Vec<u8>]) -> Vec<Frame> {
        contents.iter().map(|bytes| self.port.pool().copy(bytes).unwrap()).collect()
    }

    fn map(&mut self, memory: &'static [u8]) -> Mapping {
        // SAFETY: the memory lasts for ever.
        unsafe { self.port.map(memory) }.unwrap()
    }

    /// Offers a header of 14 ones, `len` bytes of the mapping, and a trailer of twos.
    fn gather(&mut self, mapping: &Mapping, len: usize, trailer_len: usize) -> Result<usize> {
        let wrapper = self.port.pool().copy(&[vec![1; 14], vec![2; trailer_len]].concat()).unwrap();
        let payload = mapping.payload(0, len).unwrap();
        let mut frames = vec![Gathered { wrapper, header_len: 14, payload }];
        // SAFETY: the mapping is this port's, and its memory lasts for ever.
        let outcome = unsafe { self.port.transmit_gathered(&mut frames) };
        frames.into_iter().for_each(|left| self.port.pool().give(left.wrapper));
        outcome
    }

    fn pause(&self) {
        self.device.with(|model, _| model.is_paused = true);
    }

    /// Lets a paused device transmit some frames.
    fn let_out(&self, count: usize) {
        self.device.with(|model, host| model.transmit(host, count));
    }

    fn take_sent(&self) -> Vec<Vec<u8>> {
        self.device.with(|model, _| std::mem::take(&mut model.sent))
    }
}

/// Bytes that depend on their number and their place.
fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// A frame of each length.
fn patterns(lens: std::ops::Range<usize>) -> Vec<Vec<u8>> {
    lens.map(pattern).collect()
}

/// A frame as it is on the wire.
fn padded(mut frame: Vec<u8>) -> Vec<u8> {
    frame.resize(frame.len().max(60), 0);
    frame
}
