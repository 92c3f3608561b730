//! Exercises of collectives, against a [model], on the world and on groups that are made of it.

mod model;

use anyhow::{Context, Result, ensure};
use byway::zerocopy::IntoBytes;
use byway::{Collective, Group, Op, Pair, Pattern, Rank};
use fastrand::Rng;

use self::model::{Form, Kind, Model};
use super::bytes::Bytes;
use super::layout::{Inbox, Layout, Outbox};
use super::round::{LONGEST, Round};

/// Calls of up to this many bytes take the algorithms with the fewest steps.
const SHORT: usize = 2 << 10;
/// From this many they take those that move the fewest bytes.
const LONG: usize = 96 << 10;
/// With this many, an allreduce between two hosts has several segments.
const SEGMENTED: usize = 1100 << 10;

/// The most bytes in a call. It is less in a large job, where each rank works out what all the others give.
fn limit(round: &Round) -> usize {
    (LONGEST / 2).min(8 * LONGEST / round.size())
}

/// A length of `least` to half as much again.
fn length_from(round: &mut Round, least: usize) -> usize {
    round.rng.usize(least..least + least / 2).min(limit(round))
}

/// A collective at this member, with its buffers.
struct Call<'g> {
    group: &'g Group,
    model: Model,
    collective: Collective<u64>,
    input: Option<(Layout, Bytes)>,
    output: (Layout, Bytes),
    result: Vec<u64>,
}

impl<'g> Call<'g> {
    /// Every member gives the same `seed`. Each has layouts of its own.
    fn new(round: &Round, group: &'g Group, form: Form, len: usize, seed: u64) -> Result<Self> {
        let (mut rng, rank) = (Rng::with_seed(seed), group.rank().0 as usize);
        let model = Model::random(&mut rng, form, group.members().len(), len);
        let mut rng = Rng::with_seed(rng.u64(..) ^ rank as u64);
        let side = model.side(rank, &mut rng);
        let mut lay_out = |home, words: &[u64]| {
            let layout = Layout::exact(&mut rng, home, size_of_val(words));
            Bytes::new(home, layout.image(words.as_bytes())).map(|memory| (layout, memory))
        };
        let input = side.input.map(|words| lay_out(round.ends.near, &words)).transpose()?;
        let output = lay_out(round.ends.far, &side.before)?;
        Ok(Self { group, model, collective: side.collective, input, output, result: side.after })
    }

    fn lend(&mut self) -> Result<Loans<'_>> {
        let input =
            self.input.as_ref().map(|(layout, memory)| layout.outbox(memory)).transpose()?;
        Ok((self.group, &self.collective, input, self.output.0.inbox(&mut self.output.1)?))
    }

    /// Checks all of the output's memory.
    fn verify(&self, round: &Round) -> Result<()> {
        let (layout, memory) = &self.output;
        let what = format_args!("after {}", self.model);
        round.compare(what, &memory.contents()?, &layout.image(self.result.as_bytes()))
    }
}

type Loans<'a> = (&'a Group, &'a Collective<u64>, Option<Outbox<'a>>, Inbox<'a>);

/// Each collective as a blocking call, short and long. No wildcard receive may see their messages.
pub fn blocking(round: &mut Round) -> Result<()> {
    let endpoint = round.endpoint;
    let mut eavesdropper = endpoint.start_recv(Pattern::ANY, vec![0_u8; 8]);
    let mut plan = Vec::new();
    for form in Kind::forms() {
        plan.extend([(form, round.length(SHORT)), (form, length_from(round, LONG))]);
    }
    plan.push(((Kind::Allreduce, false), length_from(round, SEGMENTED)));
    for (form, len) in plan {
        let seed = round.rng.u64(..);
        let mut call = Call::new(round, round.world, form, len, seed)?;
        let (group, collective, input, mut output) = call.lend()?;
        match &input {
            Some(input) => {
                endpoint.collective(group, collective, (input.source()?, output.target()?))?
            }
            None => endpoint.collective(group, collective, output.target()?)?,
        }
        call.verify(round)?;
    }
    ensure!(endpoint.test(&mut eavesdropper).is_none(), "a receive matched a collective's message");
    Ok(())
}

/// Groups that are made in each way, with the world itself. A rank that is in none of some way has nothing there.
fn groups_of(round: &mut Round) -> Result<Vec<Option<Group>>> {
    let (endpoint, world, own) = (round.endpoint, round.world, round.rank());
    let expect = |group: Option<Group>, ranks: &[usize]| {
        let members = ranks.iter().map(|&rank| world.members()[rank]);
        let is_right = group.as_ref().is_none_or(|it| it.members().iter().copied().eq(members));
        ensure!(
            is_right && group.is_some() == ranks.contains(&own),
            "a new group is not {ranks:?}"
        );
        Ok(group)
    };
    let everyone = Vec::from_iter(0..round.size());

    let bid = |_| ((round.rng.u8(..6) > 0).then(|| round.rng.u64(..2)), round.rng.i64(-2..2));
    let bids = Vec::from_iter(everyone.iter().map(bid));
    let (mut alike, (colour, key)) = (everyone.clone(), bids[own]);
    alike.retain(|&rank| colour.is_some() && bids[rank].0 == colour);
    alike.sort_by_key(|&rank| bids[rank].1);

    let mut listed = everyone.clone();
    round.rng.shuffle(&mut listed);
    listed.truncate(round.rng.usize(listed.len().div_ceil(2)..=listed.len()));
    let ranks = Vec::from_iter(listed.iter().map(|&rank| Rank(rank as u32)));
    let subgroup = listed.contains(&own).then(|| endpoint.subgroup(world, &ranks)).transpose()?;

    Ok(vec![
        Some(world.clone()),
        expect(Some(endpoint.duplicate(world)?), &everyone)?,
        expect(endpoint.split(world, colour, key)?, &alike)?,
        expect(subgroup, &listed)?,
        Some(endpoint.split_by_host(world)?),
    ])
}

/// Each collective, of any length, on some group. All are under way at once.
pub fn groups(round: &mut Round) -> Result<()> {
    let (groups, mut forms, mut calls) = (groups_of(round)?, Kind::forms(), Vec::new());
    round.rng.shuffle(&mut forms);
    for (form, group) in forms.into_iter().zip(groups.iter().cycle()) {
        let (len, seed) = (round.length(limit(round)), round.rng.u64(..));
        if let Some(group) = group {
            // Groups that are made together must not have the same words.
            let first =
                round.world.rank_of(group.members()[0]).context("a stranger is in a group")?;
            calls.push(Call::new(round, group, form, len, seed ^ u64::from(first.0))?);
        }
    }
    let mut loans = calls.iter_mut().map(Call::lend).collect::<Result<Vec<_>>>()?;
    round.endpoint.scope(|scope| {
        for (group, collective, input, output) in &mut loans {
            match input {
                Some(input) => {
                    scope.collective(group, collective, (input.source()?, output.target()?))?
                }
                None => scope.collective(group, collective, output.target()?)?,
            };
        }
        scope.collective(round.world, &Collective::barrier(), ()).map(drop)
    })?;
    drop(loans);
    calls.iter().try_for_each(|call| call.verify(round))
}

/// Sums of floats that round differently in every order. All members must get the same bits, and again on a rerun.
pub fn same_bits(round: &mut Round) -> Result<()> {
    let (endpoint, world, kept) =
        (round.endpoint, round.world, "a finished request kept its buffer");
    for len in [SHORT, length_from(round, LONG)] {
        let (count, seed) = (len.div_ceil(8), round.rng.u64(..));
        let terms = |rank: usize| {
            let mut rng = Rng::with_seed(seed ^ rank as u64);
            (0..count).map(move |_| rng.f64() * f64::from(rng.u16(..)))
        };
        let input = round.near(Vec::from_iter(terms(round.rank())).as_bytes().into())?;
        let buffers = Pair { input, output: round.far(Vec::new())? };
        let sum = Collective::<f64>::allreduce(Op::Sum);
        let mut request = endpoint.prepare_collective(world, &sum, buffers);
        let mut run = || -> Result<Vec<u8>> {
            request.buffer().context(kept)?.output = round.far(vec![0; 8 * count])?;
            request.start().and_then(|()| endpoint.wait(&mut request))?;
            Ok(request.buffer().context(kept)?.output.contents()?.into())
        };
        let (first, second) = (run()?, run()?);
        round.compare(format_args!("after a second sum of the same floats"), &second, &first)?;
        let mut at_rank_0 = second;
        endpoint.broadcast(world, Rank(0), &mut at_rank_0)?;
        round.compare(format_args!("in a sum of floats, beside rank 0's"), &first, &at_rank_0)?;

        let mut model = vec![0.0; count];
        for rank in 0..round.size() {
            model.iter_mut().zip(terms(rank)).for_each(|(sum, term)| *sum += term);
        }
        // No term is negative, so each addition, here and in the call, errs by at most half of this.
        let tolerance = f64::EPSILON * round.size() as f64;
        for (&bytes, model) in first.as_chunks().0.iter().zip(model) {
            let found = f64::from_ne_bytes(bytes);
            ensure!(
                (found - model).abs() <= tolerance * model,
                "a sum of floats is {found}, not {model}"
            );
        }
    }
    Ok(())
}
