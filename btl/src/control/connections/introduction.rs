//! Taking a line through the handshake, until it is its call's only one.
//!
//! When two endpoints call each other at once, one call must give way. An acceptor gives up its own
//! call, unless that call has already reached the other end and the acceptor has the lower
//! incarnation. So the call that survives is always one that works.

use socket2::Socket;

use super::{Call, ConnectionManager, Event, Stage};
use crate::control::handshake::{Claim, Greeting, Proof, Verdict};
use crate::control::{Address, ControlError, Frame, Incarnation};
use crate::{Path, Role};

impl ConnectionManager {
    pub(super) fn greet(&mut self, socket: Socket) -> Result<(), ControlError> {
        let (greeting, deadline) = (Greeting::new(&self.address)?, self.deadline());
        let line = self.add_line(socket, Stage::Greeted { greeting, deadline })?;
        self.lines[line].channel.send(&greeting, &[]).inspect_err(|_| _ = self.remove_line(line))
    }

    pub(super) fn advance(&mut self, index: usize, frame: Frame) -> Result<(), ControlError> {
        match self.lines[index].stage {
            Stage::Ringing { callee, .. } => self.claim(index, &callee, frame.decode()?),
            Stage::Greeted { greeting, .. } => self.judge(index, &greeting, frame.decode()?),
            Stage::Claimed { callee, expected } => match frame.decode()? {
                Verdict::Welcome(proof) if proof == expected => {
                    self.establish(index, callee, Role::Initiator)
                }
                Verdict::Welcome(_) | Verdict::WrongSecret => Err(ControlError::WrongSecret),
                Verdict::Forgotten => Err(ControlError::HungUp),
                // The peer's own call is on its way, or it has yet to see the end of an old one.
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

    /// Drops every line of a call but `kept`.
    fn keep_only(&mut self, peer: Incarnation, kept: Option<usize>) {
        let deadline = Some(self.deadline());
        let call = self.calls.entry(peer).or_insert(Call { deadline, ..Call::default() });
        call.failures.clear();
        let lines = std::mem::replace(&mut call.lines, kept.into_iter().collect());
        for line in lines.into_iter().filter(|&line| Some(line) != kept) {
            self.remove_line(line);
        }
    }

    fn claim(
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
        let is_detour = self.calls[&heard.incarnation].is_settled;
        let line = &mut self.lines[index];
        let terms = (callee.secret(), line.channel.medium()?);
        let proof = |by| Proof::new(terms, by, &heard, &caller);
        line.stage = Stage::Claimed { callee: heard.incarnation, expected: proof(Role::Acceptor) };
        line.channel.send(&Claim { caller, proof: proof(Role::Initiator), is_detour }, &[])
    }

    fn judge(&mut self, index: usize, said: &Greeting, claim: Claim) -> Result<(), ControlError> {
        let terms = (self.address.secret(), self.lines[index].channel.medium()?);
        let peer = claim.caller.incarnation;
        let proof = |by| Proof::new(terms, by, said, &claim.caller);
        let own_line = self.calls.get(&peer).and_then(|call| call.lines.first());
        let own_call_wins = match own_line.map(|&line| &self.lines[line].stage) {
            Some(Stage::Established(_)) => true,
            Some(Stage::Claimed { .. }) => said.incarnation < peer,
            _ => false,
        };
        let is_settled = self.calls.get(&peer).is_some_and(|call| call.is_settled);
        let channel = &mut self.lines[index].channel;
        if claim.proof != proof(Role::Initiator) {
            channel.send(&Verdict::WrongSecret, &[])?;
            Err(ControlError::WrongSecret)
        } else if claim.is_detour && !is_settled {
            channel.send(&Verdict::Forgotten, &[])?;
            Err(ControlError::HungUp)
        } else if !claim.is_detour && (own_call_wins || is_settled) {
            channel.send(&Verdict::Crossed, &[])?;
            self.remove_line(index);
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
        let path = self.lines[index].channel.watch(self.silence)?;
        self.lines[index].stage = Stage::Established(peer);
        self.lines[index].channel.is_proven = true;
        self.unproven -= usize::from(role == Role::Acceptor);
        self.keep_only(peer, Some(index));
        let call = self.calls.get_mut(&peer).expect("a kept line has a call");
        call.crosses_network = matches!(path, Path::Ip { .. });
        call.callee.take_if(|_| role == Role::Acceptor);
        (call.loss, call.rings_until) = (None, None);
        if call.is_settled {
            tracing::info!(?path, "a control channel has found another way");
            call.deadline = None;
            self.events.push_back((peer, Event::Rerouted(path)));
        } else {
            self.events.push_back((peer, Event::Established(role, path)));
        }
        Ok(())
    }
}
