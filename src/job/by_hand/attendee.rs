//! The side of a meeting of any rank but 0.

use std::time::{Duration, Instant};

use byway_btl::Path;
use byway_btl::control::{ControlError, Event, Incarnation};

use super::{LINGER, Meeting, Message, Outside, RETRY, Side, message_in};
use crate::StartError;
use crate::job::launch::Deadline;

/// How long the first call waits for an answer, before the name is resolved again. It doubles at
/// each call that runs out of it, in case rank 0 is only slow.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_PATIENCE: Duration = Duration::from_secs(16);
/// Many ranks may be asking one name server.
const LONGEST_RETRY: Duration = Duration::from_millis(500);

/// How long rank 0 has to answer a rank whose time is up.
const LAST_WORD: Duration = Duration::from_millis(500);

/// Why a step has failed.
enum Setback {
    /// Rank 0 is not there, for now.
    Absent(String),
    Final(StartError),
}

pub struct Attendee {
    meeting: Meeting,
    /// Rank 0 and the way to it, once it has been greeted.
    root: Option<(Incarnation, Path)>,
    /// When our key or our version was first refused.
    refused_at: Option<Instant>,
}

impl Attendee {
    pub fn new(meeting: Meeting) -> Self {
        Self { meeting, root: None, refused_at: None }
    }

    fn setback(&mut self, error: ControlError) -> Setback {
        let (host, port) = (&self.meeting.root.host, self.meeting.root.port);
        match error {
            // What answers may be an earlier job's rank 0, which is about to end.
            ControlError::WrongSecret | ControlError::Version { .. }
                if self.refused_at.get_or_insert_with(Instant::now).elapsed() > LINGER =>
            {
                Setback::Final(StartError::Join(format!("at {host}:{port}, {error}")))
            }
            // A proxy that has nothing behind it yet hangs up, or answers in its own protocol.
            passing => Setback::Absent(passing.to_string()),
        }
    }

    /// Calls rank 0 once, and says hello.
    fn call(&mut self, patience: Duration) -> Result<(), Setback> {
        let Meeting { root, key, deadline, board, seat } = &mut self.meeting;
        let hello = Message::Hello { rank: seat.rank, size: seat.size };
        let found = root.look_up(*key, deadline.left().min(patience));
        found.and_then(|address| board.dial(&address)).map_err(|error| self.setback(error))?;
        match self.meeting.next_event() {
            Some((peer, Event::Established(_, path))) => {
                self.root = Some((peer, path));
                self.say(&hello);
                Ok(())
            }
            Some((_, Event::Ended(error))) => Err(self.setback(error)),
            _ => Err(Setback::Absent("it did not finish the handshake".into())),
        }
    }

    /// Calls until rank 0 is there and `then` has succeeded.
    fn insist<T>(
        &mut self,
        mut then: impl FnMut(&mut Self) -> Result<T, Setback>,
    ) -> Result<T, StartError> {
        let (mut patience, mut pause) = (FIRST_PATIENCE, RETRY);
        loop {
            let before = self.meeting.deadline.left();
            let why = match self.call(patience).and_then(|()| then(self)) {
                Ok(outcome) => return Ok(outcome),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Absent(why)) => why,
            };
            tracing::debug!("rank 0 is not there yet: {why}");
            self.root.take().into_iter().for_each(|(root, _)| self.meeting.board.hang_up(root));
            let left = self.meeting.deadline.left();
            // A last call with no time for its answer would only hide the real reason.
            if left < pause + RETRY {
                std::thread::sleep(left);
                return Err(self.meeting.deadline.missed(format!("rank 0 ({why}) did not come")));
            }
            if before - left >= patience {
                patience = LONGEST_PATIENCE.min(2 * patience);
            }
            std::thread::sleep(pause);
            pause = LONGEST_RETRY.min(pause + pause / 8);
        }
    }

    fn say(&mut self, message: &Message) {
        self.root.into_iter().for_each(|(root, _)| self.meeting.say(root, message));
    }

    /// Waits for rank 0's next message, which `read` must accept.
    fn hear<T>(&mut self, read: impl FnOnce(Message) -> Option<T>) -> Result<T, Setback> {
        let fail = |cause: String| Setback::Final(StartError::Join(cause));
        loop {
            let Some((_, event)) = self.meeting.next_event() else {
                return Err(Setback::Final(self.lateness()));
            };
            match message_in(event).map_err(Setback::Absent)? {
                Message::RollCall => self.say(&Message::Present),
                Message::Failed(cause) => return Err(fail(cause)),
                message => {
                    return read(message).ok_or_else(|| fail("rank 0 spoke out of turn".into()));
                }
            }
        }
    }

    /// The error for a wait that has run out, with who is missing if rank 0 says so at once.
    fn lateness(&mut self) -> StartError {
        self.say(&Message::Overdue);
        let missed = std::mem::replace(&mut self.meeting.deadline, Deadline::after(LAST_WORD, ""));
        match self.meeting.next_event().map(|(_, event)| message_in(event)) {
            Some(Ok(Message::Absent(who))) => missed.missed(who),
            Some(Ok(Message::Failed(cause))) => StartError::Join(cause),
            _ => missed.missed("not every rank arrived"),
        }
    }

    /// Sends a message and waits for its answer, once it is too late to start again.
    fn ask<T>(
        &mut self,
        message: &Message,
        read: impl FnOnce(Message) -> Option<T>,
    ) -> Result<T, StartError> {
        self.say(message);
        self.hear(read).map_err(|setback| match setback {
            Setback::Absent(cause) => StartError::Join(format!("rank 0: {cause}")),
            Setback::Final(error) => error,
        })
    }
}

impl Side for Attendee {
    fn convene(&mut self) -> Result<Outside, StartError> {
        let read =
            |message| if let Message::Welcome(outside) = message { Some(outside) } else { None };
        let at_root = self.insist(|this| this.hear(read))?;
        Ok(match self.root {
            Some((_, Path::Ip { local, .. })) => Some(vec![local]),
            _ => at_root,
        })
    }

    fn exchange(&mut self, own: &[u8]) -> Result<Vec<u8>, StartError> {
        let read = |message| match message {
            Message::Addresses(bytes) if !bytes.is_empty() => Some(bytes),
            _ => None,
        };
        let mut all = self.ask(&Message::Address(own.into()), read)?;
        while all.len() < own.len() * self.meeting.seat.size as usize {
            all.extend(self.ask(&Message::More(all.len()), read)?);
        }
        Ok(all)
    }

    fn disperse(&mut self) -> Result<(), StartError> {
        self.ask(&Message::Ready, |message| matches!(message, Message::Go).then_some(()))
    }

    fn give_up(&mut self, error: &StartError) {
        self.meeting.deadline = self.meeting.deadline.or_within(LINGER);
        if !matches!(error, StartError::Join(_))
            && (self.root.is_some() || self.insist(|_| Ok(())).is_ok())
        {
            // The answer only shows that it has heard.
            let _ = self.ask(&self.meeting.failure(error), Some);
        }
    }
}
