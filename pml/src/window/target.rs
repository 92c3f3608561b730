//! Applying the operations that reach a window in fragments.
//!
//! The origin's library has checked each of them, so one that fails here is a violation.

use byway_btl::{Btl, Convertor};

use super::memory::View;
use super::postponed::Accumulate;
use super::{Atomics, ReductionWords, Rights, Site, SiteWords, Windows};
use crate::connection::{Connection, MAX_OUTSTANDING, Outgoing};
use crate::dispatch::Dispatch;
use crate::engine::State;
use crate::error::Violation;
use crate::header::Body;
use crate::request::Sequel;
use crate::transfer::{Far, Motion, Transfer};
use crate::{Context, Peer, RequestId};

/// The bytes of old values that an origin may be owed, which the target may have to keep.
pub const MAX_FETCHING: usize = 512 << 10;

const FORBIDDEN: Violation = Violation("an access that its key to a window does not allow");

/// The part of an operation that one fragment concerns.
struct Part {
    position: usize,
    len: usize,
}

impl Windows {
    /// Checks a site and a part of it. The convertor covers the whole site, and refers to it.
    fn resolve(
        &mut self,
        peer: Peer,
        site: &Site,
        Part { position, len }: Part,
        (right, element): (Rights, usize),
    ) -> Result<(View, Convertor), Violation> {
        let (opening, whole) = (self.visited(peer, site.key)?, site.layout.len());
        opening.scope.check(site.place(), whole, right, element).map_err(|_| FORBIDDEN)?;
        let fits = position.checked_add(len).is_some_and(|end| end <= whole);
        let is_nics = right == Rights::ATOMIC && opening.memory.atomics == Atomics::Nic;
        if !fits || is_nics || (position | len) % element != 0 {
            return Err(FORBIDDEN);
        }
        let view = opening.memory.view;
        Ok((view, site.place().within(view.base.wrapping_add(opening.scope.start), whole)))
    }

    pub fn apply_put(
        &mut self,
        peer: Peer,
        (site, position): (SiteWords, usize),
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (site, len) = (site.read().ok_or(FORBIDDEN)?, bytes.len());
        let (_, mut to) = self.resolve(peer, &site, Part { position, len }, (Rights::WRITE, 1))?;
        // SAFETY: the site is within memory that its key keeps, and into which no reference leads.
        unsafe { to.slice(position, len).unpack(bytes) };
        Ok(())
    }
}

impl State {
    /// Combines `bytes` into a window, and sends the old values if there is a request to `reply` to.
    pub fn apply_accumulate(
        &mut self,
        connection: &mut Connection,
        (site, position): (SiteWords, usize),
        (reduction, reply): (ReductionWords, Option<RequestId>),
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let ((site, reduction), len) =
            (site.read().zip(reduction.read()).ok_or(FORBIDDEN)?, bytes.len());
        let need = (reduction.right(), reduction.element());
        self.windows.resolve(connection.peer, &site, Part { position, len }, need)?;
        if reply.is_some() {
            connection.owed += len;
            if len == 0 || connection.owed > MAX_FETCHING {
                return Err(Violation("more fetches at once than it may"));
            }
        }
        self.accumulate_or_postpone(
            connection,
            Accumulate { site, position, reduction, reply },
            bytes,
        );
        Ok(())
    }

    /// Starts to send `len` bytes of a site to the peer's `request`.
    pub fn serve_get(
        &mut self,
        connection: &mut Connection,
        (site, position): (SiteWords, usize),
        (len, request): (usize, RequestId),
    ) -> Result<(), Violation> {
        // The connection counts our own operations too, and our completions lag the peer's.
        if len == 0 || connection.operations >= 4 * MAX_OUTSTANDING {
            return Err(Violation("an empty get, or too many"));
        }
        let (peer, site) = (connection.peer, site.read().ok_or(FORBIDDEN)?);
        // Only a strided site must outlive this call, for the convertor to refer to.
        let kept = (site.layout.block_len() < site.layout.len()).then(|| std::sync::Arc::new(site));
        let (part, lasting) = (Part { position, len }, kept.as_deref().unwrap_or(&site));
        let (_, from) = self.windows.resolve(peer, lasting, part, (Rights::READ, 1))?;
        self.windows.visited(peer, site.key)?.readers += 1;
        let (serve, _) = self.requests.start_operation(connection, from, Sequel::Serve(site.key));
        self.requests.orphan(serve, kept.map_or(Box::new(()) as Box<dyn Send>, |it| Box::new(it)));
        let (range, far) = (position..position + len, (Far::Get(request), Vec::new()));
        self.start_transfer(connection, Transfer::new((peer, serve), Motion::Stream, range, far));
        Ok(())
    }
}

impl<B: Btl> Dispatch<'_, B> {
    /// Sends the old values of an accumulate, or gives back what is left of them.
    pub fn send_fetched(
        &mut self,
        request: RequestId,
        mut offset: usize,
        mut bytes: Vec<u8>,
    ) -> Result<(), Outgoing> {
        while !bytes.is_empty() {
            let len = bytes.len().min(self.connection.lanes[self.connection.first].eager_limit);
            if self
                .send_with(Body::Fetched { request, offset }, Context::USER, &bytes[..len])
                .is_err()
            {
                return Err(Outgoing::Fetched { request, offset, bytes });
            }
            bytes.drain(..len);
            offset += len;
            self.connection.owed -= len;
        }
        self.state.pool.recycle(bytes);
        Ok(())
    }
}
