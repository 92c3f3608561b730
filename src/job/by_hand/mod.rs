//! Joining with no launcher. The ranks meet at `BYWAY_ROOT`, where rank 0 listens until they have.
//!
//! ```text
//! each rank -> Hello
//! rank 0    -> Welcome     once all are there
//! each rank -> Address
//! rank 0    -> Addresses   as many as a message holds, and more for each `More`
//! each rank -> Ready
//! rank 0    -> Go          once all have added all, which makes each peer's number its rank
//! ```
//!
//! They talk on bare control channels, whose secret is the job key. So a meeting needs only that one
//! port, and works through a proxy. Until the welcome, either end may come and go. The real endpoints
//! share a secret too, so it is blanked in the addresses that cross the network.

mod attendee;
mod root;

use std::os::fd::AsFd;
use std::time::Duration;

use byway_btl::control::{ConnectionManager, Event, Incarnation, SILENCE_RANGE, Service};
use byway_pml::job_group;
use serde::{Deserialize, Serialize};

use self::attendee::Attendee;
use self::root::Root;
use super::Job;
use super::launch::{Deadline, Outside, Seat, listen, required, variable};
use crate::{Address, Config, Endpoint, Error, Listen, Rank, Secret, StartError};

/// The wait before a step that has failed is tried again.
const RETRY: Duration = Duration::from_millis(50);
/// How long a rank that has failed stays, to tell those that are not there yet.
const LINGER: Duration = Duration::from_secs(5);
/// The characters of a failure that are passed on, which fit one message.
const MAX_CAUSE: usize = 1500;

#[derive(Serialize, Deserialize)]
enum Message {
    Hello {
        rank: u32,
        size: u32,
    },
    /// Another process has the same rank. It may be this one's successor, if this one is dead.
    RollCall,
    Present,
    /// The rank has waited long enough, and asks for whom.
    Overdue,
    Absent(String),
    /// It has the addresses by which the others reached rank 0, if there are other hosts.
    Welcome(Outside),
    Address(Vec<u8>),
    Addresses(Vec<u8>),
    /// Asks for the addresses from this byte on.
    More(usize),
    Ready,
    Go,
    /// From either end, why there will be no job.
    Failed(String),
}

/// A rank's side of the meeting.
trait Side {
    /// Returns when every rank is there.
    fn convene(&mut self) -> Result<Outside, StartError>;

    /// Every rank's address, in order.
    fn exchange(&mut self, own: &[u8]) -> Result<Vec<u8>, StartError>;

    /// Returns when every rank has called it.
    fn disperse(&mut self) -> Result<(), StartError>;

    /// Tells the others why this rank has failed, unless they know.
    fn give_up(&mut self, error: &StartError);
}

pub fn is_present() -> bool {
    ["BYWAY_RANK", "BYWAY_SIZE", "BYWAY_ROOT"].iter().any(|name| variable(name).is_some())
}

pub fn join(config: &Config, deadline: Deadline) -> Result<Job, StartError> {
    let meeting = Meeting::open(config, deadline)?;
    let (rank, secret) = (Rank(meeting.seat.rank), config.secret.unwrap_or(meeting.key));
    let mut side: Box<dyn Side> = if rank == Rank(0) {
        Box::new(Root::new(meeting))
    } else {
        Box::new(Attendee::new(meeting))
    };
    take_part(&mut *side, config, rank, secret).inspect_err(|error| side.give_up(error))
}

fn take_part(
    side: &mut dyn Side,
    config: &Config,
    rank: Rank,
    secret: Secret,
) -> Result<Job, StartError> {
    let inward = Config { listen: Listen::Host, secret: Some(secret), ..config.clone() };
    let mut endpoint = Endpoint::open(&inward)?;
    listen(&mut endpoint, config, side.convene()?)?;
    let all =
        side.exchange(&endpoint.address().with_secret(Secret::from_phrase(b"")).to_bytes())?;
    let add = |(rank, bytes)| match Address::from_bytes(bytes) {
        Ok(address) => Ok(endpoint.add_peer(&address.with_secret(secret))),
        Err(error) => Err(StartError::Join(format!("rank {rank}: {error}"))),
    };
    let members = all.chunks(Address::LEN).enumerate().map(add).collect::<Result<_, _>>()?;
    side.disperse()?;
    Ok(Job { world: job_group(members, rank)?, endpoint })
}

/// What both sides have.
struct Meeting {
    seat: Seat,
    root: Service,
    key: Secret,
    deadline: Deadline,
    board: ConnectionManager,
}

impl Meeting {
    fn open(config: &Config, deadline: Deadline) -> Result<Self, StartError> {
        let seat = Seat::from_variables("BYWAY_RANK", "BYWAY_SIZE")?;
        let named = required("BYWAY_ROOT")?;
        let root = Service::parse(&named)
            .ok_or_else(|| StartError::Join(format!("BYWAY_ROOT is {named:?}, not a host:port")))?;
        let key = Secret::from_phrase(required("BYWAY_JOB_KEY")?.as_bytes());
        let silence = config.silence_timeout.clamp(*SILENCE_RANGE.start(), *SILENCE_RANGE.end());
        let board = ConnectionManager::open(None, key, config.connect_timeout, silence);
        Ok(Self { seat, root, key, deadline, board: board.map_err(Error::from)? })
    }

    /// What happens next on any call, unless the deadline passes first. A call that is answered lasts.
    fn next_event(&mut self) -> Option<(Incarnation, Event)> {
        loop {
            if let Some((peer, event)) = self.board.poll() {
                if let Event::Established(..) = event {
                    self.board.settle(peer);
                }
                return Some((peer, event));
            }
            if self.deadline.left().is_zero() || !self.deadline.await_input(self.board.as_fd()) {
                return None;
            }
        }
    }

    /// If this fails, the end of the call follows as an event.
    fn say(&mut self, peer: Incarnation, message: &Message) {
        let _ = self.board.send(peer, message, &[]);
    }

    /// The news of this rank's failure, as the others should hear it.
    fn failure(&self, error: &StartError) -> Message {
        let cause = match error {
            StartError::Join(cause) => cause.clone(),
            own => format!("rank {} cannot start: {own}", self.seat.rank),
        };
        Message::Failed(cause.chars().take(MAX_CAUSE).collect())
    }
}

/// The message in an event, or why the call is of no more use.
fn message_in(event: Event) -> Result<Message, String> {
    match event {
        Event::Message(frame) => frame.decode().map_err(|error| error.to_string()),
        Event::Ended(error) => Err(error.to_string()),
        Event::Established(..) | Event::Rerouted(_) => Err("its network failed for a while".into()),
    }
}
