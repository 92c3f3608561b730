//! Proof that a device really takes inline data.
//!
//! MANA grants any amount, then ignores the flag and looks the address up under a key that inline
//! data does not have. Only a send shows that, so one is made between two queue pairs of the port.

use std::time::{Duration, Instant};
use std::{hint, io, thread};

use crate::{
    Access, Completion, CompletionQueue, Device, MemoryRegion, Operation, Payload,
    ProtectionDomain, Provider, QueuePair, QueuePairConfig, ReceiveCapacity, Receives, Result,
    SendCapacity, SendFlags, SharedReceiveQueue, Status,
};

/// Long enough for a lost packet to be sent again. A card answers in microseconds.
const PATIENCE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_micros(50);

/// Sends as much inline data as a queue pair is granted, and says whether it arrived as it was when
/// it was posted. An error means that the port could not carry a message to itself.
pub(crate) fn arrives<P: Provider>(device: &Device<P>) -> Result<bool> {
    let inline = device.limits().inline;
    let domain = ProtectionDomain::new(device)?;
    // These two are dropped after the queues, since a device that ignores the flag may still use them.
    let mut source = Vec::new();
    let landing = MemoryRegion::new(&domain, inline as usize, Access::LOCAL_WRITE)?;
    let mut completions = CompletionQueue::new(device, 4)?;
    let one = ReceiveCapacity { depth: 1, entries: 1 };
    let has_shared = device.limits().shared_depth > 0;
    let mut shared = has_shared.then(|| SharedReceiveQueue::new(&domain, one)).transpose()?;
    let receives = shared.as_ref().map_or(Receives::Own(one), Receives::Shared);
    let config =
        QueuePairConfig::new(&completions, SendCapacity { depth: 1, entries: 1, inline }, receives);
    let mut sender = QueuePair::new(&domain, &config)?;
    let mut receiver = QueuePair::new(&domain, &config)?;

    let receive = landing.sge(0, landing.len()).map(|entry| (0, [entry]));
    // SAFETY: the region allows local writes, and outlives the completion queue.
    let posted = unsafe {
        match &mut shared {
            Some(shared) => shared.post(receive),
            None => receiver.post_receives(receive),
        }
    };
    posted.map_err(|cause| device.error("post a receive", io::Error::other(cause)))?;
    receiver.connect(&sender.address())?;
    sender.connect(&receiver.address())?;

    let expected: Vec<u8> = (1..=u8::MAX).cycle().take(sender.capacity().inline as usize).collect();
    source.clone_from(&expected);
    let send = Operation::Send { data: Payload::Inline(&[&source]), immediate: Some(0) };
    if sender.post(1, SendFlags::SIGNALLED, send).is_err() {
        return Ok(false);
    }
    // A device that reads the bytes any later gets these.
    source.fill(0);
    hint::black_box(&source);
    if !both_succeed(device, &mut completions)? {
        return Ok(false);
    }
    let mut arrived = vec![0; expected.len()];
    landing.read(0, &mut arrived)?;
    Ok(arrived == expected)
}

/// Waits for the send and its receive, or for the first of them to fail.
fn both_succeed<P: Provider>(device: &Device<P>, queue: &mut CompletionQueue<P>) -> Result<bool> {
    let lost = || device.error("send to its own port", io::ErrorKind::TimedOut.into());
    let deadline = Instant::now() + PATIENCE;
    let mut batch = [Completion::default()];
    for _ in 0..2 {
        loop {
            // The clock is read first, so that a thread that was held up still gets a last look.
            let is_late = Instant::now() > deadline;
            match queue.poll(&mut batch)? {
                0 if is_late => return Err(lost()),
                0 => thread::sleep(PAUSE),
                _ => break,
            }
        }
        match batch[0].status() {
            Status::Success => {}
            Status::RetryExceeded => return Err(lost()),
            _ => return Ok(false),
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PortOptions;
    use crate::fake::{Fabric, Model};
    use crate::roce::{Progress, Roce};

    fn open<P: Provider>(provider: &P) -> Device<P> {
        Device::open(provider, None, &PortOptions::default()).unwrap()
    }

    #[test]
    fn it_arrives_with_either_kind_of_receive_queue_and_leaves_nothing() {
        for shared_depth in [0, 8] {
            let mut model = Model::roce(0);
            model.info.limits.shared_depth = shared_depth;
            let fabric = Fabric::new([model]);
            assert!(arrives(&open(&fabric)).unwrap());
            let counters = fabric.counters("fake0").unwrap();
            assert_eq!((counters.inline, counters.live_regions, counters.pinned), (1, 0, 0));
        }
    }

    #[test]
    fn it_arrives_through_our_own_engine() {
        for progress in [Progress::Caller, Progress::Thread] {
            let roce = Roce::open(&"udp/lo".parse().unwrap(), progress).unwrap();
            assert!(arrives(&open(&roce)).unwrap());
        }
    }

    #[test]
    fn a_device_that_never_answers_is_given_up() {
        let device = open(&Fabric::new([Model::roce(0)]));
        let error = both_succeed(&device, &mut CompletionQueue::new(&device, 1).unwrap());
        assert_eq!(error.unwrap_err().to_string(), "fake0: cannot send to its own port: timed out");
    }
}
