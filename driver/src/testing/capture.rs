//! A port that writes all that passes through another to a pcap file.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::UNIX_EPOCH;

use pcap_file::pcap::{PcapPacket, PcapWriter};

use crate::error::During;
use crate::{Armed, Counters, Frame, Gathered, Mac, Mapping, PoolMut, Port, Result};

const WRITE: &str = "write a capture";

/// A port whose frames, in both directions, are recorded for tshark or Wireshark.
///
/// Nothing is buffered, so the file is complete even if the test is killed.
#[derive(Debug)]
pub struct Capture<P> {
    port: P,
    file: PcapWriter<File>,
}

impl<P: Port> Capture<P> {
    /// Records `port` in a new file at `path`.
    pub fn create(port: P, path: &Path) -> Result<Self> {
        let file = File::create(path).during("create a capture file")?;
        Ok(Self { port, file: PcapWriter::new(file).map_err(io::Error::other).during(WRITE)? })
    }

    /// Records the first `count` of a burst, which was copied before the port could take it away.
    fn record_taken(&mut self, copies: &[Vec<u8>], count: usize) -> Result<usize> {
        copies.iter().take(count).try_for_each(|bytes| record(&mut self.file, bytes))?;
        Ok(count)
    }
}

fn record(file: &mut PcapWriter<File>, bytes: &[u8]) -> Result<()> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let packet = PcapPacket::new(now, bytes.len() as u32, bytes);
    let packet = packet.map_err(io::Error::other).during(WRITE)?;
    file.write_packet(&packet).map(drop).map_err(io::Error::other).during(WRITE)
}

impl<P: Port> Port for Capture<P> {
    fn name(&self) -> &str {
        self.port.name()
    }

    fn mac(&self) -> Mac {
        self.port.mac()
    }

    fn mtu(&self) -> usize {
        self.port.mtu()
    }

    fn queue_pairs(&self) -> std::ops::Range<u32> {
        self.port.queue_pairs()
    }

    fn is_link_up(&mut self) -> Result<bool> {
        self.port.is_link_up()
    }

    fn counters(&mut self) -> Counters {
        self.port.counters()
    }

    fn pool(&mut self) -> PoolMut<'_> {
        self.port.pool()
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize> {
        let before = frames.len();
        let count = self.port.receive(frames, limit)?;
        for frame in &frames[before..] {
            record(&mut self.file, self.port.pool().bytes(frame))?;
        }
        Ok(count)
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize> {
        let pool = self.port.pool();
        let copies: Vec<_> = frames.iter().map(|frame| pool.bytes(frame).to_vec()).collect();
        let count = self.port.transmit(frames)?;
        self.record_taken(&copies, count)
    }

    unsafe fn map(&mut self, memory: *const [u8]) -> Result<Mapping> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.port.map(memory) }
    }

    fn unmap(&mut self, mapping: Mapping) -> Result<()> {
        self.port.unmap(mapping)
    }

    unsafe fn transmit_gathered(&mut self, frames: &mut Vec<Gathered>) -> Result<usize> {
        let mtu = self.mtu();
        let pool = self.port.pool();
        let copy = |frame: &Gathered| {
            frame.checked_len(mtu).ok()?;
            let (header, trailer) = pool.bytes(&frame.wrapper).split_at(frame.header_len);
            // SAFETY: the caller vouches that the payload is readable.
            Some([header, unsafe { &*frame.payload.bytes }, trailer].concat())
        };
        let copies: Vec<_> = frames.iter().map_while(copy).collect();
        // SAFETY: the caller's promise is passed on.
        let count = unsafe { self.port.transmit_gathered(frames) }?;
        self.record_taken(&copies, count)
    }

    fn released(&mut self) -> Result<u64> {
        self.port.released()
    }

    fn arm(&mut self) -> Result<Armed> {
        self.port.arm()
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.port.signal()
    }
}
