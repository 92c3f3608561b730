//! Requests that are dropped before their outcome is taken.
//!
//! Dropping a receive loses no message. One that it has matched goes back among the unexpected
//! ones, in its place by order of arrival. If its bytes are still on their way they go on landing in
//! the dropped buffer, and the next receive that matches copies them from there.

use byway_btl::Btl;

use super::receive::{Arrival, Content};
use crate::RequestId;
use crate::engine::{Engine, State};
use crate::request::{Awaits, Deferred};
use crate::unwind::without_unwinding;

impl<B: Btl> Engine<B> {
    /// Gives up on a request's outcome. `keep`, which may own its buffer, lives as long as that is in
    /// use. A receive ends without effect, and anything else runs on.
    pub fn orphan(&mut self, id: RequestId, keep: Box<dyn Send>) {
        without_unwinding(|| self.let_go(id, keep));
    }

    fn let_go(&mut self, id: RequestId, keep: Box<dyn Send>) {
        // Ids repeat after 2³² uses of a slot, so a scope may have taken this outcome for its own.
        if !self.has_request(id) {
            return self.state.requests.deferred.push(Deferred::Drop(keep));
        }
        if let Awaits::Match | Awaits::Dropped(_) = self.state.requests[id].awaits {
            self.cancel(id);
        }
        if self.state.requests.has_returnable_message(id) {
            self.state.requests.keep_message(id, keep);
            self.state.put_back(id);
            self.do_chores();
        } else {
            self.mark_unattended(id);
            self.state.requests.orphan(id, keep);
        }
    }
}

impl State {
    /// Offers the message of a dropped receive to the other receives, now and later.
    pub(super) fn put_back(&mut self, dropped: RequestId) {
        let request = &self.requests[dropped];
        let (status, context, order) = (request.status, request.context, request.extras.order);
        let content = Content::Returned(dropped);
        let arrival = Arrival { status, context, order, epoch: 0, content };
        let hold = self.peers.connection(status.source).map(|connection| connection.hold);
        let key = arrival.key(hold.map_or(context, |hold| hold.file(context)));
        match self.posted.take(key) {
            Some(receive) => self.bind(receive, arrival),
            None => _ = self.unexpected.insert(key, arrival, |other| other.order > order),
        }
        self.activity += 1;
    }
}
