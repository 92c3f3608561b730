//! Which lanes can move a buffer by RDMA.

use byway_btl::gpu::GpuRef;
use byway_btl::{Btl, Error, Rdma};

use crate::channel::{Lane, LaneSet, Outlet};
use crate::mem::warn_of_staging;
use crate::wire::segments;

/// Which way bytes move, as the end that moves them sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory to its own.
    Read,
    /// From its own memory to the peer's.
    Write,
}

impl Direction {
    /// Whether a lane that has this RDMA can move bytes this way.
    #[inline]
    pub fn is_offered_by(self, rdma: Rdma) -> bool {
        if self == Self::Read { rdma.get } else { rdma.put }
    }
}

/// The hops between a lane's two rails and the memory at its ends, if it can move that.
fn distance(
    btl: &mut impl Btl,
    lane: &Lane,
    ours: Option<GpuRef>,
    theirs: Option<&[u8]>,
) -> Result<u16, Error> {
    let near = ours.map_or(Ok(0), |gpu| btl.gpu_distance(gpu))?;
    let far = theirs.map_or(Ok(0), |segment| btl.open_segment(lane.link(), ours, segment))?;
    Ok(u16::from(near) + u16::from(far))
}

/// The lanes that can move memory of a GPU of ours, or else of the host, to or from the peer's `segments`. Without
/// those, they are the lanes by which the peer could move it. With a GPU at either end, only the nearest count.
pub fn lanes_for<B: Btl>(
    outlet: &mut Outlet<B>,
    (gpu, direction): (Option<GpuRef>, Direction),
    theirs: Option<&[u8]>,
) -> LaneSet {
    let (all, is_on_gpu) = (outlet.channel.lanes(), gpu.is_some());
    let find = |lane: &Lane| segments::find(theirs?, lane.remote_rail()).map(|it| it.segment);
    let capable = LaneSet::of(all, |lane| {
        lane.rdma_for(is_on_gpu).is_some_and(|it| direction.is_offered_by(it))
            && (theirs.is_none() || find(lane).is_some())
    });
    if !is_on_gpu && !theirs.is_some_and(segments::is_on_gpu) {
        return capable;
    }
    let (mut nearest, mut least) = (LaneSet::default(), u16::MAX);
    for index in capable.iter() {
        let (lane, btl) = (&all[index], &mut outlet.rails[all[index].rail()].btl);
        match distance(btl, lane, gpu, find(lane)) {
            Ok(hops) if hops > least => {}
            Ok(hops) => {
                if std::mem::replace(&mut least, hops) > hops {
                    nearest = LaneSet::default();
                }
                nearest.insert(index);
            }
            Err(error) => warn_of_staging(btl, &error),
        }
    }
    nearest
}
