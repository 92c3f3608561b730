//! Taking a stream through the handshake, until it is its connection's only one.
//!
//! When two endpoints dial each other at once, one attempt must give way. An acceptor gives up its
//! own attempt, unless that has already reached the other end and the acceptor has the lower
//! incarnation. So the attempt that survives is always one that works.

use socket2::Socket;

use super::{Connection, ConnectionManager, Event, Stage};
use crate::control::handshake::{Claim, Greeting, Proof, Verdict};
use crate::control::{Address, ControlError, Frame, Incarnation};
use crate::{Path, Role};

impl ConnectionManager {
    pub(super) fn greet(&mut self, socket: Socket) -> Result<(), ControlError> {
        let (greeting, deadline) = (Greeting::new(&self.address)?, self.deadline());
        let stream = self.add_stream(socket, Stage::Greeted { greeting, deadline })?;
        self.streams[stream]
            .channel
            .send(&greeting, &[])
            .inspect_err(|_| _ = self.remove_stream(stream))
    }

    pub(super) fn advance(&mut self, index: usize, frame: Frame) -> Result<(), ControlError> {
        match self.streams[index].stage {
            Stage::Dialling { callee, .. } => self.send_claim(index, &callee, frame.decode()?),
            Stage::Greeted { greeting, .. } => self.verify_claim(index, &greeting, frame.decode()?),
            Stage::Claimed { callee, expected } => match frame.decode()? {
                Verdict::Welcome(proof) if proof == expected => {
                    self.establish(index, callee, Role::Initiator)
                }
                Verdict::Welcome(_) | Verdict::WrongSecret => Err(ControlError::WrongSecret),
                Verdict::Forgotten => Err(ControlError::HungUp),
                // The peer is dialling us, or has yet to see the end of an old connection.
                Verdict::Crossed => {
                    self.keep_only(callee, None);
                    Ok(())
                }
            },
            Stage::Established(peer) => {
                self.events.push_back((peer, Event::Message(frame)));
                Ok(())
            }
        }
    }

    /// Drops every stream of a connection but `kept`.
    fn keep_only(&mut self, peer: Incarnation, kept: Option<usize>) {
        let deadline = Some(self.deadline());
        let connection = self
            .connections
            .entry(peer)
            .or_insert(Connection { deadline, ..Connection::default() });
        connection.failures.clear();
        let streams = std::mem::replace(&mut connection.streams, kept.into_iter().collect());
        for stream in streams.into_iter().filter(|&stream| Some(stream) != kept) {
            self.remove_stream(stream);
        }
    }

    fn send_claim(
        &mut self,
        index: usize,
        callee: &Address,
        heard: Greeting,
    ) -> Result<(), ControlError> {
        if heard.incarnation != callee.incarnation() {
            return Err(ControlError::Stranger);
        }
        self.keep_only(heard.incarnation, Some(index));
        let caller = Greeting::new(&self.address)?;
        let is_reconnection = self.connections[&heard.incarnation].is_settled;
        let stream = &mut self.streams[index];
        let terms = (callee.secret(), stream.channel.medium()?);
        let proof = |by| Proof::new(terms, by, &heard, &caller);
        stream.stage =
            Stage::Claimed { callee: heard.incarnation, expected: proof(Role::Acceptor) };
        stream.channel.send(&Claim { caller, proof: proof(Role::Initiator), is_reconnection }, &[])
    }

    fn verify_claim(
        &mut self,
        index: usize,
        said: &Greeting,
        claim: Claim,
    ) -> Result<(), ControlError> {
        let terms = (self.address.secret(), self.streams[index].channel.medium()?);
        let peer = claim.caller.incarnation;
        let proof = |by| Proof::new(terms, by, said, &claim.caller);
        let own_stream =
            self.connections.get(&peer).and_then(|connection| connection.streams.first());
        let own_attempt_wins = match own_stream.map(|&stream| &self.streams[stream].stage) {
            Some(Stage::Established(_)) => true,
            Some(Stage::Claimed { .. }) => said.incarnation < peer,
            _ => false,
        };
        let is_settled =
            self.connections.get(&peer).is_some_and(|connection| connection.is_settled);
        let channel = &mut self.streams[index].channel;
        if claim.proof != proof(Role::Initiator) {
            channel.send(&Verdict::WrongSecret, &[])?;
            Err(ControlError::WrongSecret)
        } else if claim.is_reconnection && !is_settled {
            channel.send(&Verdict::Forgotten, &[])?;
            Err(ControlError::HungUp)
        } else if !claim.is_reconnection && (own_attempt_wins || is_settled) {
            channel.send(&Verdict::Crossed, &[])?;
            self.remove_stream(index);
            Ok(())
        } else {
            channel.send(&Verdict::Welcome(proof(Role::Acceptor)), &[])?;
            self.establish(index, peer, Role::Acceptor)
        }
    }

    fn establish(
        &mut self,
        index: usize,
        peer: Incarnation,
        role: Role,
    ) -> Result<(), ControlError> {
        let path = self.streams[index].channel.watch(self.silence)?;
        self.streams[index].stage = Stage::Established(peer);
        self.streams[index].channel.is_authenticated = true;
        self.unauthenticated -= usize::from(role == Role::Acceptor);
        self.keep_only(peer, Some(index));
        let connection = self.connections.get_mut(&peer).expect("a kept stream has a connection");
        connection.crosses_network = matches!(path, Path::Ip { .. });
        connection.callee.take_if(|_| role == Role::Acceptor);
        (connection.loss, connection.redials_until) = (None, None);
        if connection.is_settled {
            tracing::info!(?path, "a control channel has found another way");
            connection.deadline = None;
            self.events.push_back((peer, Event::Rerouted(path)));
        } else {
            self.events.push_back((peer, Event::Established(role, path)));
        }
        Ok(())
    }
}
