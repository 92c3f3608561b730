//! One member's part in an agreement on who is left. It does no I/O: words and losses go in, and words come out.
//!
//! A member's *coordinator* is the lowest rank that it has not lost. It reports to that one, and to the next if that
//! is lost. A member that is its own coordinator calls every higher rank, and decides once each has reported or been
//! lost, by it or by a member that has reported.
//!
//! Whoever knows the decision gives it in answer to every report and call, from then on. So a coordinator that takes
//! over from a dead one learns its decision if any survivor has it, and a member that was left out hears so whenever
//! it asks.

use crate::types::Peer;

/// What members say to each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Word {
    /// To the sender's coordinator: the ranks that the sender has lost.
    Report(Vec<u32>),
    /// From a coordinator, in case the receiver knows the decision or will never report.
    Call,
    /// To a caller that the sender has lost, and which may not know that.
    Refusal,
    /// The ranks that are left out.
    Decision(Vec<u32>),
}

/// What a member would decide about another, were it the coordinator.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Awaited,
    Kept,
    /// Another member has reported its loss.
    Struck,
    Lost,
}

pub struct Agreement {
    members: Vec<Peer>,
    rank: usize,
    standings: Vec<Standing>,
    /// The rank that it last reported to, or its own once it has called the others.
    coordinator: Option<usize>,
    /// Those who wait to hear the decision.
    reporters: Vec<Peer>,
    callers: Vec<Peer>,
    decision: Option<Vec<u32>>,
    outbox: Vec<(Peer, Word)>,
}

impl Agreement {
    pub fn new(members: Vec<Peer>, rank: usize) -> Self {
        let mut standings = vec![Standing::Awaited; members.len()];
        standings[rank] = Standing::Kept;
        let (coordinator, reporters, callers, decision, outbox) = Default::default();
        Self { members, rank, standings, coordinator, reporters, callers, decision, outbox }
    }

    /// The ranks that are left out, once that is decided.
    pub fn decision(&self) -> Option<&[u32]> {
        self.decision.as_deref()
    }

    /// The other members that it has not lost. There are none once it has decided.
    pub fn watched(&self) -> impl Iterator<Item = (usize, Peer)> {
        let members = self.members.iter().copied().enumerate();
        members.filter(|&(rank, _)| rank != self.rank && self.standings[rank] != Standing::Lost)
    }

    /// Gives up one of the [watched](Self::watched) members. What it sent must have been heard first.
    pub fn lose(&mut self, rank: usize) {
        self.standings[rank] = Standing::Lost;
        if self.callers.contains(&self.members[rank]) {
            self.outbox.push((self.members[rank], Word::Refusal));
        }
    }

    /// Takes a word. Its sender may be a member that was cut off, and has come back as a new peer.
    pub fn hear(&mut self, from: Peer, word: Word) {
        if let Some(decision) = &self.decision {
            if let Word::Report(_) | Word::Call = word {
                self.outbox.push((from, Word::Decision(decision.clone())));
            }
            return;
        }
        let rank = self.watched().find(|&(_, peer)| peer == from).map(|(rank, _)| rank);
        match word {
            Word::Report(lost) => {
                self.reporters.push(from);
                rank.into_iter().for_each(|rank| self.weigh(rank, &lost));
            }
            Word::Call if rank.is_some() => self.callers.push(from),
            Word::Call => self.outbox.push((from, Word::Refusal)),
            Word::Refusal => rank.into_iter().for_each(|rank| self.lose(rank)),
            Word::Decision(left_out) => {
                self.callers.retain(|&caller| caller != from);
                self.decide(left_out);
            }
        }
    }

    /// Keeps a member that has reported, and strikes those that it has lost. One that was kept may have died since.
    fn weigh(&mut self, rank: usize, lost: &[u32]) {
        if self.standings[rank] != Standing::Awaited {
            return;
        }
        self.standings[rank] = Standing::Kept;
        for other in lost.iter().map(|&it| it as usize).filter(|&it| it != self.rank) {
            if let Some(standing @ (Standing::Awaited | Standing::Kept)) =
                self.standings.get_mut(other)
            {
                *standing = Standing::Struck;
            }
        }
    }

    /// Goes as far as it can, and gives what is to be sent.
    pub fn advance(&mut self) -> Vec<(Peer, Word)> {
        if self.decision.is_none() {
            let lowest = self.standings.iter().position(|&it| it != Standing::Lost);
            let is_new = std::mem::replace(&mut self.coordinator, lowest) != lowest;
            match lowest.filter(|&rank| rank != self.rank) {
                Some(rank) if is_new => {
                    let lost = self.ranks(|it| it == Standing::Lost);
                    self.outbox.push((self.members[rank], Word::Report(lost)));
                }
                Some(_) => {}
                None if !self.standings.contains(&Standing::Awaited) => {
                    self.decide(self.ranks(|it| it != Standing::Kept));
                }
                None if is_new => {
                    let awaited = self.ranks(|it| it == Standing::Awaited).into_iter();
                    self.outbox.extend(awaited.map(|it| (self.members[it as usize], Word::Call)));
                }
                None => {}
            }
        }
        std::mem::take(&mut self.outbox)
    }

    fn ranks(&self, is_picked: impl Fn(Standing) -> bool) -> Vec<u32> {
        (0..).zip(&self.standings).filter(|&(_, &it)| is_picked(it)).map(|(rank, _)| rank).collect()
    }

    /// Tells all who have asked, and keeps nothing but the decision.
    fn decide(&mut self, left_out: Vec<u32>) {
        let askers = [&mut self.reporters, &mut self.callers].map(std::mem::take).concat();
        self.outbox.extend(askers.into_iter().map(|it| (it, Word::Decision(left_out.clone()))));
        (self.members, self.standings, self.decision) = (Vec::new(), Vec::new(), Some(left_out));
    }
}
