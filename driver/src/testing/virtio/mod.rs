//! A model of a virtio network device.
//!
//! It looks at a queue only when its doorbell rings, and interrupts only when asked to, so a
//! notification that a driver wrongly leaves out stalls the test.

mod queue;

use std::collections::VecDeque;

use self::queue::Queue;
use super::{Device, Host};

const HEADER: usize = 12;
pub const STATUS: usize = 20;
pub const DRIVER_OK: u32 = 4;
/// Where the structures are in bank 0.
pub const NOTIFY: usize = 0x100;
const CONFIG: usize = 0x200;

/// Turns the id and the length of a used chain into those that the device reports.
pub type Lie = fn(u32, u32) -> (u32, u32);

/// The device. Its fields are for a test to set and read.
pub struct VirtioNet {
    /// The features that it offers.
    pub offered: u64,
    /// Its configuration space.
    pub space: [u8; 256],
    /// Its own structure: the address, status, queue pairs and MTU.
    pub config: [u8; 12],
    /// The status register.
    pub status: u32,
    /// It ignores its doorbells, until it is told to [`work`](Self::work).
    pub is_paused: bool,
    /// It uses each batch of transmitted chains in reverse.
    pub is_reordering: bool,
    /// Replaces the id and the length of the next chain that it uses.
    pub lie: Option<Lie>,
    /// The frames that wait for buffers.
    pub inbox: VecDeque<Vec<u8>>,
    /// Takes each frame that it transmits.
    pub wire: Box<dyn FnMut(Vec<u8>) + Send>,
    /// The features that the driver has accepted.
    pub agreed: u64,
    /// The halves of the features, and the queue, that the driver has selected.
    selected: [usize; 3],
    pub(super) queues: [Queue; 2],
}

impl VirtioNet {
    /// The bit of an MTU in its own structure.
    pub const MTU: u64 = 1 << 3;
    /// The bit of mergeable buffers.
    pub const MERGING: u64 = 1 << 15;
    /// The bit of event indices.
    pub const EVENT_INDEX: u64 = 1 << 29;
    /// The bit of DMA through an IOMMU.
    pub const IOMMU: u64 = 1 << 33;
    /// The bit of packed rings.
    pub const PACKED: u64 = 1 << 34;

    /// A device with every feature, and an address that ends in `host`.
    pub fn new(host: u8) -> Self {
        let mut space = [0; 256];
        space[..8].copy_from_slice(&[0xf4, 0x1a, 0x41, 0x10, 0, 0, 0x10, 0]);
        space[0x34] = 0x40;
        let structures =
            [(0x40, 0x60, 1, 0, 56), (0x60, 0x80, 2, NOTIFY, 8), (0x80, 0, 4, CONFIG, 12)];
        for (at, next, kind, start, len) in structures {
            space[at..][..4].copy_from_slice(&[9, next, 20, kind]);
            space[at + 8..][..12]
                .copy_from_slice([start as u32, len, 4].map(u32::to_le_bytes).as_flattened());
        }
        let (mac, status, version_1) = (1 << 5, 1 << 16, 1 << 32);
        Self {
            offered: Self::MTU
                | mac
                | status
                | version_1
                | Self::MERGING
                | Self::EVENT_INDEX
                | Self::IOMMU
                | Self::PACKED,
            space,
            config: [2, 0, 0, 0, 0, host, 1, 0, 1, 0, 9000_u16 as u8, (9000 >> 8) as u8],
            status: 0,
            is_paused: false,
            is_reordering: false,
            lie: None,
            inbox: VecDeque::new(),
            wire: Box::new(drop),
            agreed: 0,
            selected: [0; 3],
            queues: Default::default(),
        }
    }

    /// A frame arrives from the wire.
    pub fn arrive(&mut self, host: &Host, frame: Vec<u8>) {
        self.inbox.push_back(frame);
        // If others wait, so does the device: for a doorbell.
        if self.inbox.len() == 1 {
            self.deliver(host);
        }
    }

    /// Claims to have used this many receive buffers of a split ring, ever.
    pub fn claim(&mut self, host: &Host, count: u16) {
        host.write(self.queues[0].areas[2] + 2, &count.to_le_bytes());
    }

    /// Serves both queues.
    pub fn work(&mut self, host: &Host) {
        self.deliver(host);
        self.transmit(host);
    }

    fn deliver(&mut self, host: &Host) {
        self.fill_buffers(host);
        // Buffers that came before the driver saw our request for a doorbell bring none.
        while !self.inbox.is_empty() && self.queues[0].fetch(host, self.agreed) {
            self.fill_buffers(host);
        }
    }

    fn fill_buffers(&mut self, host: &Host) {
        let (queue, features) = (&mut self.queues[0], self.agreed);
        while let Some(frame) = self.inbox.front() {
            queue.fetch(host, features);
            let mut bytes = [&[0; HEADER][..], frame].concat();
            let Some(piece) = queue.chains.front().map(|chain| chain.parts[0].1) else { break };
            let count = bytes.len().div_ceil(piece);
            if features & Self::MERGING != 0 {
                bytes[10..HEADER].copy_from_slice(&(count as u16).to_le_bytes());
            } else if count > 1 {
                bytes.clear();
            }
            if queue.chains.len() < count && !bytes.is_empty() {
                break;
            }
            for piece in bytes.chunks(piece) {
                let chain = queue.chains.pop_front().expect("there are enough");
                assert!(chain.is_writable && chain.parts.len() == 1);
                host.write(chain.parts[0].0, piece);
                queue.give_back(host, features, &chain, piece.len(), self.lie.take());
            }
            self.inbox.pop_front();
        }
        queue.ask_for_doorbell(host, features, !self.inbox.is_empty());
    }

    fn transmit(&mut self, host: &Host) {
        // It looks once more after each request for a doorbell, as `deliver` does.
        while self.queues[1].fetch(host, self.agreed) {
            self.send_chains(host);
        }
    }

    fn send_chains(&mut self, host: &Host) {
        let (queue, features) = (&mut self.queues[1], self.agreed);
        let mut chains = Vec::from(std::mem::take(&mut queue.chains));
        for chain in &chains {
            let read = |&(address, len): &(u64, usize)| {
                let mut bytes = vec![0; len];
                host.read(address, &mut bytes);
                bytes
            };
            let bytes: Vec<u8> = chain.parts.iter().flat_map(read).collect();
            assert!(!chain.is_writable && bytes[..HEADER] == [0; HEADER]);
            (self.wire)(bytes[HEADER..].into());
        }
        if self.is_reordering {
            chains.reverse();
        }
        chains.iter().for_each(|chain| queue.give_back(host, features, chain, 0, self.lie.take()));
        queue.ask_for_doorbell(host, features, true);
    }
}

impl Device for VirtioNet {
    fn config(&self) -> [u8; 256] {
        self.space
    }

    fn bar_size(&self, _bar: u8) -> usize {
        0x1000
    }

    fn read(&mut self, _: &mut Host, _bar: u8, offset: usize) -> u32 {
        match offset {
            4 => (self.offered >> (32 * self.selected[0])) as u32,
            16 | 21 | 26 => 0,
            STATUS => self.status,
            24 => 256,
            30 => self.selected[2] as u32,
            CONFIG.. if offset < CONFIG + 6 => self.config[offset - CONFIG].into(),
            CONFIG.. => {
                u16::from_le_bytes([0, 1].map(|at| self.config[offset - CONFIG + at])).into()
            }
            _ => panic!("a read of register {offset}"),
        }
    }

    fn write(&mut self, host: &mut Host, _bar: u8, offset: usize, value: u32) {
        let queue = &mut self.queues[self.selected[2]];
        match offset {
            0 => self.selected[0] = value as usize,
            8 => self.selected[1] = value as usize,
            12 => self.agreed |= u64::from(value) << (32 * self.selected[1]),
            16 | 26 | 28 => {}
            STATUS if value == 0 => (self.status, self.agreed, self.queues) = Default::default(),
            STATUS => self.status = value,
            22 => self.selected[2] = value as usize,
            24 => queue.size = value.into(),
            32..56 => queue.areas[(offset - 32) / 8] |= u64::from(value) << (offset % 8 * 8),
            NOTIFY.. => {
                assert!(self.status & DRIVER_OK != 0 && offset == NOTIFY + 4 * value as usize);
                assert_eq!(self.agreed & !self.offered, 0);
                match value {
                    _ if self.is_paused => {}
                    0 => self.deliver(host),
                    _ => self.transmit(host),
                }
            }
            _ => panic!("a write to register {offset}"),
        }
    }
}
