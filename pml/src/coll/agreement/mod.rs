//! Agreements on which members of a group are left, as messages that no user receive can match.
//!
//! An agreement runs in the engine from the first call that asks for it, whether or not anyone still waits. It then
//! stays to answer latecomers. A message's tag is the group's key, its data the kind of [`Word`], and its bytes ranks.

mod protocol;
#[cfg(test)]
mod tests;

use byway_btl::Convertor;
use zerocopy::IntoBytes;

use self::protocol::{Agreement, Word};
use crate::channel::Base;
use crate::op::{Lent, Loan};
use crate::tag::{Messages, Mode};
use crate::types::{Context, Envelope, Error, OpId, Peer, Result, Status, Tag};

/// The agreements that are over, and still answer.
const MAX_REMEMBERED: usize = 64;

/// An endpoint's agreements, oldest first.
#[derive(Default)]
pub struct Agreements(Vec<Meeting>);

/// An agreement, and its messages.
struct Meeting {
    key: u64,
    agreement: Agreement,
    size: usize,
    /// The channel by which each member was last seen. Words may be lost with it, so another does not make up for it.
    serials: Vec<Option<u32>>,
    /// The receives of words that are arriving, and their buffers.
    arriving: Vec<(OpId, Vec<u32>)>,
    /// The sends that are of no more use once there is a decision.
    questions: Vec<OpId>,
    /// A caller has had the decision.
    is_taken: bool,
}

impl Agreements {
    /// Joins the agreement of the group that has this key, unless it has already. It says whether it did.
    pub fn join(&mut self, key: u64, members: &[Peer], rank: usize) -> bool {
        if self.0.iter().any(|it| it.key == key) {
            return false;
        }
        let is_over = |it: &Meeting| it.is_taken && it.arriving.is_empty();
        if self.0.iter().filter(|it| is_over(it)).count() >= MAX_REMEMBERED {
            self.0.extract_if(.., |it| is_over(it)).next();
        }
        self.0.push(Meeting {
            key,
            agreement: Agreement::new(members.into(), rank),
            size: members.len(),
            serials: vec![None; members.len()],
            arriving: Vec::new(),
            questions: Vec::new(),
            is_taken: false,
        });
        true
    }

    /// The ranks that an agreement has left out, once it is decided. Only one caller gets them.
    pub fn take(&mut self, key: u64) -> Option<Result<Vec<u32>>> {
        let meeting = self.0.iter_mut().find(|it| it.key == key)?;
        let left_out = meeting.agreement.decision()?.to_vec();
        let again =
            Error::Misuse("the group has been shrunk already; shrink the one that came of it");
        Some(if std::mem::replace(&mut meeting.is_taken, true) { Err(again) } else { Ok(left_out) })
    }

    /// Acts on the words that have come and the members that are lost. It says whether that has made chores.
    #[inline]
    pub fn review(&mut self, base: &mut Base, messages: &mut Messages) -> bool {
        self.0.iter_mut().fold(false, |has_acted, it| it.review(base, messages) | has_acted)
    }
}

impl Meeting {
    #[inline(never)]
    fn review(&mut self, base: &mut Base, messages: &mut Messages) -> bool {
        let mut has_acted = self.listen(base, messages);
        self.look_for_losses(base);
        for (to, word) in self.agreement.advance() {
            self.send(base, messages, to, word);
            has_acted = true;
        }
        if self.agreement.decision().is_some() && !self.serials.is_empty() {
            // A call to a host that is silent would hold up the endpoint's closing.
            for id in std::mem::take(&mut self.questions) {
                base.ops.is_pending(id).then(|| messages.cancel(base, id));
            }
            (self.serials, has_acted) = (Vec::new(), true);
        }
        has_acted.then(|| base.ops.note_activity()).is_some()
    }

    /// Passes on the words that have arrived, and says whether any had begun to.
    fn listen(&mut self, base: &mut Base, messages: &mut Messages) -> bool {
        let (pattern, before) =
            (Context::AGREEMENT.pattern(Tag(self.key).into()), self.arriving.len());
        while let Ok(Some(message)) = messages.claim(base, pattern) {
            let mut ranks = vec![0_u32; self.size.min(message.status().len / size_of::<u32>())];
            let bytes = ranks.as_mut_bytes();
            // SAFETY: the vector is kept, unread, until the outcome is taken.
            let room = unsafe { Lent::new(Convertor::contiguous(bytes.as_mut_ptr(), bytes.len())) };
            self.arriving.push((messages.receive_claimed(base, message, room, Loan::Firm), ranks));
        }
        let has_news = self.arriving.len() > before;
        self.arriving.retain_mut(|(id, ranks)| {
            let Some(outcome) = base.ops.take(*id) else { return true };
            let heard = outcome.ok().and_then(|status| decode(&status, std::mem::take(ranks)));
            heard.into_iter().for_each(|(from, word)| self.agreement.hear(from, word));
            false
        });
        has_news
    }

    fn look_for_losses(&mut self, base: &mut Base) {
        let mut is_lost = |&(rank, peer): &(usize, Peer)| {
            let serial = base.channels.get(peer).map(|channel| channel.serial());
            std::mem::replace(&mut self.serials[rank], serial).is_some_and(|it| Some(it) != serial)
                || base.channels.failure_of(peer) != Ok(None)
        };
        for (rank, _) in Vec::from_iter(self.agreement.watched().filter(&mut is_lost)) {
            self.agreement.lose(rank);
        }
    }

    fn send(&mut self, base: &mut Base, messages: &mut Messages, to: Peer, word: Word) {
        let is_question = matches!(word, Word::Report(_) | Word::Call);
        let (kind, mut ranks) = encode(word);
        let envelope =
            Context::AGREEMENT.envelope(Envelope::new(to, Tag(self.key)).with_data(kind));
        let bytes = ranks.as_mut_bytes();
        // SAFETY: the send keeps the vector, whose bytes stay put.
        let data = unsafe { Lent::new(Convertor::contiguous(bytes.as_mut_ptr(), bytes.len())) };
        match messages.queue_send(base, (envelope, data), (Mode::Blocking, Loan::Cancellable)) {
            Ok(id) => {
                messages.orphan(base, id, Box::new(ranks));
                self.questions.extend(is_question.then_some(id));
            }
            // Each end would otherwise wait for the other.
            Err(error @ Error::Backlog(_)) => base.channels.fail(to, error.to_string()),
            // The peer has gone, which the next review finds.
            Err(_) => {}
        }
    }
}

fn encode(word: Word) -> (u64, Vec<u32>) {
    match word {
        Word::Report(lost) => (0, lost),
        Word::Call => (1, Vec::new()),
        Word::Refusal => (2, Vec::new()),
        Word::Decision(left_out) => (3, left_out),
    }
}

fn decode(status: &Status, ranks: Vec<u32>) -> Option<(Peer, Word)> {
    let word = match status.data? {
        0 => Word::Report(ranks),
        1 => Word::Call,
        2 => Word::Refusal,
        3 => Word::Decision(ranks),
        _ => return None,
    };
    Some((status.source, word))
}
