//! Rank 0's side of a meeting.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr};

use byway_btl::Path;
use byway_btl::control::{Event, Incarnation, Reach};

use super::{LINGER, Meeting, Message, Outside, RETRY, Side, message_in};
use crate::{Address, Listen, StartError};

/// The bytes of as many addresses as fit one message.
const CHUNK: usize = 120 * Address::LEN;

struct Caller {
    path: Path,
    /// The rank that it has claimed.
    rank: Option<u32>,
}

pub struct Root {
    meeting: Meeting,
    is_listening: bool,
    /// `BYWAY_ROOT` is an IP address that this host does not have.
    is_elsewhere: bool,
    callers: HashMap<Incarnation, Caller>,
    /// Who has claimed each rank.
    seats: BTreeMap<u32, Vec<Incarnation>>,
    /// The ranks that have come, whether or not they have stayed.
    seen: BTreeSet<u32>,
    is_convened: bool,
    addresses: Vec<u8>,
}

impl Root {
    pub fn new(meeting: Meeting) -> Self {
        let (is_listening, is_elsewhere, is_convened, callers, seats, seen, addresses) =
            Default::default();
        Self { meeting, is_listening, is_elsewhere, callers, seats, seen, is_convened, addresses }
    }

    fn others(&self) -> usize {
        self.meeting.seat.size as usize - 1
    }

    /// Opens the port, for which it waits while an earlier job has it.
    fn listen(&mut self) -> Result<(), StartError> {
        if self.is_listening || self.others() == 0 {
            return Ok(());
        }
        let root = &self.meeting.root;
        let everywhere = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), root.port);
        // Any other name may mean one thing here, such as 127.0.1.1, and another thing elsewhere.
        let resolved = || root.resolve(self.meeting.deadline.left()).ok();
        let exact = root.ip().and_then(|ip| resolved()?.into_iter().find(|at| at.ip() == ip));
        let mut at = exact.or(root.ip().map(|ip| (ip, root.port).into())).unwrap_or(everywhere);
        while !self.is_listening {
            let Err(error) = self.meeting.board.listen(Listen::At(at), &Reach::default()) else {
                self.is_listening = true;
                continue;
            };
            let byway_btl::Error::Listen { cause, .. } = &error else {
                return Err(crate::Error::from(error).into());
            };
            match cause.kind() {
                // It may be a proxy's or a NAT's, or be about to be given to this host.
                ErrorKind::AddrNotAvailable if at != everywhere && !at.ip().is_loopback() => {
                    (at, self.is_elsewhere) = (everywhere, true);
                }
                ErrorKind::AddrInUse if self.meeting.deadline.left() > RETRY => {
                    std::thread::sleep(RETRY);
                }
                ErrorKind::AddrInUse => {
                    let what = format!("rank 0's port ({error}) did not fall free");
                    return Err(self.meeting.deadline.missed(what));
                }
                _ => return Err(StartError::Join(format!("rank 0 {error}"))),
            }
        }
        Ok(())
    }

    /// Deals with the next event. It gives a message that is for the present step, and its sender.
    fn step(&mut self) -> Result<Option<(u32, Message)>, StartError> {
        let (peer, event) = self.meeting.next_event().ok_or_else(|| self.lateness())?;
        if let Event::Established(_, path) = event {
            self.callers.insert(peer, Caller { path, rank: None });
            return Ok(None);
        }
        let rank = self.callers.get(&peer).and_then(|caller| caller.rank);
        match (message_in(event), rank) {
            (Ok(Message::Hello { rank, size }), None) => self.seat(peer, rank, size)?,
            (Ok(Message::Failed(cause)), Some(_)) => return Err(StartError::Join(cause)),
            (Ok(Message::Present), Some(rank)) if self.seats[&rank].len() > 1 => {
                return Err(StartError::Join(duplicate(rank)));
            }
            (Ok(Message::Present), Some(_)) => {}
            (Ok(Message::Overdue), Some(_)) => {
                self.meeting.say(peer, &Message::Absent(self.absentees()))
            }
            (Ok(message), Some(rank)) => return Ok(Some((rank, message))),
            (Err(cause), Some(rank)) if self.is_convened => {
                return Err(StartError::Join(format!("rank {rank}: {cause}")));
            }
            _ => self.dismiss(peer),
        }
        Ok(None)
    }

    fn seat(&mut self, peer: Incarnation, rank: u32, size: u32) -> Result<(), StartError> {
        let ours = self.meeting.seat.size;
        if self.is_convened {
            self.meeting.say(peer, &Message::Failed(duplicate(rank)));
        } else if size != ours || rank >= ours || rank == 0 {
            let cause = format!("BYWAY_SIZE is {size} at rank {rank}, and {ours} at rank 0");
            return Err(StartError::Join(cause));
        } else if let Some(caller) = self.callers.get_mut(&peer) {
            caller.rank = Some(rank);
            self.seen.insert(rank);
            let claims = self.seats.entry(rank).or_default();
            claims.iter().for_each(|&earlier| self.meeting.say(earlier, &Message::RollCall));
            claims.push(peer);
        }
        Ok(())
    }

    /// Forgets a caller, whose rank is then free for a process that replaces it.
    fn dismiss(&mut self, peer: Incarnation) {
        self.meeting.board.hang_up(peer);
        if let Some(Caller { rank: Some(rank), .. }) = self.callers.remove(&peer) {
            self.seats.entry(rank).or_default().retain(|&claim| claim != peer);
            self.seats.retain(|_, claims| !claims.is_empty());
        }
    }

    fn tell_all(&mut self, message: &Message) {
        self.seats.values().flatten().for_each(|&peer| self.meeting.say(peer, message));
    }

    fn addresses_from(&self, start: usize) -> Message {
        Message::Addresses(self.addresses.iter().skip(start).take(CHUNK).copied().collect())
    }

    /// Says who is missing. Those who gave up waiting count only if nobody else is to blame.
    fn absentees(&self) -> String {
        let has_everyone_come = self.seen.len() == self.others();
        let (is_absent, verb): (&dyn Fn(&u32) -> bool, _) = match has_everyone_come {
            true => (&|rank| !self.seats.contains_key(rank), "left, and did not come back"),
            false => (&|rank| !self.seen.contains(rank), "did not arrive"),
        };
        let mut absent = (1..self.meeting.seat.size).filter(is_absent);
        let named = Vec::from_iter(absent.by_ref().take(8).map(|rank| rank.to_string()));
        match (&named[..], absent.count()) {
            ([], _) => "not every rank answered".into(),
            ([rank], _) => format!("rank {rank} {verb}"),
            (_, 0) => format!("ranks {} {verb}", named.join(", ")),
            (_, more) => format!("ranks {} and {more} more {verb}", named.join(", ")),
        }
    }

    fn lateness(&self) -> StartError {
        let mut cause = self.meeting.deadline.shortfall(self.absentees());
        if let Some(why) = self.meeting.board.refusal() {
            cause += &format!("; rank 0 turned a caller away: {why}");
        }
        if self.is_elsewhere {
            cause += "; BYWAY_ROOT is not an address of rank 0's host";
        }
        StartError::Join(cause)
    }
}

fn duplicate(rank: u32) -> String {
    format!("two processes have BYWAY_RANK={rank}")
}

fn out_of_turn(rank: u32) -> StartError {
    StartError::Join(format!("rank {rank} spoke out of turn"))
}

impl Side for Root {
    fn convene(&mut self) -> Result<Outside, StartError> {
        self.listen()?;
        while self.seats.len() < self.others() || self.seats.values().any(|it| it.len() > 1) {
            self.step()?.map_or(Ok(()), |(rank, _)| Err(out_of_turn(rank)))?;
        }
        self.is_convened = true;
        let reached_at = |caller: &Caller| match (caller.rank, caller.path) {
            (Some(_), Path::Ip { local, .. }) => Some(local),
            _ => None,
        };
        let own = BTreeSet::from_iter(self.callers.values().filter_map(reached_at));
        let outside = (!own.is_empty()).then(|| Vec::from_iter(own));
        self.tell_all(&Message::Welcome(outside.clone()));
        Ok(outside)
    }

    fn exchange(&mut self, own: &[u8]) -> Result<Vec<u8>, StartError> {
        let mut addresses = BTreeMap::from([(0, own.to_vec())]);
        while addresses.len() <= self.others() {
            match self.step()? {
                Some((rank, Message::Address(bytes))) if bytes.len() == own.len() => {
                    addresses.insert(rank, bytes);
                }
                Some((rank, _)) => return Err(out_of_turn(rank)),
                None => {}
            }
        }
        self.addresses = addresses.into_values().flatten().collect();
        self.tell_all(&self.addresses_from(0));
        Ok(self.addresses.clone())
    }

    fn disperse(&mut self) -> Result<(), StartError> {
        let mut ready = BTreeSet::new();
        while ready.len() < self.others() {
            match self.step()? {
                Some((rank, Message::More(start))) => {
                    let more = self.addresses_from(start);
                    self.meeting.say(self.seats[&rank][0], &more);
                }
                Some((rank, Message::Ready)) => _ = ready.insert(rank),
                Some((rank, _)) => return Err(out_of_turn(rank)),
                None => {}
            }
        }
        self.tell_all(&Message::Go);
        Ok(())
    }

    fn give_up(&mut self, error: &StartError) {
        let (failure, mut told) = (self.meeting.failure(error), self.callers.len());
        self.callers.keys().for_each(|&peer| self.meeting.say(peer, &failure));
        self.meeting.deadline = self.meeting.deadline.or_within(LINGER);
        // A hang-up that crossed a caller's own message could destroy the news, so they hang up first.
        while (told < self.others() || !self.callers.is_empty())
            && self.listen().is_ok()
            && let Some((peer, event)) = self.meeting.next_event()
        {
            match event {
                Event::Established(_, path) => {
                    self.callers.insert(peer, Caller { path, rank: None });
                    self.meeting.say(peer, &failure);
                    told += 1;
                }
                Event::Ended(_) => self.dismiss(peer),
                Event::Message(_) | Event::Rerouted(_) => {}
            }
        }
    }
}
