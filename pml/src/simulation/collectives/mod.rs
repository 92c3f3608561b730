//! The model of collectives.
//!
//! A call succeeds only once every member has started it alike, and then has the right bytes. It fails
//! only if members have lost each other, or if one has got this call or an earlier one wrong, or has
//! interrupted it. The error says which. Either way it writes nothing but its results.

mod call;
mod role;
mod rule;
mod team;

use std::rc::Rc;

use fastrand::Rng;

use self::call::{KINDS, MISTAKES};
use self::rule::RULES;
use self::team::{Script, Team};
use super::rail::Rail;
use super::run::{MAX_RANKS, World, peer};
use crate::engine::Engine;
use crate::{Rank, job_group};

/// All that a run of many seeds must reach.
pub fn expected() -> impl Iterator<Item = String> {
    let cases = [
        "GPU buffer",
        "all members refused one",
        "another under way",
        "failed for a dead member",
        "failed for a lost connection",
        "failed for a member that died before it",
        "failed for an interruption",
        "group by derive_group",
        "group by subgroup",
        "hosts interleaved",
        "hosts uneven",
        "interrupted by Abandon",
        "interrupted by Cancel",
        "interrupted by Drop",
        "no results",
        "ran on before a failed one",
        "repeated without an operation",
        "same bits at another member",
        "same bits in another group",
        "strided buffer",
    ];
    let forms = KINDS.iter().flat_map(|kind| {
        let apart = (!call::has_one_buffer(*kind)).then(|| format!("{kind:?}"));
        [format!("{kind:?} in place")].into_iter().chain(apart)
    });
    (cases.map(String::from).into_iter().chain(forms))
        .chain(RULES.map(|rule| format!("reduced by {rule:?}")))
        .chain(MISTAKES.map(|mistake| format!("told of a wrong {mistake:?}")))
        .chain((1..=MAX_RANKS).map(|members| format!("size {members:02}")))
        .map(|case| format!("collective: {case}"))
}

/// The groups of a run: the job's own, and some that are made of it.
pub struct Teams {
    teams: Vec<Team>,
    /// Whether the ranks stay until all have made their calls. A rank that leaves sooner could end
    /// another's wait that would otherwise have been a hang.
    linger: bool,
}

impl Teams {
    /// Each group makes at most `calls` calls. The ranks of one of the `hosts` share memory.
    pub fn new(rng: &mut Rng, engines: &mut [Engine<Rail>], hosts: &[usize], calls: usize) -> Self {
        let everyone = Vec::from_iter(0..engines.len());
        let job = |&rank: &usize| {
            job_group(everyone.iter().copied().map(peer).collect(), Rank(rank as u32)).unwrap()
        };
        let parents = Vec::from_iter(everyone.iter().map(job));
        let script = Rc::new(Script::random(rng, everyone.len(), calls));
        let members = everyone.iter().copied().zip(parents.clone());
        let mut teams = vec![Team::new(rng, members, hosts, script.clone(), None)];
        for _ in 0..rng.usize(..4).saturating_sub(1).min(calls) {
            let (mut ranks, mut script) = (everyone.clone(), script.clone());
            // Otherwise it makes the job's calls again, with other buffers and other delays.
            if rng.u8(..3) > 0 {
                rng.shuffle(&mut ranks);
                ranks.truncate(rng.usize(1..=ranks.len()));
                script = Script::random(rng, ranks.len(), calls.div_ceil(2)).into();
            }
            let listed = Vec::from_iter(ranks.iter().map(|&rank| Rank(rank as u32)));
            let nonce = rng.bool().then(|| rng.u64(..));
            let member = |rank: usize| {
                let (mut core, parent) = (engines[rank].core(), &parents[rank]);
                let group = match nonce {
                    Some(nonce) => core.derive_group(parent, &listed, &[nonce]),
                    None => core.subgroup(parent, &listed),
                };
                (rank, group.unwrap())
            };
            let origin = nonce.map_or("group by subgroup", |_| "group by derive_group");
            teams.push(Team::new(rng, ranks.into_iter().map(member), hosts, script, Some(origin)));
        }
        Self { teams, linger: calls > 0 && rng.u8(..3) > 0 }
    }

    /// Does the rank's part, and says whether it is free to leave.
    pub fn advance(&mut self, world: &mut World, rank: usize) -> bool {
        let is_done = self.teams.iter_mut().fold(true, |all, team| team.advance(world, rank) & all);
        is_done && (!self.linger || self.teams.iter().all(|team| team.is_over(world)))
    }

    /// Whether every call has run to its end at every member.
    pub fn are_unbroken(&self) -> bool {
        self.teams.iter().all(Team::is_unbroken)
    }
}
