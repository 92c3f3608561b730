//! A device's side of a virtqueue, in either format. It shares no code with the driver's.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use super::{Lie, VirtioNet};
use crate::testing::Host;

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;

pub struct Chain {
    id: u16,
    /// Each descriptor's address and length.
    pub parts: Vec<(u64, usize)>,
    pub is_writable: bool,
}

#[derive(Default)]
pub struct Queue {
    pub size: u64,
    /// The descriptor, driver and device areas.
    pub areas: [u64; 3],
    /// Those that have been fetched and not yet used.
    pub chains: VecDeque<Chain>,
    /// The chains (if split) or descriptors (if packed) ever fetched, and ever used.
    fetched: u64,
    used: u64,
}

fn word(host: &Host, address: u64) -> u16 {
    u16::from_le_bytes(host.load(address))
}

impl Queue {
    /// A descriptor's buffer, and its last two fields.
    fn descriptor(&self, host: &Host, index: u64) -> ((u64, usize), [u16; 2]) {
        assert!(index < self.size);
        let at = self.areas[0] + 16 * index;
        // A packed descriptor's flags say whether the rest is valid, so they are read first.
        let last = word(host, at + 14);
        fence(Ordering::Acquire);
        let (address, len) =
            (u64::from_le_bytes(host.load(at)), u32::from_le_bytes(host.load(at + 8)));
        ((address, len as usize), [word(host, at + 12), last])
    }

    fn wrap_counter(&self, count: u64) -> bool {
        (count / self.size).is_multiple_of(2)
    }

    /// Takes every chain that is available, and says whether there was one.
    pub fn fetch(&mut self, host: &Host, features: u64) -> bool {
        let before = self.fetched;
        let next =
            if features & VirtioNet::PACKED == 0 { Self::next_split } else { Self::next_packed };
        while let Some(chain) = next(self, host) {
            assert!(chain.parts.iter().all(|&(_, len)| len > 0), "an empty descriptor");
            self.chains.push_back(chain);
        }
        self.fetched > before
    }

    fn next_split(&mut self, host: &Host) -> Option<Chain> {
        if word(host, self.areas[1] + 2) == self.fetched as u16 {
            return None;
        }
        let id = word(host, self.areas[1] + 4 + 2 * (self.fetched % self.size));
        self.fetched += 1;
        let (mut parts, mut index) = (Vec::new(), id);
        loop {
            let (part, [flags, next]) = self.descriptor(host, index.into());
            parts.push(part);
            if flags & NEXT == 0 {
                return Some(Chain { id, parts, is_writable: flags & WRITE != 0 });
            }
            index = next;
        }
    }

    fn next_packed(&mut self, host: &Host) -> Option<Chain> {
        let mut parts = Vec::new();
        loop {
            let (part, [id, flags]) = self.descriptor(host, self.fetched % self.size);
            let expected = if self.wrap_counter(self.fetched) { AVAILABLE } else { USED };
            if flags & (AVAILABLE | USED) != expected {
                assert!(parts.is_empty(), "half a chain is available");
                return None;
            }
            self.fetched += 1;
            parts.push(part);
            if flags & NEXT == 0 {
                return Some(Chain { id, parts, is_writable: flags & WRITE != 0 });
            }
        }
    }

    /// Marks a chain used, and interrupts if the driver wants that.
    pub fn give_back(
        &mut self,
        host: &Host,
        features: u64,
        chain: &Chain,
        len: usize,
        lie: Option<Lie>,
    ) {
        let truth = (chain.id.into(), len as u32);
        let (id, len) = lie.map_or(truth, |lie| lie(truth.0, truth.1));
        let ([descriptors, driver, device], slot) = (self.areas, self.used % self.size);
        let wants_interrupt = if features & VirtioNet::PACKED == 0 {
            host.write(device + 4 + 8 * slot, [id, len].map(u32::to_le_bytes).as_flattened());
            self.used += 1;
            host.write(device + 2, &(self.used as u16).to_le_bytes());
            fence(Ordering::SeqCst);
            match features & VirtioNet::EVENT_INDEX {
                0 => word(host, driver) & 1 == 0,
                _ => word(host, driver + 4 + 2 * self.size) == (self.used - 1) as u16,
            }
        } else {
            let flags = if self.wrap_counter(self.used) { AVAILABLE | USED } else { 0 };
            host.write(descriptors + 16 * slot + 8, &len.to_le_bytes());
            host.write(descriptors + 16 * slot + 12, &(id as u16).to_le_bytes());
            host.write(descriptors + 16 * slot + 14, &flags.to_le_bytes());
            self.used += chain.parts.len() as u64;
            fence(Ordering::SeqCst);
            word(host, driver + 2) == 0
        };
        if wants_interrupt {
            host.interrupt();
        }
    }

    /// Asks for a doorbell at the next chain that has not been fetched, or for none.
    pub fn ask_for_doorbell(&self, host: &Host, features: u64, is_wanted: bool) {
        let (device, has_index) = (self.areas[2], features & VirtioNet::EVENT_INDEX != 0);
        if features & VirtioNet::PACKED != 0 {
            host.write(device + 2, &u16::from(!is_wanted).to_le_bytes());
        } else if has_index {
            let event = (self.fetched as u16).wrapping_sub((!is_wanted).into());
            host.write(device + 4 + 8 * self.size, &event.to_le_bytes());
        } else {
            host.write(device, &u16::from(!is_wanted).to_le_bytes());
        }
        fence(Ordering::SeqCst);
    }
}
