//! `read-pages` and `write-pages`: scattered pages between two caches, as inference servers move them.
//!
//! The first rank moves a random quarter of the pages to or from other random pages of the second, which
//! does not wait in Byway meanwhile. Every transfer has new indices, and its time includes describing it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byway::{
    After, Gpu, Job, Pages, Paging, Peer, Rank, RemoteWindow, Rights, Tag, Transfer, Window,
};
use rustix::mm::{Advice, madvise};

use super::buffers::word;
use crate::memory::heap_window;

const KEY: Tag = Tag(1);
const DONE: Tag = Tag(2);
/// The transfers of a row, at least. The first is not counted.
const TRANSFERS: usize = 4;
/// How often the owner looks whether the row is over.
const NAP: Duration = Duration::from_millis(50);
const HUGE_PAGE: usize = 2 << 20;

/// One rank's cache, and the other's.
pub struct Caches {
    ours: Window,
    theirs: RemoteWindow,
}

/// Zeros on the heap, on huge pages where the system allows, as NumPy makes them.
fn zeros(len: usize) -> Result<Vec<u64>> {
    let mut words = Vec::<u64>::new();
    words.try_reserve_exact(len / 8)?;
    let (start, skipped) = (words.as_mut_ptr(), words.as_ptr().addr().wrapping_neg() % HUGE_PAGE);
    // SAFETY: the range lies in the vector, and the advice changes no byte.
    let _only_advice = unsafe {
        madvise(
            start.wrapping_byte_add(skipped).cast(),
            len.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE,
            Advice::LinuxHugepage,
        )
    };
    words.resize(len / 8, 0);
    Ok(words)
}

impl Caches {
    /// Makes a cache of `len` bytes, on a GPU if it is given one.
    pub fn new(job: &Job, peer: Peer, gpu: Option<Gpu>, len: usize) -> Result<Self> {
        let ours = match gpu {
            Some(gpu) => job.gpu_window(gpu.allocate(len / 8 * 8)?.after(After::Nothing))?,
            None => heap_window(job, zeros(len)?)?,
        };
        job.send((peer, KEY), ours.key(.., Rights::READ | Rights::WRITE)?.as_bytes())?;
        Ok(Self { ours, theirs: job.attach(&job.recv_vec((peer, KEY), 1 << 16)?.0)? })
    }

    /// Does a row, and gives the seconds for each page of its median transfer.
    pub fn measure(
        &self,
        job: &Job,
        (is_read, page): (bool, usize),
        budget: Duration,
    ) -> Result<f64> {
        let (peer, words) = (self.theirs.owner(), self.ours.size() / 8);
        for start in (0..words).step_by(1 << 16) {
            let fresh = Vec::from_iter(
                (start..words.min(start + (1 << 16))).map(|at| word(job.rank(), at)),
            );
            self.ours.write(8 * start, &fresh)?;
        }
        job.barrier(job.world())?;
        let (count, mut seconds) = (self.ours.size() / page, [0.0]);
        let mut last = [vec![0; count / 4], vec![0; count / 4]];
        if job.rank() == Rank(0) {
            seconds = [self.time(job, (is_read, page), budget, &mut last)?];
            job.send((peer, DONE), "")?;
        } else {
            while job.try_probe((peer, DONE))?.is_none() {
                std::thread::sleep(NAP);
            }
            job.recv_vec((peer, DONE), 0)?;
        }
        job.broadcast(job.world(), Rank(0), &mut seconds)?;
        last.iter_mut().try_for_each(|indices| job.broadcast(job.world(), Rank(0), indices))?;
        let [to, from] = if is_read { [0, 1] } else { [1, 0] };
        if job.rank().0 as usize == to {
            let mut found = vec![0_f64; page / 8];
            for (&here, &there) in last[to].iter().zip(&last[from]) {
                self.ours.read(here as usize * page, &mut found)?;
                let expected = (there as usize * page / 8..).map(|at| word(Rank(from as u32), at));
                ensure!(
                    found.iter().copied().eq(expected.take(page / 8)),
                    "page {here} has wrong bytes"
                );
            }
        }
        Ok(seconds[0] / (count / 4) as f64)
    }

    /// The seconds of the median transfer. It leaves the indices of the last in `indices`.
    fn time(
        &self,
        job: &Job,
        (is_read, page): (bool, usize),
        budget: Duration,
        indices: &mut [Vec<u32>; 2],
    ) -> Result<f64> {
        let (paging, mut all) =
            (Paging::new(page), Vec::from_iter(0..(self.ours.size() / page) as u32));
        let (mut times, mut spent) = (Vec::new(), Duration::ZERO);
        while times.len() < TRANSFERS || spent < budget {
            for chosen in &mut *indices {
                fastrand::shuffle(&mut all);
                chosen.copy_from_slice(&all[..all.len() / 4]);
            }
            let start = Instant::now();
            let pages = Pages::by_index((&paging, &indices[0]), (&paging, &indices[1]))?;
            let describe = if is_read { Transfer::read } else { Transfer::write };
            job.transfer(describe(&self.ours, &self.theirs, &pages))?;
            spent += *times.push_mut(start.elapsed());
        }
        times[1..].sort();
        Ok(times[times.len().div_ceil(2)].as_secs_f64())
    }
}
