//! Keys to part of a window: what they allow, what they refuse, and their revocation.

use anyhow::{Result, bail};
use byway::{Buffer, BufferMut, Endpoint, Error, LayoutError, Op, RemoteWindow, Rights, Strided};

use super::{Backing, adopted, allocated, expect_in, trade};
use crate::check::round::Round;

const SIZE: usize = 8192;

/// Fails unless an operation ends in an error that matches the pattern.
macro_rules! refused {
    ($operation:expr, $error:pat) => {
        match $operation {
            Err($error) => {}
            Err(error) if error.gone_peer().is_some() => return Err(error.into()),
            other => bail!("`{}` gave {other:?}", stringify!($operation)),
        }
    };
}

pub fn keys(round: &mut Round) -> Result<()> {
    partial(round, allocated)?;
    partial(round, adopted)
}

fn partial(round: &mut Round, backing: Backing) -> Result<()> {
    let (endpoint, mut model) = (round.endpoint, round.outgoing(0, SIZE));
    let (start, len) = (8 * round.rng.usize(1..SIZE / 16), round.rng.usize(16..SIZE / 2));
    let (mut window, part) = (backing(round, round.ends.far, &model)?, start..start + len);
    let key = window.key(part.clone(), Rights::READ | Rights::WRITE)?;
    let theirs = trade(round, &key)?;
    let copier = endpoint.attach(&theirs)?;
    overstep(endpoint, &copier)?;
    if round.ends.far.is_none() {
        let adder = endpoint.attach(&trade(round, &window.key(part.clone(), Rights::ATOMIC)?)?)?;
        overstep_rights(endpoint, &copier, &adder)?;
    }
    let mut damaged = theirs.clone();
    damaged.last_mut().into_iter().for_each(|byte| *byte ^= 1);
    refused!(endpoint.attach(&damaged), Error::BadKey(_));
    refused!(window.slice::<u8>(part.clone()), Error::Misuse(_));

    // Nothing has changed, and the key still works.
    let mut found = round.near(vec![0; len])?;
    endpoint.get(&copier, 0, found.target())?;
    let untouched = round.bytes_of(round.next_rank(), 0, SIZE);
    round.verify(round.next_rank(), &found.contents()?, &untouched[part.clone()])?;
    endpoint.put(&copier, 0, round.near(round.outgoing(1, len))?.source())?;
    model[part].copy_from_slice(&round.bytes_of(round.previous_rank(), 1, len));

    // There is no flush: a revocation waits for what has been put.
    round.barrier()?;
    endpoint.revoke(&key)?;
    round.barrier()?;
    refused!(endpoint.put(&copier, 0, &[0_u64]), Error::Revoked(_));
    refused!(endpoint.attach(&theirs), Error::BadKey(_));
    endpoint.revoke_all(&window)?;
    match round.ends.far {
        None => round.verify(round.previous_rank(), window.slice(..)?, &model),
        Some(_) => expect_in(round, &window, &model),
    }
}

/// Tries places that a key does not open.
fn overstep(endpoint: &Endpoint, copier: &RemoteWindow) -> Result<()> {
    let (word, edge) = (&[u64::MAX], copier.size() - 7);
    let (overlapping, short) = (Strided::of::<u8>(4, &[(2, 2)])?, Strided::contiguous(4));
    refused!(endpoint.put(copier, edge, word), Error::OutsideWindow { .. });
    refused!(endpoint.get(copier, usize::MAX, &mut [0_u64]), Error::OutsideWindow { .. });
    refused!(endpoint.put(copier, (0, &overlapping), word), Error::Layout(LayoutError::Overlap));
    refused!(endpoint.put(copier, (0, &short), word), Error::LengthMismatch { .. });
    let batch = [(0, word.into()), (edge, word.into())];
    refused!(endpoint.put_batch(copier, &batch), Error::OutsideWindow { .. });
    Ok(())
}

/// Tries what a key to get and put, and a key to accumulate, do not allow.
fn overstep_rights(endpoint: &Endpoint, copier: &RemoteWindow, adder: &RemoteWindow) -> Result<()> {
    let word = &[u64::MAX];
    refused!(endpoint.put_signal(copier, 8, word, (0, Op::Sum, 1)), Error::Forbidden(_));
    refused!(endpoint.swap(copier, 0, 1_u64), Error::Forbidden(Rights::ATOMIC));
    refused!(endpoint.put(adder, 0, word), Error::Forbidden(Rights::WRITE));
    refused!(endpoint.get(adder, 0, &mut [0_u64]), Error::Forbidden(Rights::READ));
    refused!(endpoint.swap(adder, 4, 1_u64), Error::Misaligned { .. });
    refused!(endpoint.accumulate(adder, 0, Op::Xor, &[1.0_f32]), Error::Misuse(_));
    Ok(())
}
