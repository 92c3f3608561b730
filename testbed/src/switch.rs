//! An Ethernet switch whose ports are Unix streams, in QEMU's framing: a big-endian 32-bit length,
//! then the frame.
//!
//! A port has one thread that reads it and another that writes it, so sending never waits for
//! receiving. A full queue holds its senders back instead of dropping. The one exception is a port
//! that has stopped taking frames altogether, as when its guest takes the interface down: it must
//! not freeze the traffic between the others.

#[cfg(test)]
mod tests;

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use crate::capture::{Capture, MAX_FRAME};
use crate::topology::Mac;

const QUEUE_FRAMES: usize = 1024;
/// How long a full queue may stand still before its port counts as down.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Port {
    /// Frames for this address go to this port alone; those for no port's address go to all.
    pub mac: Mac,
    /// Applies to the frames that come in by this port.
    pub loss: Loss,
    /// Sees what the guest sees: all that it sends, and what survives on the way to it.
    pub tap: Option<Arc<Capture>>,
}

/// Random loss. The same generator drops the same positions in a port's sequence of frames.
pub struct Loss {
    pub probability: f64,
    pub random: fastrand::Rng,
}

impl Loss {
    fn strikes(&mut self, frame: &Frame) -> bool {
        // The kernel allows about one second for resolving a peer when it connects a queue pair,
        // and ARP retries no sooner, so a lost ARP frame would fail set-up, not exercise recovery.
        // The same goes for IPv6's neighbour discovery.
        !frame.resolves_an_address() && self.random.f64() < self.probability
    }
}

/// Starts a switch, and returns the far end of each port. It runs until those are all closed.
pub fn start(ports: Vec<Port>) -> io::Result<Vec<UnixStream>> {
    let (outlets, queues): (Vec<_>, Vec<_>) = ports.iter().map(Outlet::new).unzip();
    let outlets = Arc::new(outlets);
    let connect = |(index, (port, queue)): (usize, (Port, Receiver<Frame>))| {
        let (near, far) = UnixStream::pair()?;
        let (writer, tap, outlets) = (near.try_clone()?, port.tap.clone(), outlets.clone());
        // Either thread fails only when the guest is gone, which the supervisor reports.
        thread::Builder::new().spawn(move || egress(&queue, writer, tap.as_deref()))?;
        thread::Builder::new().spawn(move || ingress(near, index, port, &outlets))?;
        Ok(far)
    };
    ports.into_iter().zip(queues).enumerate().map(connect).collect()
}

fn ingress(stream: UnixStream, index: usize, mut port: Port, outlets: &[Outlet]) -> io::Result<()> {
    let mut stream = BufReader::with_capacity(MAX_FRAME, stream);
    loop {
        let frame = Frame::read(&mut stream)?;
        if let Some(tap) = &port.tap {
            tap.record(&frame.0);
        }
        if port.loss.strikes(&frame) {
            continue;
        }
        let owner = outlets.iter().position(|outlet| frame.is_for(outlet.mac));
        for (other, outlet) in outlets.iter().enumerate() {
            if other != index && owner.is_none_or(|owner| owner == other) {
                outlet.enqueue(frame.clone());
            }
        }
    }
}

fn egress(
    queue: &Receiver<Frame>,
    mut stream: UnixStream,
    tap: Option<&Capture>,
) -> io::Result<()> {
    for frame in queue {
        if let Some(tap) = tap {
            tap.record(&frame.0);
        }
        frame.write(&mut stream)?;
    }
    Ok(())
}

/// A port, as those that send to it see it.
struct Outlet {
    mac: Mac,
    queue: Sender<Frame>,
    down: AtomicBool,
}

impl Outlet {
    fn new(port: &Port) -> (Self, Receiver<Frame>) {
        let (queue, receiver) = crossbeam_channel::bounded(QUEUE_FRAMES);
        (Self { mac: port.mac, queue, down: AtomicBool::new(false) }, receiver)
    }

    fn enqueue(&self, frame: Frame) {
        let patience = if self.down.load(Relaxed) { Duration::ZERO } else { PATIENCE };
        let refused = self.queue.send_timeout(frame, patience).is_err();
        self.down.store(refused, Relaxed);
    }
}

#[derive(Clone)]
struct Frame(Arc<[u8]>);

impl Frame {
    fn read(stream: &mut impl Read) -> io::Result<Self> {
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_FRAME {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length];
        stream.read_exact(&mut bytes)?;
        Ok(Self(bytes.into()))
    }

    fn write(&self, stream: &mut impl Write) -> io::Result<()> {
        let length = (self.0.len() as u32).to_be_bytes();
        stream.write_all(&[&length, &*self.0].concat())
    }

    fn is_for(&self, mac: Mac) -> bool {
        self.0.starts_with(&mac.0)
    }

    /// Whether it is ARP, or a neighbour solicitation or advertisement, with a VLAN tag or without.
    fn resolves_an_address(&self) -> bool {
        let start = if self.0.get(12..14) == Some(&[0x81, 0x00]) { 16 } else { 12 };
        match self.0.get(start..) {
            Some([0x08, 0x06, ..]) => true,
            // ICMPv6, and its type.
            Some([0x86, 0xdd, ip @ ..]) => {
                matches!((ip.get(6), ip.get(40)), (Some(58), Some(135 | 136)))
            }
            _ => false,
        }
    }
}
