//! What one core gets through the RoCE engine. It runs both ends, and the port that joins them in
//! memory, so each packet is built, carried, checked and delivered on that core.
//!
//! It prints a name, a tab and a figure for each trial, for `compare/engine`.

use std::error::Error;
use std::time::{Duration, Instant};

use byway_driver::Options;
use byway_driver::testing::{Faults, MemoryPort};
use byway_verbs::roce::{Progress, Roce};
use byway_verbs::*;

const DEPTH: u32 = 128;
const CHAIN: usize = 16;
const LONG: usize = 64 << 10;
const TRIAL: Duration = Duration::from_millis(300);

type Outcome<T> = std::result::Result<T, Box<dyn Error>>;

struct End {
    qp: QueuePair<Roce>,
    cq: CompletionQueue<Roce>,
    memory: MemoryRegion<Roce>,
}

impl End {
    fn on(port: MemoryPort, ip: &str) -> Outcome<Self> {
        let roce = Roce::on(Box::new(port), ip.parse()?, Progress::Caller)?;
        let device = Device::open(&roce, None, &PortOptions::default())?;
        let (domain, cq) = (ProtectionDomain::new(&device)?, CompletionQueue::new(&device, DEPTH)?);
        let config = QueuePairConfig::new(
            &cq,
            SendCapacity { depth: DEPTH, entries: 1, inline: 8 },
            Receives::Own(ReceiveCapacity { depth: DEPTH, entries: 1 }),
        );
        let qp = QueuePair::new(&domain, &config)?;
        Ok(Self { qp, cq, memory: MemoryRegion::new(&domain, LONG, Access::all())? })
    }
}

/// Repeats an operation for a while, and gives the number that completed in a second.
fn rate(near: &mut End, far: &mut End, operation: Operation<'_, '_>) -> Outcome<f64> {
    let buffer = far.memory.sge(0, 8).ok_or("the region is too small")?;
    let (start, mut batch) = (Instant::now(), [Completion::default(); DEPTH as usize]);
    let (mut posted, mut completed) = (0, 0);
    loop {
        let is_over = start.elapsed() > TRIAL;
        if is_over && completed == posted {
            return Ok(completed as f64 / start.elapsed().as_secs_f64());
        }
        while !is_over && posted - completed < DEPTH as usize / 2 {
            let mut chain = SendChain::new();
            (1..CHAIN).try_for_each(|_| chain.push(0, SendFlags::empty(), operation))?;
            chain.push(0, SendFlags::SIGNALLED, operation)?;
            near.qp.post_chain(&mut chain)?;
            if matches!(operation, Operation::Send { .. }) {
                // SAFETY: the buffer is writable, and outlives every poll.
                unsafe { far.qp.post_receives([(0, [buffer]); CHAIN]) }?;
            }
            posted += CHAIN;
        }
        far.cq.poll(&mut batch)?;
        let count = near.cq.poll(&mut batch)?;
        if let Some(failure) = batch[..count].iter().find(|it| !it.succeeded()) {
            return Err(failure.status().to_string().into());
        }
        completed += count * CHAIN;
    }
}

fn main() -> Outcome<()> {
    let mut options = Options::default();
    options.mtu = Some(4200);
    let (a, b) = MemoryPort::pair(&options, 0)?;
    let wires = [a.wire(), b.wire()];
    let (mut near, mut far) = (End::on(a, "192.0.2.1/24")?, End::on(b, "192.0.2.2/24")?);
    near.qp.connect(&far.qp.address())?;
    far.qp.connect(&near.qp.address())?;

    let send = Operation::Send { data: Payload::Inline(&[&[0; 8]]), immediate: None };
    println!("In memory, sends of 8 B (M/s)\t{:.2}", rate(&mut near, &mut far, send)? / 1e6);
    let (local, there) = near.memory.sge(0, LONG).zip(far.memory.remote(0)).ok_or("no region")?;
    let write =
        Operation::Write { data: Payload::Registered(&[local]), to: there, immediate: None };
    let read = Operation::Read { into: &[local], from: there };
    for (name, operation) in [("writes", write), ("reads", read)] {
        let mut gigabytes = |loss| {
            wires.iter().for_each(|wire| wire.set_faults(Faults { loss, ..Faults::default() }));
            rate(&mut near, &mut far, operation).map(|rate| rate * LONG as f64 / 1e9)
        };
        let (whole, lossy) = (gigabytes(0.0)?, gigabytes(0.01)?);
        println!("In memory, {name} of 64 KiB (GB/s)\t{whole:.2}");
        println!("In memory, {name} at 1% loss (share of that)\t{:.2}", lossy / whole);
    }
    Ok(())
}
