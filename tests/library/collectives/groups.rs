//! Groups that are made from groups.

use byway::{Collective, Endpoint, Group, Op, Rank, Result};

use super::sum;
use crate::rig::isolation::alone;
use crate::rig::{Network, assert_fails, heap};

/// The ranks that a group's members have in `world`, by their own word and by the group's list.
fn ranks_in(world: &Group, end: &Endpoint, group: &Group) -> Vec<u32> {
    let mut ranks = vec![0; group.members().len()];
    end.allgather(group, &[world.rank().0], &mut ranks).unwrap();
    assert!(
        group.members().iter().map(|&it| world.rank_of(it).unwrap().0).eq(ranks.iter().copied())
    );
    ranks
}

#[test]
fn a_split_orders_each_colour_by_key_and_then_by_rank() {
    Network::sm().job(7, |end, world| {
        let own = world.rank().0 as usize;
        let colour =
            [Some(0), Some(u64::MAX), None, Some(0), Some(u64::MAX), Some(0), Some(5)][own];
        let group = end.split(world, colour, [1, 7, 0, 1, 7, -1, 0][own]).unwrap();
        let expected = colour.map(|colour| match colour {
            0 => vec![5, 0, 3],
            5 => vec![6],
            _ => vec![1, 4],
        });
        assert_eq!(group.as_ref().map(|it| ranks_in(world, end, it)), expected);

        let Some((group, mut expected)) = group.zip(expected) else { return };
        let reversed = end.split(&group, Some(0), -i64::from(group.rank().0)).unwrap().unwrap();
        expected.reverse();
        assert_eq!(ranks_in(world, end, &reversed), expected);
    });
}

#[test]
fn members_on_one_host_are_together_whatever_joins_them() {
    for network in [Network::sm(), Network::tcp()] {
        network.job(3, |end, world| {
            assert_eq!(ranks_in(world, end, &end.split_by_host(world).unwrap()), [0, 1, 2]);
        });
    }
}

#[test]
fn groups_of_the_same_members_each_have_an_order_of_their_own() {
    Network::sm().job(2, |end, world| {
        let listed = || end.subgroup(world, &[Rank(0), Rank(1)]);
        let groups =
            [end.duplicate(world), end.duplicate(world), listed(), listed(), Ok(world.clone())];
        let mut order = Vec::from_iter((1_u32..).zip(groups.map(Result::unwrap)));
        if world.rank() == Rank(1) {
            order.reverse();
        }
        let call = Collective::allreduce(Op::<u32>::Sum);
        let start = |(value, group): &(u32, Group)| {
            (end.start_collective(group, &call, vec![*value]), *value)
        };
        for (request, value) in Vec::from_iter(order.iter().map(start)) {
            let (outcome, total) = request.finish();
            assert_eq!(outcome.map(|_| total[0]), Ok(2 * value));
        }
    });
}

#[test]
fn a_subgroup_needs_only_its_members_and_refuses_a_bad_list() {
    Network::sm().job(4, |end, world| {
        let (own, subgroup) = (world.rank(), |ranks: &[Rank]| end.subgroup(world, ranks));
        assert_fails(subgroup(&[own, Rank(4)]), &["no rank 4"]);
        assert_fails(subgroup(&[own, own]), &["twice"]);
        assert!(subgroup(&[]).is_err() && subgroup(&[Rank((own.0 + 1) % 4)]).is_err());
        for list in [&[3, 0, 2][..], &[1, 3], &[2]].into_iter().filter(|it| it.contains(&own.0)) {
            let group = subgroup(&Vec::from_iter(list.iter().map(|&it| Rank(it)))).unwrap();
            assert_eq!(ranks_in(world, end, &group), list);
        }
    });
}

#[test]
fn members_that_make_groups_in_different_ways_all_fail() {
    type Way = fn(&Endpoint, &Group) -> Result<()>;
    let ways: [Way; 4] = [
        |end, group| end.split(group, Some(0), 0).map(drop),
        |end, group| end.duplicate(group).map(drop),
        |end, group| end.split_by_host(group).map(drop),
        |end, group| end.group_window(group, end.window(8)?).map(drop),
    ];
    Network::sm().job(3, |end, world| {
        for odd in 0..ways.len() {
            let group = end.duplicate(world).unwrap();
            let way = ways[(odd + usize::from(world.rank().0 > 0)) % ways.len()];
            assert_fails(way(end, &group), &["different"]);
            assert!(end.barrier(&group).is_err());
        }
    });
}

#[test]
fn groups_are_made_by_tasks() {
    Network::sm().shared_job(3, |end, world| {
        fn spawnable<T>(task: impl Future<Output = T> + Send) -> T {
            pollster::block_on(task)
        }
        let sizes = spawnable(async {
            let near = end.split_by_host_async(&end.duplicate_async(world).await?).await?;
            let half = end.split_async(&near, Some((near.rank().0 % 2).into()), 0).await?.unwrap();
            let rest = end.shrink_async(&near).await?;
            Result::<_>::Ok([sum(end, &half, 1)?, sum(end, &rest, 1)?])
        });
        assert_eq!(sizes, Ok([2 - u64::from(world.rank().0 % 2), 3]));
    });
}

#[test]
fn groups_that_come_and_go_leave_the_heap_flat() {
    alone(|| {
        Network::sm().job(1, |end, world| {
            let churn = |rounds| {
                for _ in 0..rounds {
                    let inner = end.subgroup(&end.duplicate(world).unwrap(), &[Rank(0)]).unwrap();
                    assert_eq!(sum(end, &inner, 1), Ok(1));
                }
            };
            churn(100);
            let growth = heap::growth(|| churn(5000));
            assert!(growth.bytes < 10_000, "{growth:?}");
        });
    });
}
