//! How much inline data a device takes, which no query gives.
//!
//! The amount is found by making queue pairs. But MANA grants any amount, then ignores the flag and
//! looks the address up under a key that inline data does not have. Only a send shows that, so one
//! is made between two queue pairs of the port. This runs before there is a `Device`.

use std::time::{Duration, Instant};
use std::{hint, io, mem, thread};

use crate::memory::Mapping;
use crate::provider::QpParts;
use crate::{
    Access, Completion, Limits, Operation, Payload, PortSettings, Provider, QpAddress,
    ReceiveCapacity, SendCapacity, SendFlags, Sge, Status, receive, send,
};

/// The most inline data that is tried for. No device gains from more, and few take as much.
const MAX_INLINE: u32 = 1024;
/// Long enough for a lost packet to be sent again. A card answers in microseconds.
const PATIENCE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_micros(50);
const ONE_RECEIVE: ReceiveCapacity = ReceiveCapacity { depth: 1, entries: 1 };

/// The smallest queue pair that has this much inline data.
fn smallest<P: Provider>(queue: &P::Cq, inline: u32) -> QpParts<'_, P> {
    QpParts {
        send_completions: queue,
        receive_completions: queue,
        send: SendCapacity { depth: 1, entries: 1, inline },
        receive: ONE_RECEIVE,
        shared: None,
    }
}

/// Finds the most inline data that a queue pair can be made with, by bisection.
pub(crate) fn granted<P: Provider>(context: &P::Context) -> io::Result<u32> {
    let (pd, cq) = (P::create_pd(context)?, P::create_cq(context, 2)?);
    let granted = |inline| P::create_qp(&pd, &smallest(&cq, inline)).map(|(.., granted)| granted);
    // A failure with no inline data has some other cause, which the user needs to hear.
    let (mut works, mut fails) = (granted(0)?.min(MAX_INLINE), MAX_INLINE + 1);
    while fails - works > 1 {
        let trial = works.midpoint(fails);
        // Some drivers refuse too large a size, and others quietly grant less.
        match granted(trial) {
            Ok(granted) if granted >= trial => works = trial,
            _ => fails = trial,
        }
    }
    Ok(works)
}

/// Sends as much inline data as `limits` has, and says whether it arrived as it was when it was
/// posted. An error means that the port could not carry a message to itself.
pub(crate) fn arrives<P: Provider>(
    context: &P::Context,
    (port, limits): (&PortSettings, &Limits),
) -> io::Result<bool> {
    let expected: Vec<u8> = (1..=u8::MAX).cycle().take(limits.inline as usize).collect();
    let (pd, landing) = (P::create_pd(context)?, Mapping::new(expected.len())?);
    let memory = landing.memory();
    // SAFETY: the mapping is kept, and not looked at, until the registration has ended.
    let (region, key, _) = unsafe { P::register(&pd, memory, Access::LOCAL_WRITE) }?;
    let entry =
        Sge { address: memory.as_ptr().expose_provenance() as u64, len: limits.inline, key };
    let sent = send_to_self::<P>((context, &pd), (port, limits), &mut expected.clone(), entry);
    if let Err(error) = P::deregister(region) {
        mem::forget(landing);
        return Err(error);
    }
    // SAFETY: the mapping is alive, and the device has let go of it.
    Ok(sent? && unsafe { memory.as_ref() } == expected)
}

/// Sends `source` inline to `landing`, and says whether both ends succeeded.
fn send_to_self<P: Provider>(
    (context, pd): (&P::Context, &P::Pd),
    (port, limits): (&PortSettings, &Limits),
    source: &mut [u8],
    landing: Sge,
) -> io::Result<bool> {
    let mut queue = P::create_cq(context, 4)?;
    // The receive goes where a link's would.
    let has_shared = limits.shared_depth > 0;
    let mut shared = has_shared.then(|| P::create_srq(pd, ONE_RECEIVE)).transpose()?;
    let mut parts = smallest::<P>(&queue, limits.inline);
    if has_shared {
        (parts.shared, parts.receive) = (shared.as_ref(), ReceiveCapacity::default());
    }
    let open = || {
        let (mut qp, number, _) = P::create_qp(pd, &parts)?;
        P::bind(&mut qp, port, Access::empty())?;
        io::Result::Ok((qp, QpAddress::new(number, port, limits)))
    };
    let ((mut sender, from), (mut receiver, to), capacity) = (open()?, open()?, parts.send);
    receive::post([(0, [landing])], ONE_RECEIVE, |chain| match &mut shared {
        Some(shared) => P::post_shared(shared, chain),
        None => P::post_receive(&mut receiver, chain),
    })
    .map_err(io::Error::other)?;
    P::connect(&mut receiver, port, &to.route(port, &from).map_err(io::Error::other)?)?;
    P::connect(&mut sender, port, &from.route(port, &to).map_err(io::Error::other)?)?;

    let send = Operation::Send { data: Payload::Inline(&[source]), immediate: Some(0) };
    let submit = |request: &_| P::post_send(&mut sender, request);
    if send::post(1, SendFlags::SIGNALLED, send, &capacity, submit).is_err() {
        return Ok(false);
    }
    // A device that reads the bytes any later gets these.
    source.fill(0);
    hint::black_box(source);
    both_succeed::<P>(&mut queue)
}

/// Waits for the send and its receive, or for the first of them to fail.
fn both_succeed<P: Provider>(queue: &mut P::Cq) -> io::Result<bool> {
    let deadline = Instant::now() + PATIENCE;
    let mut batch = [Completion::default()];
    for _ in 0..2 {
        loop {
            // The clock is read first, so that a thread that was held up still gets a last look.
            let is_late = Instant::now() > deadline;
            match P::poll(queue, &mut batch)? {
                0 if is_late => return Err(io::ErrorKind::TimedOut.into()),
                0 => thread::sleep(PAUSE),
                _ => break,
            }
        }
        match batch[0].status() {
            Status::Success => {}
            Status::RetryExceeded => return Err(io::ErrorKind::TimedOut.into()),
            _ => return Ok(false),
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::{Fabric, Model};
    use crate::provider::Backend;
    use crate::roce::{Progress, Roce};
    use crate::{Device, PortOptions};

    fn arrives_on<P: Provider>(provider: &P) -> bool {
        let device = Device::open(provider, None, &PortOptions::default()).unwrap();
        arrives::<P>(device.context(), (device.port(), device.limits())).unwrap()
    }

    #[test]
    fn it_arrives_with_either_kind_of_receive_queue_and_leaves_nothing() {
        for shared_depth in [0, 8] {
            let mut model = Model::roce(0);
            model.info.limits.shared_depth = shared_depth;
            let fabric = Fabric::new([model]);
            assert!(arrives_on(&fabric));
            let counters = fabric.counters("fake0").unwrap();
            assert_eq!((counters.inline, counters.live_regions, counters.pinned), (1, 0, 0));
        }
    }

    #[test]
    fn it_arrives_through_our_own_engine() {
        for progress in [Progress::Caller, Progress::Thread] {
            assert!(arrives_on(&Roce::open(&"udp/lo".parse().unwrap(), progress).unwrap()));
        }
    }

    #[test]
    fn a_device_that_never_answers_is_given_up() {
        let context = Fabric::new([Model::roce(0)]).open("fake0").unwrap();
        let error = both_succeed::<Fabric>(&mut Fabric::create_cq(&context, 1).unwrap());
        assert_eq!(error.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
