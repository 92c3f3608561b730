//! Both queues against a naive model of MPI's rules: search a vector from its oldest entry.

use proptest::prelude::*;

use super::*;
use crate::types::{Context, OpId};

#[derive(Clone, Debug)]
enum Step {
    Arrive { source: u32, tag: u64, context: u8 },
    Post { source: Option<u32>, tag: u64, ignore: u64, context: u8, only_probe: bool },
    Cancel(prop::sample::Index),
}

/// Long runs of one kind of step make the queues deep enough to be indexed.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let arrive = (0..3_u32, 0..32_u64, 0..2_u8).prop_map(|(source, tag, context)| Step::Arrive {
        source,
        tag,
        context,
    });
    let ignore = prop_oneof![4 => Just(0), 1 => Just(u64::MAX), 2 => 0..16_u64];
    let post = (prop::option::of(0..3_u32), 0..32_u64, ignore, 0..2_u8, prop::bool::weighted(0.2))
        .prop_map(|(source, tag, ignore, context, only_probe)| Step::Post {
            source,
            tag,
            ignore,
            context,
            only_probe,
        });
    let run = prop_oneof![
        prop::collection::vec(arrive, 1..60),
        prop::collection::vec(post, 1..60),
        prop::collection::vec(any::<prop::sample::Index>().prop_map(Step::Cancel), 1..4),
    ];
    prop::collection::vec(run, 1..30).prop_map(|runs| runs.concat())
}

fn accepts(receive: &Step, message: &Step) -> bool {
    let (
        &Step::Post { source, tag, ignore, context, .. },
        &Step::Arrive { source: from, tag: got, context: within },
    ) = (receive, message)
    else {
        unreachable!("the model keeps receives and messages apart");
    };
    source.is_none_or(|source| source == from) && tag | ignore == got | ignore && context == within
}

fn pattern(source: Option<u32>, tag: u64, context: u8) -> Pattern {
    let source = source.map_or(Peer::ANY, |index| Peer::new(index, 0));
    Context(context.into()).pattern((source, Tag(tag)).into())
}

fn request(step: usize) -> OpId {
    zerocopy::transmute!(step)
}

proptest! {
    #[test]
    fn matching_follows_the_naive_model(steps in steps()) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let (mut receives, mut messages) = (Vec::<usize>::new(), Vec::<usize>::new());
        for (id, step) in steps.iter().enumerate() {
            match *step {
                Step::Arrive { source, tag, context } => {
                    let message = pattern(Some(source), tag, context);
                    let expected = receives.iter().position(|&at| accepts(&steps[at], step));
                    prop_assert_eq!(posted.take(message).map(|it| it.0), expected.map(|at| request(receives.remove(at))));
                    if expected.is_none() {
                        unexpected.push(message, id);
                        messages.push(id);
                    }
                }
                Step::Post { source, tag, ignore, context, only_probe } => {
                    let pattern = pattern(source, tag, context).ignoring(ignore);
                    let expected = messages.iter().position(|&at| accepts(step, &steps[at]));
                    let found = unexpected.find(&pattern);
                    prop_assert_eq!(found.map(|node| *unexpected.get(node)), expected.map(|at| messages[at]));
                    match found.zip(expected) {
                        _ if only_probe => {}
                        Some((node, at)) => prop_assert_eq!(unexpected.remove(node), messages.remove(at)),
                        None => {
                            posted.push(pattern, request(id));
                            receives.push(id);
                        }
                    }
                }
                Step::Cancel(_) if receives.is_empty() => {}
                Step::Cancel(which) => posted.remove(request(receives.remove(which.index(receives.len())))),
            }
        }
        prop_assert!(receives.is_empty() || !posted.is_empty());
        prop_assert_eq!(unexpected.is_empty(), messages.is_empty());
    }
}
