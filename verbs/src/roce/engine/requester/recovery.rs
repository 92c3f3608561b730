//! Selective recovery, when the peer is an engine too.
//!
//! The responder reports which requests it lacks. Which responses are lost shows here, since they
//! leave in order. Either way the packet joins the losses, and is sent or asked for again alone.

use super::Requester;
use crate::Status;
use crate::roce::engine::Resources;
use crate::roce::engine::report::{Report, Run};
use crate::roce::engine::send_queue::Work;
use crate::roce::engine::sequence::Sequence;
use crate::roce::wire::Response;

impl Requester {
    /// Keeps a response that has overtaken another, and says whether it could.
    pub(super) fn keep(
        &mut self,
        packet: Sequence,
        response: Response,
        payload: &[u8],
        shared: &mut Resources,
    ) -> bool {
        let is_kept = payload.len() <= self.agreed.mtu.bytes() as usize
            && self.early.keep(packet..packet + 1, response, payload, &mut shared.spares);
        if is_kept {
            self.losses.remove(packet..packet + 1);
        }
        is_kept
    }

    /// The responder has answered everything before `answered`. Takes the responses whose turn has
    /// come, and notes the ones that are missing.
    pub(super) fn catch_up(
        &mut self,
        answered: Sequence,
        shared: &mut Resources,
    ) -> Result<(), Status> {
        let known = self.answered;
        self.answered = known.max(answered).max(self.early.end().unwrap_or_default());
        self.acknowledge(self.answered, shared);
        while let Some((response, payload)) = self.early.take(self.acknowledged, &mut shared.spares)
        {
            let outcome = self.take_data(response, &payload, shared);
            shared.spares.give_back(payload);
            outcome?;
            self.acknowledge(self.answered, shared);
        }
        // Whatever request was lost among these has got through since.
        let news = known.max(self.acknowledged)..self.answered;
        self.losses.remove(Sequence::default()..self.acknowledged);
        self.losses.remove(news.clone());
        let mut lost = self.losses.review(self.acknowledged..self.answered, self.answered);
        for packet in Sequence::each(news) {
            if !self.early.has(packet) && self.queue.find(packet).is_some_and(Work::fetches) {
                lost += u32::from(self.losses.insert(packet));
            }
        }
        shared.counters.missed_responses += u64::from(lost > 0);
        self.charge(lost);
        Ok(())
    }

    /// Takes the responder's report on the requests from `expected` on.
    pub(super) fn take_report(
        &mut self,
        expected: Sequence,
        report: &[u8],
        shared: &mut Resources,
    ) {
        // A later answer has overtaken it.
        if expected < self.answered {
            return;
        }
        let runs = Report::read(report, expected..self.sent);
        let (Some(Run { end: arrived, .. }), mut lost) = (runs.clone().last(), 0) else { return };
        for Run { missing, end } in runs {
            self.losses.remove(missing.end..end);
            let again = self.losses.review(missing.clone(), arrived);
            let news = missing.start.max(self.reported)..missing.end;
            let count =
                again + Sequence::each(news).filter(|&it| self.losses.insert(it)).count() as u32;
            // A request to read is one packet, however many numbers it takes.
            let is_fetch = self.queue.find(missing.start).is_some_and(Work::fetches);
            lost += if is_fetch { count.min(1) } else { count };
        }
        self.reported = self.reported.max(arrived);
        shared.counters.sequence_naks += u64::from(lost > 0);
        self.charge(lost);
    }
}
