//! Ranks that all update one window at once, and must lose nothing.

use anyhow::Result;
use byway::{Atomics, Collective, Endpoint, Group, Op, Placement, Rank, RemoteWindow, Window};

use super::{adopted, allocated, bytes};
use crate::check::round::Round;

const TURNS: usize = 3;

/// Where each thing is in the window. The two of 32 bits share a word, which a NIC updates whole.
const TICKETS: usize = 0;
const COUNT: usize = 8;
const BATON: usize = 16;
const FLOAT: usize = 20;
const SUMS: usize = 24;

/// Under the window's lock, which the owner takes too.
pub fn by_lock(round: &mut Round) -> Result<()> {
    let zeros = vec![0; SUMS + 8 * 4096_usize.div_ceil(round.size())];
    contend(round, allocated(round, None, &zeros)?, Atomics::Lock)?;
    contend(round, adopted(round, None, &zeros)?, Atomics::Lock)
}

/// By the owner's NIC, which takes a round trip for each element.
pub fn by_nic(round: &mut Round) -> Result<()> {
    contend(round, nic_window(round.endpoint)?, Atomics::Nic)
}

fn nic_window(endpoint: &Endpoint) -> byway::Result<Window> {
    endpoint.window_with(SUMS + 16, Placement::default(), Atomics::Nic)
}

/// The rail that does the atomics of this endpoint's windows, if it has one.
fn nic_of(endpoint: &Endpoint) -> String {
    let mut rails = endpoint.counters().rails.into_iter().map(|rail| rail.name);
    rails.find(|name| name.starts_with("verbs")).unwrap_or_default()
}

/// Whether every rank's first verbs rail has atomics, and links it to all the others.
pub fn nics_link_all(endpoint: &Endpoint, world: &Group) -> Result<bool> {
    let nic = nic_of(endpoint);
    let mut links = !nic.is_empty() && world.size() > 1 && nic_window(endpoint).is_ok();
    let own = world.peer(world.rank())?;
    for &peer in world.members().iter().filter(|&&peer| peer != own) {
        links = links && endpoint.transports_to(peer)?.contains(&nic);
    }
    let mut votes = [u8::from(links)];
    endpoint.collective(world, &Collective::allreduce(Op::And), &mut votes)?;
    Ok(votes == [1])
}

/// A multiple of `weight` for each sum in a window of `size` bytes.
fn multiples(weight: usize, size: usize) -> Vec<u64> {
    (1..=(size - SUMS) / 8).map(|index| (index * weight) as u64).collect()
}

/// Takes a ticket, and leaves it as the baton. Returns it, and the baton that was there.
fn take_turn(round: &Round, remote: &RemoteWindow) -> Result<[u64; 2]> {
    let endpoint = round.endpoint;
    endpoint.accumulate(remote, SUMS, Op::Sum, &multiples(round.rank() + 1, remote.size()))?;
    endpoint.accumulate(remote, FLOAT, Op::Sum, &[1.0_f32])?;
    let ticket = endpoint.fetch_op(remote, TICKETS, Op::Sum, 1_u64)? + 1;
    let baton = endpoint.swap(remote, BATON, ticket as u32)?;
    let mut guess = ticket - 1;
    loop {
        match endpoint.compare_swap(remote, COUNT, guess, guess.wrapping_add(1))? {
            found if found == guess => return Ok([ticket, baton.into()]),
            found => guess = found,
        }
    }
}

fn contend(round: &mut Round, window: Window, atomics: Atomics) -> Result<()> {
    let (endpoint, owner) = (round.endpoint, round.any_rank());
    // An owner has no link through its own NIC.
    let players = (0..round.size()).filter(|&rank| atomics == Atomics::Lock || rank != owner);
    let players = Vec::from_iter(players);
    let windows = endpoint.group_window(round.world, window)?;
    let remote = endpoint.window_at(&windows, Rank(owner as u32))?;

    let (mut own, mut all) = ([[0; 2]; TURNS], vec![[[0; 2]; TURNS]; round.size()]);
    let mut is_cut_off = [0_u8];
    if players.contains(&round.rank())
        && let Err(error) =
            own.iter_mut().try_for_each(|turn| take_turn(round, remote).map(|taken| *turn = taken))
    {
        // No other rail can stand in for a NIC's atomics, so after its failover they rightly fail.
        let rails = endpoint.transports_to(round.peer(owner))?;
        if atomics == Atomics::Lock || rails.contains(&nic_of(endpoint)) {
            return Err(error);
        }
        is_cut_off = [1];
    }
    endpoint.fence(&windows)?;
    endpoint.allgather(round.world, &[own], &mut all)?;
    endpoint.collective(round.world, &Collective::allreduce(Op::Or), &mut is_cut_off)?;

    if round.rank() == owner && is_cut_off == [0] {
        let (mut found, mut baton) = (vec![0; windows.size()], [0_u32]);
        windows.read(0, &mut found)?;
        windows.read(BATON, &mut baton)?;
        let turns = (players.len() * TURNS) as u64;
        let sums = multiples(players.iter().map(|rank| (rank + 1) * TURNS).sum(), found.len());
        let model = [bytes(&[turns, turns]), bytes(&baton), bytes(&[turns as f32]), bytes(&sums)];
        round.verify(owner, &found, &model.concat())?;

        // Each ticket was given out once. Each baton was taken once, or is still there.
        for (column, unseen) in [0, baton[0].into()].into_iter().enumerate() {
            let seen = players.iter().flat_map(|&rank| all[rank]).map(|turn| turn[column]);
            let mut seen = Vec::from_iter(seen.chain([unseen]));
            seen.sort_unstable();
            round.verify(owner, &bytes(&seen), &bytes(&Vec::from_iter(0..=turns)))?;
        }
    }
    Ok(())
}
