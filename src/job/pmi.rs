//! The client side of PMI-1: lines of `key=value` words, on a socket that the launcher passed down.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use byway_btl::control::peer_pid;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::SendFlags;
use rustix::process::{PTracer, set_ptracer};

use super::{Deadline, Launcher, Seat, number, variable};
use crate::{Address, StartError};

/// Far longer than any reply to our requests.
const MAX_LINE: u64 = 4096;
/// How long the launcher has to acknowledge that we are done.
const FAREWELL: Duration = Duration::from_secs(5);

pub fn is_present() -> bool {
    variable("PMI_FD").is_some()
}

pub struct Pmi {
    socket: BufReader<UnixStream>,
    seat: Seat,
    deadline: Deadline,
    /// The name of the job's key-value space.
    space: String,
    /// A key may be put only once, so each exchange has its own.
    exchanges: u32,
    has_joined: bool,
}

struct Reply(String);

impl Reply {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }
}

fn failure(cause: impl std::fmt::Display) -> StartError {
    StartError::Join(format!("the launcher {cause}"))
}

/// Takes over the descriptor that `PMI_FD` names.
fn inherit_socket() -> Result<UnixStream, StartError> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    let fd: RawFd = number("PMI_FD")?;
    if IS_TAKEN.swap(true, Ordering::Relaxed) {
        return Err(StartError::Join("a process can join its launcher's job only once".into()));
    }
    let is_socket = std::fs::metadata(format!("/proc/self/fd/{fd}"));
    if !is_socket.is_ok_and(|found| found.file_type().is_socket()) {
        return Err(StartError::Join(format!("PMI_FD is {fd}, which is not an open socket")));
    }
    // SAFETY: the descriptor is open, the launcher gave it to whoever speaks PMI in this process,
    // and we take it only once.
    let socket = unsafe { UnixStream::from_raw_fd(fd) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC).map_err(|errno| failure(format!("is gone: {errno}")))?;
    // Under Yama, as on Ubuntu, a process may copy from another only if that one allows it. This
    // allows the launcher's descendants, which are the local ranks. Without Yama it fails.
    if let Some(launcher) = peer_pid(&socket) {
        let _ = set_ptracer(PTracer::ProcessID(launcher));
    }
    Ok(socket)
}

impl Pmi {
    pub fn connect(deadline: Deadline) -> Result<(Seat, Self), StartError> {
        let seat = Seat::from_variables("PMI_RANK", "PMI_SIZE")?;
        let socket = BufReader::new(inherit_socket()?);
        let mut pmi =
            Self { socket, seat, deadline, space: String::new(), exchanges: 0, has_joined: false };
        pmi.call("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let reply = pmi.call("get_my_kvsname", "my_kvsname")?;
        pmi.space = reply.get("kvsname").ok_or_else(|| failure("named no key-value space"))?.into();
        Ok((seat, pmi))
    }

    /// Replies hold addresses, and so secrets: an error never quotes a whole one.
    fn call(&mut self, request: &str, expected: &str) -> Result<Reply, StartError> {
        let command = request.split(' ').next().unwrap_or_default();
        let reply = self.ask(request).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock if command == "barrier_in" => {
                self.deadline.missed("not every rank arrived")
            }
            ErrorKind::WouldBlock => self.deadline.missed("the launcher did not answer"),
            _ => failure(format!("is gone: {error}")),
        })?;
        // Some launchers leave out a return code of 0.
        match (reply.get("cmd"), reply.get("rc").unwrap_or("0")) {
            (Some(answer), "0") if answer == expected => Ok(reply),
            (_, "0") => Err(failure(format!("gave a garbled answer to `{command}`"))),
            (_, code) => Err(failure(match reply.get("msg") {
                Some(message) => format!("says: {}", message.replace('_', " ")),
                None => format!("refused `{command}` with code {code}"),
            })),
        }
    }

    fn ask(&mut self, request: &str) -> std::io::Result<Reply> {
        let socket = self.socket.get_ref();
        socket.set_read_timeout(Some(self.deadline.left().max(Duration::from_millis(1))))?;
        // Requests are short and go one at a time, so the socket takes each whole.
        rustix::net::send(socket, format!("cmd={request}\n").as_bytes(), SendFlags::NOSIGNAL)?;
        let mut line = String::new();
        match (&mut self.socket).take(MAX_LINE).read_line(&mut line)? {
            0 => Err(std::io::Error::other("it closed the connection")),
            _ => Ok(Reply(line)),
        }
    }

    fn barrier(&mut self) -> Result<(), StartError> {
        self.call("barrier_in", "barrier_out").map(drop)
    }

    fn key(&self, rank: u32) -> String {
        format!("kvsname={} key=byway-{}-{rank}", self.space, self.exchanges)
    }

    fn address_of(&mut self, rank: u32) -> Result<Address, StartError> {
        let reply = self.call(&format!("get {}", self.key(rank)), "get_result")?;
        let bytes = reply.get("value").and_then(|value| hex::decode(value).ok());
        let bytes = bytes.ok_or_else(|| failure(format!("garbled the address of rank {rank}")))?;
        Address::from_bytes(&bytes)
            .map_err(|error| StartError::Join(format!("rank {rank}: {error}")))
    }
}

impl Launcher for Pmi {
    fn exchange(&mut self, own: &Address) -> Result<Vec<Address>, StartError> {
        self.exchanges += 1;
        let (key, value) = (self.key(self.seat.rank), hex::encode(own.to_bytes()));
        self.call(&format!("put {key} value={value}"), "put_result")?;
        self.barrier()?;
        (0..self.seat.size).map(|rank| self.address_of(rank)).collect()
    }

    fn disperse(&mut self) -> Result<(), StartError> {
        self.barrier().inspect(|()| self.has_joined = true)
    }
}

impl Drop for Pmi {
    /// A rank that goes without this has failed, in a launcher's eyes.
    fn drop(&mut self) {
        if self.has_joined && !std::thread::panicking() {
            self.deadline = Deadline { start: std::time::Instant::now(), patience: FAREWELL };
            if let Err(error) = self.call("finalize", "finalize_ack") {
                tracing::warn!(%error, "cannot take leave of the launcher");
            }
        }
    }
}
