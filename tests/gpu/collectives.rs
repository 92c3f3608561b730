//! Collectives on a GPU's buffers, in stream order.

use std::time::Duration;

use byway::zerocopy::{FromBytes, IntoBytes};
use byway::{Collective, Error, Op, Pair, Rank, Strided};
use byway_gpu::testing::Kernels;

use crate::rig::isolation::alone;
use crate::rig::model::Case;
use crate::rig::{MOMENT, Network};
use crate::*;

on!([sm, tcp]:
    each_is_right_whichever_buffers_are_on_a_gpu,
    a_call_waits_for_a_slow_kernel_and_a_held_stream_for_the_call,
);

fn each_is_right_whichever_buffers_are_on_a_gpu(network: Network) {
    network.job(3, |end, group| {
        let mut rng = fastrand::Rng::with_seed(group.rank().0.into());
        for case in [0, 5, 70_001].into_iter().flat_map(|unit| Case::all(group, unit, unit as u64))
        {
            let (share, [input_on_gpu, output_on_gpu]) = (case.share(group), MIXES[rng.usize(..3)]);
            let mut output = Either::new(output_on_gpu, share.output.as_bytes());
            match share.input.as_ref().map(|it| Either::new(input_on_gpu, it.as_bytes())) {
                Some(input) => {
                    end.collective(group, &share.collective, (input.source(), output.target()))
                }
                None => end.collective(group, &share.collective, output.target()),
            }
            .unwrap();
            share.check(&Vec::from_iter(output.bytes().chunks(4).flat_map(u32::read_from_bytes)));
        }
    });
}

#[test]
fn a_reduction_leaves_the_gaps_of_a_strided_buffer_alone() {
    Network::sm().job(2, |end, group| {
        for blocks in [3, 2000] {
            let whole = on_gpu(&vec![1; blocks * 1024]);
            let layout = Strided::of::<u8>(512, &[(blocks, 1024)]).unwrap();
            let sum = Collective::allreduce(Op::<u8>::Sum);
            end.collective(group, &sum, &mut whole.strided(0, &layout).unwrap()).unwrap();
            assert!(bytes_of(&whole) == [[2; 512], [1; 512]].concat().repeat(blocks));
        }
    });
}

#[test]
fn a_call_that_waits_for_a_kernel_keeps_its_deadline() {
    alone(|| {
        let (kernels, stream) = (Kernels::load(gpu()), gpu().create_stream().unwrap());
        Network::sm().job(2, |end, world| {
            let (group, mut data) =
                (end.duplicate(world).unwrap(), on_gpu(&[1; 64]).after(&stream));
            let sum = Collective::allreduce(Op::<u8>::Sum);
            if group.rank() == Rank(0) {
                kernels.fill_slowly(&stream, &data, 7, 15 * MOMENT);
                assert_eq!(
                    end.within(MOMENT).collective(&group, &sum, &mut data),
                    Err(Error::TimedOut)
                );
                assert_eq!(bytes_of(&data), [7; 64]);
            } else {
                rig::assert_fails(end.collective(&group, &sum, &mut [1_u8; 64]), &["out of step"]);
            }
        });
    });
}

/// One member queues a kernel, the call and a second kernel, without waiting for any of them.
fn a_call_waits_for_a_slow_kernel_and_a_held_stream_for_the_call(network: Network) {
    alone(|| {
        let (kernels, stream) = (Kernels::load(gpu()), gpu().create_stream().unwrap());
        network.job(2, |end, group| {
            for len in [64, LONG] {
                let sum = Collective::allreduce(Op::<u8>::Sum);
                if group.rank() == Rank(1) {
                    let mut data = vec![2_u8; len];
                    end.collective(group, &sum, &mut data).unwrap();
                    assert!(data == vec![9; len]);
                    continue;
                }
                let [input, output, copy] = [(); 3].map(|()| on_gpu(&vec![0; len]).after(&stream));
                kernels.fill_slowly(&stream, &input, 7, Duration::from_millis(60));
                let mut request =
                    end.start_collective(group, &sum, Pair { input, output: output.clone() });
                request.hold_stream(gpu(), (&stream).into()).unwrap();
                kernels.copy(&stream, &copy, &output);
                stream.synchronize().unwrap();
                assert!(bytes_of(&copy) == vec![9; len]);
                request.finish().0.unwrap();
            }
        });
    });
}
