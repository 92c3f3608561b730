//! The Unix socket at which a port meets its back end.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use byway_process::{Uninherited, descriptor, explained};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::error::During;
use crate::{Error, Mac, Result};

/// The room in a `sockaddr_un`, less the final zero.
const LONGEST_PATH: usize = 107;

/// Which end of the socket a port has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It connects to a back end that listens.
    Client,
    /// It listens.
    Server,
}

pub struct Socket {
    name: String,
    /// Absolute, since the program may change its directory.
    path: PathBuf,
    mac: Mac,
    listener: Option<Uninherited<UnixListener>>,
    /// Bound to an abstract name. DPDK accepts a second client, and then ignores the first.
    _claim: Uninherited<OwnedFd>,
}

/// A locally administered address that depends only on the host and the socket, by FNV-1a.
fn mac_of(path: &Path) -> Mac {
    let machine = std::fs::read("/etc/machine-id").unwrap_or_default();
    let host = rustix::system::uname();
    let bytes = [&machine, host.nodename().to_bytes(), path.as_os_str().as_bytes()].concat();
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let [a, b, c, d, e, f, ..] = bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, mix).to_le_bytes();
    Mac([f & !1 | 2, e, d, c, b, a])
}

fn stream_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    descriptor(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))
}

/// Never waits, even if the listener's queue is full.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket = stream_socket()?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// Listens, in place of a socket that a dead process has left.
fn listen(path: &Path) -> io::Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket())
        && connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    listener.set_nonblocking(true).map(|()| listener)
}

impl Socket {
    pub fn open(path: &str, role: Role) -> Result<Self> {
        let kind = if role == Role::Client { "vhost" } else { "vhost-server" };
        let name = format!("{kind}/{path}");
        let unusable = |cause: &str, remedy: &str| Error::unusable(&name, cause, remedy);
        let whole = std::path::absolute(path).unwrap_or_default();
        let (Some(folder), Some(file)) = (whole.parent(), whole.file_name()) else {
            return Err(Error::Invalid(format!(
                "{name} needs a socket, as in {kind}//run/switch.sock"
            )));
        };
        let real = folder.canonicalize().map_err(|error| {
            let remedy =
                format!("check the path; an absolute one is written {kind}//run/switch.sock");
            unusable(&format!("cannot find {}: {error}", folder.display()), &remedy)
        })?;
        if whole.as_os_str().len() > LONGEST_PATH {
            let cause = format!("{} is longer than {LONGEST_PATH} bytes", whole.display());
            return Err(unusable(&cause, "put the socket nearer to the root"));
        }

        let (mac, claim) = (mac_of(&real.join(file)), stream_socket().during("make a socket")?);
        let bound = SocketAddrUnix::new_abstract_name(format!("byway-vhost-{mac}").as_bytes())
            .and_then(|address| net::bind(&claim, &address));
        if bound == Err(Errno::ADDRINUSE) {
            return Err(unusable("another port has this socket", "give each process its own"));
        }
        bound.during("claim a socket")?;

        let listener =
            (role == Role::Server).then(|| listen(&whole)).transpose().map_err(|error| {
                let remedy = match error.kind() {
                    ErrorKind::AddrInUse => {
                        "if the switch listens there, use vhost/, or else remove it"
                    }
                    _ => "choose a folder that this user can write",
                };
                unusable(&format!("cannot listen: {}", explained(&error)), remedy)
            })?;
        let listener = listener.map(Uninherited::new);
        Ok(Self { name, path: whole, mac, listener, _claim: Uninherited::new(claim) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn mac(&self) -> Mac {
        self.mac
    }

    /// For a server, what is readable once a back end calls.
    pub fn listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(AsFd::as_fd)
    }

    /// A connection, if one can be had at once.
    pub fn meet(&self) -> Result<Uninherited<UnixStream>> {
        let stream = match &self.listener {
            Some(listener) => descriptor(|| listener.accept().map(|(stream, _)| stream)),
            None => connect(&self.path),
        };
        let stream = stream.and_then(|stream| stream.set_nonblocking(false).map(|()| stream));
        stream.map(Uninherited::new).map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &io::Error) -> Error {
        let path = self.path.display();
        let (cause, remedy) = match error.kind() {
            ErrorKind::WouldBlock if self.listener.is_some() => (
                format!("no switch has connected to {path}"),
                "start one that is a client there, and whose user may write to the socket",
            ),
            ErrorKind::WouldBlock => (format!("the switch at {path} takes no calls"), "restart it"),
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => (
                format!("no switch listens at {path}"),
                "start it first, or use vhost-server/ if it is the client",
            ),
            ErrorKind::PermissionDenied => {
                (format!("this user may not write to {path}"), "change the socket's owner or mode")
            }
            _ => (format!("cannot connect: {}", explained(error)), "check the switch's socket"),
        };
        Error::unusable(&self.name, cause, remedy)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.listener.is_some() {
            // The next server removes one that is left.
            _ = std::fs::remove_file(&self.path);
        }
    }
}
