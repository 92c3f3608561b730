//! Exercises of the calls beyond send and receive.

use anyhow::{Context, Result, ensure};
use byway::{Buffer, BufferMut, Error, Handlers, Tag};

use super::round::{LONGEST, Round};

/// Messages of unknown length, found by a probe and taken by a matched one.
pub fn probe(round: &mut Round) -> Result<()> {
    let (endpoint, (previous, next)) = (round.endpoint, round.neighbours());
    (0..8).try_for_each(|index| {
        let (len, tag) = (round.length(LONGEST / 4), Tag(index as u64));
        let send = endpoint.start_send((next, tag), round.near(round.outgoing(index, len))?);
        let (seen, message) = (endpoint.probe(previous)?, endpoint.claim(previous)?);
        ensure!((seen.tag, seen.len) == (tag, len), "a probe found {seen:?}");
        ensure!(message.status() == seen, "a probe and a claim found different messages");
        ensure!(endpoint.try_probe((previous, tag))?.is_none(), "a claimed message still matches");
        let mut incoming = round.far(vec![0; len])?;
        message.recv(incoming.target())?;
        send.finish().0?;
        round.expect_incoming(index, len, &incoming.contents()?)
    })
}

/// A cancelled receive takes nothing, and leaves the message to the next.
pub fn cancel(round: &mut Round) -> Result<()> {
    let (endpoint, (previous, next)) = (round.endpoint, round.neighbours());
    let len = round.length(LONGEST / 4);
    let mut doomed = endpoint.start_recv((previous, Tag(0)), round.far(vec![0; len])?);
    let heir = endpoint.start_recv((previous, Tag(0)), round.far(vec![0; len])?);
    doomed.cancel();
    round.barrier()?;
    endpoint.send((next, Tag(0)), round.near(round.outgoing(0, len))?.source())?;
    let ((cancelled, untouched), (received, incoming)) = (doomed.finish(), heir.finish());
    ensure!(cancelled == Err(Error::Cancelled), "a cancelled receive gave {cancelled:?}");
    ensure!(
        untouched.contents()?.iter().all(|&byte| byte == 0),
        "a cancelled receive was written to"
    );
    received?;
    round.expect_incoming(0, len, &incoming.contents()?)
}

/// Requests that are started again and again, and completed by each kind of wait and test.
pub fn persistent(round: &mut Round) -> Result<()> {
    let (endpoint, (previous, next)) = (round.endpoint, round.neighbours());
    let (len, kept) = (round.length(LONGEST / 16), "a finished request kept its buffer");
    let mut requests = [
        endpoint.prepare_recv((previous, Tag(0)), round.far(vec![0; len])?),
        endpoint.prepare_send((next, Tag(0)), round.near(Vec::new())?),
    ];
    (0..12).try_for_each(|index| {
        *requests[1].buffer().context(kept)? = round.near(round.outgoing(index, len))?;
        requests.iter_mut().try_for_each(|request| request.start())?;
        match index % 3 {
            0 => endpoint.wait_all(&mut requests)?,
            1 => {
                while let Some((_, outcome)) = endpoint.wait_any(&mut requests)? {
                    outcome?;
                }
            }
            _ => {
                while endpoint.test_all(&mut requests).transpose()?.is_none() {
                    endpoint.idle()?;
                }
            }
        }
        round.expect_incoming(index, len, &requests[0].buffer().context(kept)?.contents()?)
    })
}

/// Calls to a handler at the next rank, which echoes them.
pub fn active(round: &mut Round) -> Result<()> {
    const ECHO: Tag = Tag(9);
    let (endpoint, (_, next)) = (round.endpoint, round.neighbours());
    let mut handlers = Handlers::new(LONGEST);
    handlers.on(ECHO, |endpoint, call, bytes| endpoint.send((call.source, ECHO), bytes));
    (0..8).try_for_each(|index| {
        let len = round.length(LONGEST / 16);
        let outgoing = round.near(round.outgoing(index, len))?;
        let echo = endpoint.start_recv((next, ECHO), round.far(vec![0; len])?);
        // A call may wait for its handler, so the ranks take turns: one with a lower next goes last.
        if round.next_rank() > round.rank() {
            endpoint.send_active((next, ECHO), outgoing.source())?;
            endpoint.serve(&mut handlers)?;
        } else if round.size() > 1 {
            endpoint.serve(&mut handlers)?;
            endpoint.send_active((next, ECHO), outgoing.source())?;
        } else {
            return Ok(());
        }
        let (outcome, incoming) = echo.finish();
        outcome?;
        round.verify(round.next_rank(), &incoming.contents()?, &round.outgoing(index, len))
    })
}
