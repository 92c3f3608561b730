//! One inline send of 8 bytes, by verbs alone.

use anyhow::{Context, Result, ensure};
use byway_verbs::fake::Fabric;
use byway_verbs::{
    Access, Completion, CompletionQueue, Device, MemoryRegion, Operation, Payload, PortOptions,
    ProtectionDomain, QueuePair, QueuePairConfig, ReceiveCapacity, Receives, SendCapacity,
    SendFlags,
};

use crate::hosts::card;

fn open(
    fabric: &Fabric,
    name: &str,
) -> Result<(CompletionQueue<Fabric>, QueuePair<Fabric>, MemoryRegion<Fabric>)> {
    let device = Device::open(fabric, Some(name), &PortOptions::default())?;
    let (domain, completions) =
        (ProtectionDomain::new(&device)?, CompletionQueue::new(&device, 2)?);
    let config = QueuePairConfig::new(
        &completions,
        SendCapacity { depth: 1, entries: 1, inline: 8 },
        Receives::Own(ReceiveCapacity { depth: 1, entries: 1 }),
    );
    let qp = QueuePair::new(&domain, &config)?;
    Ok((completions, qp, MemoryRegion::new(&domain, 8, Access::LOCAL_WRITE)?))
}

/// The nanoseconds from the post until the receiver has polled the completion.
pub fn latency() -> Result<f64> {
    let fabric = Fabric::new([card(0, 0), card(1, 0)]);
    let ((mut near, mut sender, _), (mut far, mut receiver, inbox)) =
        (open(&fabric, "fake0")?, open(&fabric, "fake1")?);
    sender.connect(&receiver.address())?;
    receiver.connect(&sender.address())?;
    // SAFETY: the region is writable, and outlives every poll.
    unsafe { receiver.post_receives([(0, [inbox.sge(0, 8).context("out of range")?])]) }?;

    let clocks = fabric.start_clocks(&[0, 1]);
    let send = Operation::Send { data: Payload::Inline(&[b"8 bytes!"]), immediate: None };
    sender.post(0, SendFlags::empty(), send)?;
    let mut batch = [Completion::default()];
    while if clocks.behind() == 0 { &mut near } else { &mut far }.poll(&mut batch)? == 0 {}
    ensure!(batch[0].succeeded(), "the bare send failed: {}", batch[0].status());
    Ok(clocks.now(1))
}
