//! Joining with no launcher. The ranks meet at `BYWAY_ROOT`, where rank 0 listens until they have.
//!
//! They meet over a TCP endpoint of their own, whose secret is the job key. Their real endpoints
//! share a secret too, so it is blanked in the addresses that cross the network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use byway_btl::control::{ControlError, look_up};

use super::Job;
use super::launch::{Deadline, Seat, required, variable};
use crate::{
    Address, Config, Endpoint, Envelope, Error, Group, Listen, Peer, Rank, Secret, StartError, Tag,
    Transport,
};

/// A rank's first word. Its data is the rank, and its bytes the size that it believes in.
const HELLO: Tag = Tag(0);
/// A rank's part of an exchange.
const PART: Tag = Tag(1);
/// Rank 0's answer: every part, or with [`REFUSAL`] for data, why there will be no job.
const ANSWER: Tag = Tag(2);
const REFUSAL: u64 = 1;
const MAX_REFUSAL: usize = 4096;
const RETRY: Duration = Duration::from_millis(50);

pub fn is_present() -> bool {
    ["BYWAY_RANK", "BYWAY_SIZE", "BYWAY_ROOT"].iter().any(|name| variable(name).is_some())
}

pub fn join(config: &Config, deadline: Deadline) -> Result<Job, StartError> {
    let mut config = config.clone();
    let mut ranks = ByHand::prepare(&mut config, deadline)?;
    let mut endpoint = Endpoint::open(&config)?;
    let mut addresses = ranks.exchange(&endpoint.address())?;
    // A port is opened to the outside only if some rank is out there.
    if !addresses.iter().all(|address| address.shares_host_with(&addresses[0])) {
        if config.listen == Listen::Host {
            endpoint.listen(Listen::Any)?;
        }
        addresses = ranks.exchange(&endpoint.address())?;
    }
    let members = addresses.iter().map(|address| endpoint.add_peer(address)).collect();
    // Nobody calls before all have added all, which makes each peer's number its rank.
    ranks.disperse()?;
    Ok(Job { endpoint, world: Group::of_job(members, Rank(ranks.seat.rank))? })
}

struct ByHand {
    seat: Seat,
    deadline: Deadline,
    root: String,
    key: Secret,
    /// That of the real endpoints.
    secret: Secret,
    /// Open from the first exchange until the ranks disperse.
    meeting: Option<Meeting>,
}

struct Meeting {
    endpoint: Endpoint,
    /// At rank 0, all the others in order. Elsewhere, rank 0.
    others: Vec<Peer>,
}

impl ByHand {
    /// Reads the variables, and gives `config` the job's secret unless it has one.
    fn prepare(config: &mut Config, deadline: Deadline) -> Result<Self, StartError> {
        let seat = Seat::from_variables("BYWAY_RANK", "BYWAY_SIZE")?;
        let root = required("BYWAY_ROOT")?;
        let key = Secret::from_phrase(required("BYWAY_JOB_KEY")?.as_bytes());
        let secret = *config.secret.get_or_insert(key);
        Ok(Self { seat, deadline, root, key, secret, meeting: None })
    }

    fn places(&self) -> Result<Vec<SocketAddr>, StartError> {
        let places = self.root.to_socket_addrs().map(Vec::from_iter);
        let cause = match places {
            Ok(places) if places.first().is_some_and(|at| at.port() != 0) => return Ok(places),
            Ok(_) => "it names no port".into(),
            Err(error) => error.to_string(),
        };
        Err(StartError::Join(format!("BYWAY_ROOT is {:?}, not a host:port: {cause}", self.root)))
    }

    fn open(&self, listen: Listen) -> Result<Endpoint, StartError> {
        let transports = vec![Transport::Tcp(None)];
        Endpoint::open(&Config { transports, listen, secret: Some(self.key), ..Config::default() })
    }

    /// Rank 0 listens, and waits for a hello from each of the others.
    fn host(&self) -> Result<Meeting, StartError> {
        let mut at = self.places()?[0];
        // Debian resolves a host's own name to a loopback address, which the others cannot reach.
        let is_local = self.root.parse::<SocketAddr>().is_ok()
            || self.root.to_ascii_lowercase().starts_with("localhost:");
        if !is_local {
            let any: IpAddr = if at.is_ipv6() {
                Ipv6Addr::UNSPECIFIED.into()
            } else {
                Ipv4Addr::UNSPECIFIED.into()
            };
            at.set_ip(any);
        }
        let mut meeting = Meeting { endpoint: self.open(Listen::At(at))?, others: Vec::new() };
        let seated = self.take_attendance(&mut meeting);
        if let Err(StartError::Join(cause)) = &seated {
            for &peer in &meeting.others {
                let refusal = Envelope::new(peer, ANSWER).with_data(REFUSAL);
                // A rank that does not hear why still sees us hang up.
                let _ = meeting.endpoint.within(RETRY).send(refusal, cause.as_str());
            }
        }
        seated.map(|others| Meeting { others, ..meeting })
    }

    /// The other ranks in order. Meanwhile `meeting` has them as they come.
    fn take_attendance(&self, meeting: &mut Meeting) -> Result<Vec<Peer>, StartError> {
        let mut seats = vec![None; self.seat.size as usize - 1];
        while meeting.others.len() < seats.len() {
            let mut size = [0_u32];
            let hello = match meeting.endpoint.within(self.deadline.left()).recv(HELLO, &mut size) {
                Err(Error::TimedOut) => return Err(self.deadline.missed(absentees(&seats))),
                hello => hello?,
            };
            meeting.others.push(hello.source);
            let (rank, ours) = (hello.data.unwrap_or(0), self.seat.size);
            let cause = match seats.get_mut((rank as usize).wrapping_sub(1)) {
                _ if size != [ours] => {
                    format!("BYWAY_SIZE is {} at rank {rank}, and {ours} at rank 0", size[0])
                }
                Some(seat @ None) => {
                    *seat = Some(hello.source);
                    continue;
                }
                _ => format!("two processes have BYWAY_RANK={rank}"),
            };
            return Err(StartError::Join(cause));
        }
        Ok(seats.into_iter().flatten().collect())
    }

    /// Any other rank calls until rank 0 is there, and says hello.
    fn attend(&self) -> Result<Meeting, StartError> {
        let (endpoint, places) = (self.open(Listen::Host)?, self.places()?);
        let root = 'found: loop {
            for &place in &places {
                match look_up(place, self.key, self.deadline.left()) {
                    Ok(address) => break 'found endpoint.add_peer(&address),
                    Err(error) if self.deadline.left() < RETRY => {
                        return Err(self.deadline.missed(format!("rank 0 ({error}) did not come")));
                    }
                    Err(ControlError::NoAnswer { .. }) => std::thread::sleep(RETRY),
                    Err(error) => return Err(StartError::Join(format!("at {place}, {error}"))),
                }
            }
        };
        let hello = Envelope::new(root, HELLO).with_data(self.seat.rank.into());
        let said = endpoint.within(self.deadline.left()).send(hello, &[self.seat.size]);
        said.map_err(|error| self.lost(0, error))?;
        Ok(Meeting { endpoint, others: vec![root] })
    }

    fn lost(&self, rank: usize, error: Error) -> StartError {
        match error {
            Error::TimedOut => self.deadline.missed("not every rank arrived"),
            Error::Unreachable { cause, .. } | Error::PeerLost { cause, .. } => {
                StartError::Join(format!("rank {rank}: {cause}"))
            }
            Error::PeerLeft(_) | Error::UnknownPeer(_) => {
                StartError::Join(format!("rank {rank} has left"))
            }
            other => other.into(),
        }
    }

    /// Every rank's address, in order.
    fn exchange(&mut self, own: &Address) -> Result<Vec<Address>, StartError> {
        let all = self.allgather(&own.with_secret(Secret::from_phrase(b"")).to_bytes())?;
        let read = |(rank, bytes)| match Address::from_bytes(bytes) {
            Ok(address) => Ok(address.with_secret(self.secret)),
            Err(error) => Err(StartError::Join(format!("rank {rank}: {error}"))),
        };
        all.chunks(Address::LEN).enumerate().map(read).collect()
    }

    /// Returns when every rank has called it.
    fn disperse(&mut self) -> Result<(), StartError> {
        self.allgather(&[])?;
        Ok(self.meeting.take().map_or(Ok(()), |meeting| meeting.endpoint.close())?)
    }

    /// Every rank's `part`, joined in order. All parts are equally long.
    fn allgather(&mut self, part: &[u8]) -> Result<Vec<u8>, StartError> {
        if self.meeting.is_none() {
            self.meeting = Some(if self.seat.rank == 0 { self.host()? } else { self.attend()? });
        }
        let Some(Meeting { endpoint, others }) = &self.meeting else { unreachable!("just opened") };
        let (endpoint, len) = (endpoint.within(self.deadline.left()), part.len());
        let mut all = part.repeat(self.seat.size as usize);
        if self.seat.rank == 0 {
            for (rank, &peer) in (1..).zip(others) {
                let slot = &mut all[rank * len..][..len];
                endpoint.recv((peer, PART), slot).map_err(|error| self.lost(rank, error))?;
            }
            for (rank, &peer) in (1..).zip(others) {
                endpoint.send((peer, ANSWER), &all).map_err(|error| self.lost(rank, error))?;
            }
            return Ok(all);
        }
        // If this fails, rank 0 has gone, and its refusal or the receive will say why.
        let _ = endpoint.send((others[0], PART), part);
        let answer = endpoint.recv_vec((others[0], ANSWER), all.len().max(MAX_REFUSAL));
        match answer.map_err(|error| self.lost(0, error))? {
            (bytes, status) if status.data.is_none() && bytes.len() == all.len() => Ok(bytes),
            (cause, _) => Err(StartError::Join(String::from_utf8_lossy(&cause).into())),
        }
    }
}

fn absentees(seats: &[Option<Peer>]) -> String {
    let mut absent = (1..).zip(seats).filter(|(_, seat)| seat.is_none()).map(|(rank, _)| rank);
    let named: Vec<String> = absent.by_ref().take(8).map(|rank: u32| rank.to_string()).collect();
    match (&named[..], absent.count()) {
        ([rank], _) => format!("rank {rank} did not arrive"),
        (_, 0) => format!("ranks {} did not arrive", named.join(", ")),
        (_, more) => format!("ranks {} and {more} more did not arrive", named.join(", ")),
    }
}
