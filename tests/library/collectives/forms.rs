//! Every collective against the model, in every form of call and of buffer.

use std::sync::{Arc, Barrier};

use byway::{
    Buffer, BufferMut, Collective, Endpoint, Group, Op, Pair, Request, Source, Strided, Target,
    Transport,
};
use fastrand::Rng;

use super::{LONG, sum};
use crate::rig::model::{BLANK, Case, Kind, Share};
use crate::rig::{Network, config, loopback};

on!([sm, tcp, udp]:
    each_is_right_when_short,
    each_is_right_when_long,
    many_calls_are_under_way_on_one_group,
    groups_run_at_once_on_several_threads,
    a_long_call_completes_while_nobody_calls_the_library,
);

/// Elements that lie side by side, or in every other place.
struct Array(Vec<u32>, Option<Arc<Strided>>);

impl Array {
    fn new(elements: &[u32], is_strided: bool) -> Self {
        if !is_strided || elements.is_empty() {
            return Self(elements.into(), None);
        }
        let layout = Strided::of::<u32>(1, &[(elements.len(), 2)]).unwrap();
        Self(elements.iter().flat_map(|&it| [it, BLANK]).collect(), Some(layout.into()))
    }

    fn elements(&self) -> Vec<u32> {
        let step = 1 + usize::from(self.1.is_some());
        assert!(
            self.0.chunks(step).all(|it| it[1..].iter().all(|&gap| gap == BLANK)),
            "a gap was written"
        );
        self.0.iter().copied().step_by(step).collect()
    }
}

// SAFETY: the vector and the layout are on the heap.
unsafe impl Buffer for Array {
    fn source(&self) -> Source<'_> {
        self.1.as_ref().map_or((&self.0).into(), |layout| Source::strided(&self.0, layout).unwrap())
    }
}

// SAFETY: as above, and the vector is its own.
unsafe impl BufferMut for Array {
    fn target(&mut self) -> Target<'_> {
        match &self.1 {
            Some(layout) => Target::strided(&mut self.0, layout).unwrap(),
            None => (&mut self.0).into(),
        }
    }
}

/// Makes a call in a form and on layouts that `rng` picks, which need not be those of the other members.
fn run(end: &Endpoint, group: &Group, share: &Share, rng: &mut Rng) {
    let (input, call) =
        (share.input.as_ref().map(|it| Array::new(it, rng.bool())), &share.collective);
    let mut output = Array::new(&share.output, rng.bool());
    let (outcome, input, output) = match (rng.u8(..4), input) {
        (0, None) => (end.collective(group, call, output.target()), None, output),
        (0, Some(input)) => {
            (end.collective(group, call, (input.source(), output.target())), Some(input), output)
        }
        (1, input) => {
            let outcome = end.scope(|scope| {
                match &input {
                    None => scope.collective(group, call, output.target()),
                    Some(input) => scope.collective(group, call, (input.source(), output.target())),
                }
                .map(drop)
            });
            (outcome, input, output)
        }
        (form, None) => {
            let request = end.start_collective(group, call, output);
            let (outcome, output) =
                if form == 2 { request.finish() } else { pollster::block_on(request) };
            (outcome.map(drop), None, output)
        }
        (form, Some(input)) => {
            let request = end.start_collective(group, call, Pair { input, output });
            let (outcome, pair) =
                if form == 2 { request.finish() } else { pollster::block_on(request) };
            (outcome.map(drop), Some(pair.input), pair.output)
        }
    };
    outcome.unwrap();
    share.check(&output.elements());
    assert!(input.map(|it| it.elements()) == share.input, "the input was changed");
}

fn check_all(end: &Endpoint, group: &Group, unit: usize) {
    let seed = unit as u64 * 16 + u64::from(group.size());
    let mut rng = Rng::with_seed(seed * 16 + u64::from(group.rank().0));
    for case in Case::all(group, unit, seed) {
        run(end, group, &case.share(group), &mut rng);
    }
}

fn each_is_right_when_short(network: Network) {
    for size in [1, 2, 3, 4, 9] {
        network.job(size, |end, group| {
            [0, 1, 37, 2500].into_iter().for_each(|unit| check_all(end, group, unit))
        });
    }
}

fn each_is_right_when_long(network: Network) {
    network.job(2, |end, group| check_all(end, group, LONG / 2));
    network.job(5, |end, group| check_all(end, group, LONG / 16));
    // These have one part in all, so it takes more to make several segments of it.
    network.job(3, |end, group| {
        let is_whole =
            |it: &Case| matches!(it.kind, Kind::Broadcast | Kind::Reduce | Kind::Allreduce);
        for case in Case::all(group, LONG, 4).into_iter().filter(is_whole) {
            run(end, group, &case.share(group), &mut Rng::with_seed(group.rank().0.into()));
        }
    });
}

#[test]
fn each_is_right_where_only_some_members_share_memory() {
    let open = |has_sm: bool| {
        let transports = [Transport::Sm, loopback()];
        Endpoint::open(&config(&transports[usize::from(!has_sm)..])).unwrap()
    };
    Network::job_of([false, true, false, true, true].map(open).into(), |end, group| {
        [3, LONG / 16].into_iter().for_each(|unit| check_all(end, group, unit));
    });
}

#[test]
fn a_list_of_slices_may_cut_elements_in_two() {
    Network::sm().job(3, |end, group| {
        for count in [5, LONG / 4] {
            let mut bytes =
                Vec::from_iter((0..count as u32).flat_map(|it| (it * 251).to_le_bytes()));
            let (head, tail) = bytes.split_at_mut(5 + group.rank().0 as usize);
            let mut slices = [head, tail].map(std::io::IoSliceMut::new);
            end.collective(
                group,
                &Collective::allreduce(Op::<u32>::Sum),
                Target::scatter(&mut slices).unwrap(),
            )
            .unwrap();
            assert!(
                bytes.into_iter().eq((0..count as u32).flat_map(|it| (it * 753).to_le_bytes()))
            );
        }
    });
}

#[test]
fn a_persistent_call_runs_again_on_what_its_buffers_then_hold() {
    Network::sm().job(3, |end, group| {
        for case in [7, 20_000].into_iter().flat_map(|unit| Case::all(group, unit, 1)) {
            let share = case.share(group);
            let Some(input) = &share.input else {
                let mut request =
                    end.prepare_collective(group, &share.collective, share.output.clone());
                for _ in 0..2 {
                    request.buffer().unwrap().clone_from(&share.output);
                    request.start().and_then(|()| end.wait(&mut request)).unwrap();
                    share.check(request.buffer().unwrap());
                }
                continue;
            };
            let pair = Pair { input: vec![0; input.len()], output: share.output.clone() };
            let mut request = end.prepare_collective(group, &share.collective, pair);
            request.start().and_then(|()| end.wait(&mut request)).unwrap();
            request.buffer().unwrap().input = input.clone();
            request.start().and_then(|()| end.wait(&mut request)).unwrap();
            share.check(&request.buffer().unwrap().output);
        }
    });
}

fn many_calls_are_under_way_on_one_group(network: Network) {
    network.job(3, |end, group| {
        let mut cases = [1, 300, 30_000].map(|unit| Case::all(group, unit, 2)).concat();
        Rng::with_seed(3).shuffle(&mut cases);
        let mut shares = Vec::from_iter(cases.iter().map(|case| case.share(group)));
        shares.retain(|share| share.input.is_none());
        let start =
            |share: &Share| end.start_collective(group, &share.collective, share.output.clone());
        let mut pending: Vec<(Request<_>, _)> =
            shares.iter().map(|share| (start(share), share)).collect();
        assert_eq!(sum(end, group, 1), Ok(3));
        // Each member waits for them in an order of its own.
        Rng::with_seed(group.rank().0.into()).shuffle(&mut pending);
        for (request, share) in pending {
            let (outcome, output) = request.finish();
            outcome.unwrap();
            share.check(&output);
        }
    });
}

fn groups_run_at_once_on_several_threads(network: Network) {
    network.shared_job(3, |end, world| {
        let pair = end.split(world, Some((world.rank().0 / 2).into()), 0).unwrap().unwrap();
        let groups = [end.duplicate(world).unwrap(), end.duplicate(world).unwrap(), pair];
        std::thread::scope(|threads| {
            for (group, unit) in groups.iter().zip([5, 20_000, 900]) {
                threads.spawn(move || check_all(end, group, unit));
            }
        });
    });
}

/// The last member's call can end only if the others' go on by themselves.
fn a_long_call_completes_while_nobody_calls_the_library(network: Network) {
    let turn = Barrier::new(3);
    network.job(3, |end, group| {
        let (is_last, sum) = (group.rank().0 == 2, Collective::allreduce(Op::<u32>::Sum));
        let start = || end.start_collective(group, &sum, vec![1_u32; LONG]);
        let early = (!is_last).then(start);
        turn.wait();
        let late = is_last.then(|| start().finish());
        turn.wait();
        let (outcome, data) = late.or_else(|| early.map(Request::finish)).unwrap();
        assert!(outcome.is_ok() && data == vec![3; LONG]);
    });
}
