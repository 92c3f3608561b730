//! The client side of PMI-1: lines of `key=value` words, on a socket that the launcher passed down.

#[cfg(any(test, feature = "testing"))]
pub mod fuzz;

use std::io::{BufRead, BufReader, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use byway_btl::control::peer_pid;
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::SendFlags;
use rustix::net::sockopt::socket_type;

use super::launch::{Deadline, Seat, number, trust_descendants_of, variable};
use super::store::Store;
use crate::StartError;

/// Far longer than any reply to our requests.
const MAX_LINE: usize = 4096;

pub fn is_present() -> bool {
    ["PMI_FD", "PMI_PORT"].iter().any(|name| variable(name).is_some())
}

pub struct Pmi {
    socket: BufReader<UnixStream>,
    seat: Seat,
    /// The name of the job's key-value space.
    space: String,
    /// An answer that came late would be taken for the next request's.
    is_out_of_step: bool,
    has_joined: bool,
}

struct Reply(String);

impl Reply {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// Some launchers leave out a return code of 0.
    fn code(&self) -> &str {
        self.get("rc").unwrap_or("0")
    }
}

fn command(request: &str) -> &str {
    request.split(' ').next().unwrap_or_default()
}

fn failure(cause: impl std::fmt::Display) -> StartError {
    StartError::Join(format!("the launcher {cause}"))
}

/// Whether `PMI_FD` names a socket that this process inherited. The variable can outlive that, in
/// whatever a rank or an interactive step starts.
pub fn has_socket() -> bool {
    number("PMI_FD").is_ok_and(|fd: RawFd| {
        fd >= 0 && {
            // SAFETY: the number is only inspected, and if it is not open that fails.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            fcntl_getfd(fd) == Ok(FdFlags::empty()) && socket_type(fd).is_ok()
        }
    })
}

/// Takes over the descriptor that `PMI_FD` names.
fn inherit_socket() -> Result<UnixStream, StartError> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    if variable("PMI_FD").is_none() {
        return Err(failure("offers PMI only on a port; start mpiexec without -pmi-port"));
    }
    let fd: RawFd = number("PMI_FD")?;
    if IS_TAKEN.swap(true, Ordering::Relaxed) {
        return Err(StartError::Join("a process can join its launcher's job only once".into()));
    }
    if !has_socket() {
        return Err(StartError::Join(format!(
            "PMI_FD is {fd}, which is not an open socket from the launcher"
        )));
    }
    // SAFETY: the descriptor is open, the launcher gave it to whoever speaks PMI in this process,
    // and we take it only once.
    let socket = unsafe { UnixStream::from_raw_fd(fd) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC).map_err(|errno| failure(format!("is gone: {errno}")))?;
    trust_descendants_of(peer_pid(&socket));
    Ok(socket)
}

impl Pmi {
    pub fn connect(by: Deadline) -> Result<Self, StartError> {
        Self::greet(inherit_socket()?, Seat::from_variables("PMI_RANK", "PMI_SIZE")?, by)
    }

    fn greet(socket: UnixStream, seat: Seat, by: Deadline) -> Result<Self, StartError> {
        let socket = BufReader::new(socket);
        let mut pmi =
            Self { socket, seat, space: String::new(), is_out_of_step: false, has_joined: false };
        pmi.call("init pmi_version=1 pmi_subversion=1", "response_to_init", by)?;
        let reply = pmi.call("get_my_kvsname", "my_kvsname", by)?;
        pmi.space = reply.get("kvsname").ok_or_else(|| failure("named no key-value space"))?.into();
        Ok(pmi)
    }

    /// Makes a request that must succeed.
    fn call(&mut self, request: &str, expected: &str, by: Deadline) -> Result<Reply, StartError> {
        let reply = self.converse(request, expected, by)?;
        match (reply.code(), reply.get("msg")) {
            ("0", _) => Ok(reply),
            (_, Some(message)) => Err(failure(format!("says: {}", message.replace('_', " ")))),
            (code, None) => {
                Err(failure(format!("refused `{}` with code {code}", command(request))))
            }
        }
    }

    /// Replies hold addresses, and so secrets: an error never quotes a whole one.
    fn converse(
        &mut self,
        request: &str,
        expected: &str,
        by: Deadline,
    ) -> Result<Reply, StartError> {
        if std::mem::replace(&mut self.is_out_of_step, true) {
            return Err(failure("has stopped answering"));
        }
        let reply = self.ask(request, by).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock if request == "barrier_in" => by.missed("not every rank arrived"),
            ErrorKind::WouldBlock => by.missed("the launcher did not answer"),
            _ => failure(format!("is gone: {error}")),
        })?;
        if reply.get("cmd") != Some(expected) && reply.code() == "0" {
            return Err(failure(format!("gave a garbled answer to `{}`", command(request))));
        }
        self.is_out_of_step = false;
        Ok(reply)
    }

    fn tell(&self, request: &str) -> std::io::Result<()> {
        let line = format!("cmd={request}\n");
        // Requests are short and go one at a time, so the socket takes each whole.
        rustix::net::send(self.socket.get_ref(), line.as_bytes(), SendFlags::NOSIGNAL)?;
        Ok(())
    }

    fn ask(&mut self, request: &str, by: Deadline) -> std::io::Result<Reply> {
        self.tell(request)?;
        let mut line = Vec::new();
        while !line.ends_with(b"\n") && line.len() < MAX_LINE {
            // A timeout on the socket would start again at each signal, and a profiler's never stop.
            if self.socket.buffer().is_empty() && !by.await_input(self.socket.get_ref().as_fd()) {
                return Err(ErrorKind::WouldBlock.into());
            }
            let mut arrived = self.socket.fill_buf()?;
            match arrived.read_until(b'\n', &mut line)? {
                0 if line.is_empty() => {
                    return Err(std::io::Error::other("it closed the connection"));
                }
                0 => break,
                len => self.socket.consume(len),
            }
        }
        Ok(Reply(String::from_utf8_lossy(&line).into()))
    }

    fn key(&self, rank: u32, key: &str) -> String {
        format!("kvsname={} key=byway-{key}-{rank}", self.space)
    }
}

impl Store for Pmi {
    fn seat(&self) -> Seat {
        self.seat
    }

    fn put(&mut self, key: &'static str, value: &[u8], by: Deadline) -> Result<(), StartError> {
        let (key, value) = (self.key(self.seat.rank, key), hex::encode(value));
        self.call(&format!("put {key} value={value}"), "put_result", by).map(drop)
    }

    fn fence(&mut self, by: Deadline) -> Result<(), StartError> {
        self.call("barrier_in", "barrier_out", by).map(drop)
    }

    fn get(
        &mut self,
        rank: u32,
        key: &'static str,
        by: Deadline,
    ) -> Result<Option<Vec<u8>>, StartError> {
        let reply = self.converse(&format!("get {}", self.key(rank, key)), "get_result", by)?;
        let garbled = || failure(format!("garbled the {key} of rank {rank}"));
        let value = || reply.get("value").and_then(|it| hex::decode(it).ok()).ok_or_else(garbled);
        (reply.code() == "0").then(value).transpose()
    }

    fn commit(&mut self) {
        self.has_joined = true;
    }

    /// It has no answer.
    fn abort(&mut self, status: u8, _: Deadline) -> Result<(), StartError> {
        self.tell(&format!("abort exitcode={status}"))
            .map_err(|it| failure(format!("is gone: {it}")))
    }
}

impl Drop for Pmi {
    fn drop(&mut self) {
        if self.has_joined
            && !std::thread::panicking()
            && let Err(error) = self.call("finalize", "finalize_ack", Deadline::farewell())
        {
            tracing::warn!(%error, "cannot take leave of the launcher");
        }
    }
}
