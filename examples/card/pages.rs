//! Scattered pages between two hosts. The owner polls, as its progress thread would.

use std::time::Instant;

use anyhow::{Result, ensure};
use byway::{Counters, Pages, Paging, Rights, Transfer};

use crate::hosts::{Hosts, PATIENCE};

const CACHE: usize = 256 << 20;
/// The nanoseconds that Byway's own code is taken to spend on a page, besides posting it.
/// `compare/page-cost` measures that.
const SOFTWARE: f64 = 45.0;

/// The bytes a nanosecond of one transfer of a random quarter of a cache, from its start to its end.
pub fn rate(hosts: &Hosts, page: usize, is_read: bool) -> Result<f64> {
    let ([near, far], paging) = (hosts.endpoints(), Paging::new(page));
    let filled = |salt| Vec::from_iter((0..CACHE as u64 / 8).map(|word| word | salt));
    let ours = near.window_from(filled(0), Default::default())?;
    let theirs = far.window_from(filled(1 << 40), Default::default())?;
    ours.key(.., Rights::READ | Rights::WRITE)?;
    let remote = near.attach(theirs.key(.., Rights::READ | Rights::WRITE)?.as_bytes())?;
    let [here, there] = [(); 2].map(|()| {
        let mut all = Vec::from_iter(0..CACHE / page);
        fastrand::shuffle(&mut all);
        all[..all.len() / 4].to_vec()
    });
    let pages = Pages::by_index((&paging, &here), (&paging, &there))?;
    let posted = |counters: Counters| -> u64 {
        counters.rails.iter().map(|rail| (rail.put_bytes + rail.get_bytes) / page as u64).sum()
    };
    let mut charged = [near, far].map(|endpoint| posted(endpoint.counters()));
    let describe = if is_read { Transfer::read } else { Transfer::write };

    // A progress thread would poll out of its host's turn, so both engines stay entered.
    let (clocks, deadline) = (hosts.start_clocks(), Instant::now() + PATIENCE);
    // SAFETY: only this transfer's outcome is taken, and its windows are left alone until then.
    let (owner, id, origin) = unsafe {
        (
            far.worker().enter()?,
            describe(&ours, &remote, &pages).start_in(near)?,
            near.worker().enter()?,
        )
    };
    let (mut engines, mut host) = ([origin, owner], 0);
    let outcome = loop {
        ensure!(Instant::now() < deadline, "the model has stopped making progress");
        let new = posted(engines[host].core().counters()) - charged[host];
        charged[host] += new;
        clocks.spend(host, 1.0 + SOFTWARE * new as f64);
        if let Some(outcome) = engines[0].core().take(id) {
            break outcome;
        }
        host = clocks.behind();
        engines[host].core().progress();
    };
    let elapsed = clocks.now(0);
    drop((clocks, engines));
    outcome?;
    let (mut a, mut b) = (vec![0_u8; page], vec![0_u8; page]);
    for (here, there) in here.iter().zip(there) {
        ours.read(here * page, &mut a).and(theirs.read(there * page, &mut b))?;
        ensure!(a == b, "page {here} has wrong bytes");
    }
    Ok(pages.len() as f64 / elapsed)
}
