//! The last step of a request that is more than an eager receive: revoking its registrations,
//! doing its sequel, and only then giving its buffer back.

use byway_btl::{Btl, Convertor};

use super::{Engine, Incident, State};
use crate::RequestId;
use crate::clock::now;
use crate::connection::{Connection, Farewell, Outgoing};
use crate::header::Body;
use crate::request::Sequel;

impl State {
    /// Starts a request that does a part of `whole`, and holds that until it retires.
    pub fn start_part(
        &mut self,
        connection: &mut Connection,
        whole: RequestId,
        buffer: Convertor,
        next: Option<usize>,
    ) -> RequestId {
        self.requests[whole].holds += 1;
        let (part, _) =
            self.requests.start_operation(connection, buffer, Sequel::Part { whole, next });
        self.requests.orphan(part, Box::new(()));
        part
    }
}

impl<B: Btl> Engine<B> {
    #[inline]
    pub(super) fn retire(&mut self) {
        while let Some(id) = self.state.requests.retiring.pop() {
            self.retire_one(id);
        }
    }

    fn retire_one(&mut self, id: RequestId) {
        let State { requests, peers, agenda, pool, copied, .. } = &mut self.state;
        let request = &mut requests[id];
        request.extras.grant.revoke(&mut self.rails);
        *copied -= request.extras.copy.len();
        pool.recycle(std::mem::take(&mut request.extras.copy));
        let (peer, unattended) =
            (request.status.source, std::mem::take(&mut request.extras.unattended));
        let sequel = std::mem::replace(&mut request.extras.sequel, Sequel::None);
        if let Some(connection) = peers.connection(peer) {
            connection.operations -= 1;
            match sequel {
                Sequel::Finish { send, is_raced } => {
                    if let Some(race) = connection.race.as_mut().filter(|_| is_raced) {
                        race.finish(request.received_len(), now());
                    }
                    connection.reply(Body::Finished { request: send }, agenda);
                }
                Sequel::Access(_) => connection.puts.end_access(id, requests),
                Sequel::Flush { puts, then } => {
                    connection.puts.mark_flushed(puts);
                    then.word().into_iter().for_each(|word| connection.reply(word, agenda));
                }
                // Without the connection, the whole has failed and has no holds left.
                Sequel::Part { whole, next: None } => requests.release(whole),
                Sequel::Part { whole, next: Some(offset) } => {
                    connection.enqueue(Outgoing::Part(whole, offset));
                    connection.schedule(agenda);
                }
                _ => {}
            }
            if connection.farewell == Farewell::Wanted {
                connection.schedule(agenda);
            }
        }
        match sequel {
            Sequel::Send if unattended > 0 => self.state.relieve(peer, unattended),
            Sequel::Attach(attachment) => self.finish_attaching(attachment),
            Sequel::Access(attachment) => self.state.leave_attachment(attachment),
            Sequel::Serve(key) if self.state.windows.leave(key) => {
                self.state.incidents.push(Incident::KeyIdle(key));
            }
            _ => {}
        }
        self.state.activity += 1;
        self.state.requests.complete(id);
    }
}
