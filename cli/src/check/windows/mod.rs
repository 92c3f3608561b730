//! Exercises of one-sided access, and the steps that they share.
//!
//! In most of them a rank works on the next rank's window, and so knows what the previous rank has
//! done to its own. They move little and pin little, to suit a slow link and a low memlock limit.

pub mod atomics;
pub mod copies;
pub mod keys;
pub mod pages;
pub mod reductions;
pub mod synchronisation;

use anyhow::Result;
use byway::{Atomics, Element, Key, RemoteWindow, Rights, Tag, Window};

use super::round::Round;

const MAX_KEY: usize = 64 << 10;

/// A way to make a window that holds some bytes.
type Backing<B> = fn(&Round, &[u8]) -> Result<Window<B>>;

/// A window that local peers map.
fn allocated(round: &Round, bytes: &[u8]) -> Result<Window> {
    let window = round.endpoint.window(bytes.len())?;
    window.write(0, bytes)?;
    Ok(window)
}

/// A window that no peer can map.
fn from_vector(round: &Round, bytes: &[u8]) -> Result<Window<Vec<u8>>> {
    Ok(round.endpoint.window_from(bytes.to_vec(), Atomics::Lock)?)
}

/// Gives a key to the previous rank, and returns the next rank's.
fn trade(round: &Round, key: &Key) -> Result<Vec<u8>> {
    let ((previous, next), mut theirs) = (round.neighbours(), vec![0; MAX_KEY]);
    let status = round.endpoint.send_recv(
        (previous, Tag(0)),
        key.as_bytes(),
        (next, Tag(0)),
        &mut theirs,
    )?;
    theirs.truncate(status.len);
    Ok(theirs)
}

/// Opens all of a window to the previous rank, and attaches to the next rank's.
fn link<B>(round: &Round, window: &Window<B>) -> Result<RemoteWindow> {
    Ok(round.endpoint.attach(&trade(round, &window.key(.., Rights::all())?)?)?)
}

/// Ends what [`link`] began, and checks every byte that the previous rank has left in the window.
fn settle<B>(round: &Round, window: &Window<B>, remote: RemoteWindow, model: &[u8]) -> Result<()> {
    round.endpoint.flush(remote.owner())?;
    drop(remote);
    round.barrier()?;
    round.endpoint.revoke_all(window)?;
    let mut found = vec![0; window.size()];
    window.read(0, &mut found)?;
    round.verify(round.previous_rank(), &found, model)
}

fn bytes<T: Element>(elements: &[T]) -> Vec<u8> {
    elements.iter().flat_map(|element| element.as_bytes()).copied().collect()
}
