//! Transfers whose blocks are listed at both ends. A BTL gets many of them in one call.

use byway_btl::{Btl, Convertor, ListAttempt, Piece};
use smallvec::SmallVec;

use super::{Opcode, RemoteBuffer, Transfer, Transfers};
use crate::channel::{Base, LaneSet, Outlet};
use crate::mem::MemoryHandle;
use crate::op::Operation;
use crate::types::OpId;

/// The most pieces that a device is offered at once, and the most for a CPU's copy, which costs a system call.
/// Those that a BTL does not take are listed again.
const CHAIN: usize = 32;
const MAX_PIECES: usize = 256;

impl Transfers {
    /// Queues a get or put of all of `parent`'s buffer, from or to the `blocks` of a peer's segments. A put
    /// ends when it is visible. The list and the registrations must last as long as the parent.
    pub fn start_list(
        &mut self,
        base: &mut Base,
        (parent, opcode): (OpId, Opcode),
        (blocks, segments): (Convertor, &[u8]),
        registrations: MemoryHandle,
    ) {
        let index = self.all.vacant_key();
        self.start(
            base,
            (parent, opcode, 0..blocks.remaining()),
            (RemoteBuffer::List(blocks), segments),
        );
        self.all[index].handle = registrations;
    }

    /// Whether some of the list of a `parent` that is ready could not go by RDMA. It says so once.
    pub fn take_refusal(parent: &mut Operation) -> bool {
        parent.replace_word(None).is_some()
    }
}

impl Transfer {
    pub(super) fn plan_list<B: Btl>(&mut self, outlet: &mut Outlet<B>) -> LaneSet {
        let lanes = self.rdma_lanes(outlet.channel.lanes());
        if lanes.is_empty() {
            self.range.end = self.next;
            outlet.ops[self.parent.id()].replace_word(Some(0));
        } else {
            outlet.counters.window_rdma += 1;
        }
        lanes
    }

    /// The remote blocks from the next byte on, if they are listed.
    pub(super) fn rest_of_list(&mut self) -> Option<Convertor> {
        let RemoteBuffer::List(blocks) = &mut self.remote else { return None };
        // SAFETY: the list lasts as long as the parent, which is held.
        Some(unsafe { blocks.slice(self.next, usize::MAX) })
    }
}

/// Offers `post` the first pieces of two lists, and says how many bytes it has taken.
///
/// # Safety
/// Both lists must be alive. The local one must have some bytes left, and the remote one no fewer.
pub(super) unsafe fn start(
    (mut local, mut remote): (Convertor, Convertor),
    is_cpu_driven: bool,
    post: impl FnOnce(&[Piece]) -> ListAttempt,
) -> ListAttempt {
    let mut pieces = SmallVec::<[Piece; MAX_PIECES]>::new();
    while local.remaining() > 0 && pieces.len() < if is_cpu_driven { MAX_PIECES } else { CHAIN } {
        // SAFETY: passed on to the caller.
        unsafe {
            let (here, there) = (local.stretch(), remote.stretch());
            let len = here.len.min(there.len);
            pieces.push(Piece { local: here.start, offset: there.start.addr() as u64, len });
            (local, remote) = (local.slice(len, usize::MAX), remote.slice(len, usize::MAX));
        }
    }
    let bytes = |count| pieces.iter().take(count).map(|piece| piece.len).sum();
    Ok(post(&pieces)?.map(|(count, posted)| (bytes(count), posted)))
}
