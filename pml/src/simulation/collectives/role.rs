//! One member's side of a call: how it lays out its buffers, and what they must hold afterwards.

use std::ops::Range;

use fastrand::Rng;

use super::call::{Arguments, Call, has_one_buffer, varies};
use super::rule::{Rule, are_close};
use crate::CollectiveKind::*;
use crate::simulation::buffer::{Buffer, noise};
use crate::{Buffers, Collective, ElementType, Parts, Rank};

/// The packed bytes of a buffer, and where its parts lie in them.
#[derive(Clone)]
struct Sheet {
    bytes: Vec<u8>,
    places: Vec<Range<usize>>,
}

impl Sheet {
    /// Noise, with room for these parts. If there is a `gap`, they lie in any order, and multiples of it apart.
    fn blank(rng: &mut Rng, parts: &[&[u8]], gap: Option<usize>) -> Self {
        let mut order = Vec::from_iter(0..parts.len());
        gap.inspect(|_| rng.shuffle(&mut order));
        let mut skip = || gap.map_or(0, |gap| gap * rng.usize(..3));
        let (mut places, mut end) = (vec![0..0; parts.len()], skip());
        for index in order {
            places[index] = end..end + parts[index].len();
            end = places[index].end + skip();
        }
        Self { bytes: noise(rng, end).into(), places }
    }

    fn holding(mut self, parts: &[&[u8]]) -> Self {
        for (place, part) in self.places.iter().zip(parts) {
            self.bytes[place.clone()].copy_from_slice(part);
        }
        self
    }

    /// The same bytes, as if they had only one of their parts.
    fn only(self, part: usize) -> Self {
        Self { places: vec![self.places[part].clone()], ..self }
    }

    fn parts(&self, size: usize) -> Parts {
        Parts::from_ranges(self.places.iter().map(|it| it.start / size..it.end / size))
    }
}

pub struct Role {
    pub collective: Collective,
    input: Option<Vec<u8>>,
    /// The output at the start, and the places in it that the call may write.
    before: Sheet,
    /// The output after a success, and the places of the results.
    after: Sheet,
    pub is_rounded: bool,
}

impl Role {
    pub fn new(rng: &mut Rng, call: &Call, member: usize, may_say_bytes: bool) -> Self {
        let (Arguments { kind, root, rule, .. }, [gives, gets]) =
            (&call.arguments, call.exchange(member));
        let (kind, combiner, size) = (*kind, rule.combiner(), rule.size());
        let splits_input = matches!(kind, Scatter | Scatterv | ReduceScatter | ReduceScatterv);
        let gap = (varies(kind) && rng.u8(..4) > 0).then_some(size);
        let input_gap = gap.filter(|_| splits_input || kind == Alltoallv);
        let input = Sheet::blank(rng, &gives, input_gap).holding(&gives);
        let mut output = Sheet::blank(rng, &gets, gap.filter(|_| !splits_input));
        if kind == ExclusiveScan {
            output.bytes = noise(rng, input.bytes.len()).into();
        }

        let says_bytes = may_say_bytes && !kind.is_reduction() && rng.u8(..8) == 0;
        let element = if says_bytes { ElementType::BYTES } else { combiner.element() };
        let mut collective = Collective::new(kind);
        (collective.root, collective.element) = (Rank(*root as u32), element);
        collective.combiner = kind.is_reduction().then_some(combiner);
        if matches!(kind, Scatterv | Alltoallv | ReduceScatterv) {
            collective.sent = input.parts(element.size());
        }
        if matches!(kind, Gatherv | Allgatherv | Alltoallv) {
            collective.received = output.parts(element.size());
        }

        let is_even = || gives.iter().map(|it| it.len()).eq(gets.iter().map(|it| it.len()));
        let is_in_place = has_one_buffer(kind) || rng.bool() && (kind != Alltoallv || is_even());
        let (before, after) = if !is_in_place || gives.is_empty() {
            (output.clone(), output)
        } else if gets.is_empty() {
            let untouched = Sheet { places: Vec::new(), ..input.clone() };
            (untouched.clone(), untouched)
        } else if splits_input {
            let own = input.clone().only(member);
            (if kind.is_reduction() { input.clone() } else { own.clone() }, own)
        } else {
            let given =
                if gives.len() < gets.len() { output.clone().only(member) } else { output.clone() };
            (Sheet { bytes: given.holding(&gives).bytes, ..output.clone() }, output)
        };
        let (input, after) = ((!is_in_place).then_some(input.bytes), after.holding(&gets));
        let is_rounded = kind.is_reduction() && *rule == Rule::RoundedSum;
        Self { collective, input, before, after, is_rounded }
    }

    /// The output, then the input if there is one, and the engine's view of them.
    pub fn buffers(&self, rng: &mut Rng) -> (Vec<Buffer>, Buffers) {
        let all = [&self.before.bytes].into_iter().chain(&self.input);
        let mut all = Vec::from_iter(all.map(|it| Buffer::scattering(rng, it).anywhere()));
        let (output, input) = (all[0].convertor(), all.get_mut(1).map(Buffer::convertor));
        (all, Buffers { input, output })
    }

    /// Checks that the call has written nothing but its results, whatever its outcome.
    pub fn has_kept_the_rest(&self, buffers: &[Buffer]) -> bool {
        let mut output = buffers[0].contents().into_owned();
        for place in &self.before.places {
            output[place.clone()].copy_from_slice(&self.before.bytes[place.clone()]);
        }
        (output == self.before.bytes || buffers[0].awaits_kernel())
            && self.input.iter().all(|it| buffers[1].holds(it) || buffers[1].awaits_kernel())
    }

    /// The results of a call that has succeeded, if they are right.
    pub fn results(&self, buffers: &[Buffer]) -> Option<Vec<u8>> {
        let [found, wanted] = [&buffers[0].contents()[..], &self.after.bytes].map(|bytes| {
            Vec::from_iter(self.after.places.iter().map(|it| &bytes[it.clone()])).concat()
        });
        (found == wanted || self.is_rounded && are_close(&found, &wanted)).then_some(found)
    }
}
