//! Harnesses for addresses and the handshake. They use Unix sockets only, and only their own.

use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::ser::{Serialize, SerializeTuple, Serializer};
use socket2::Socket;

use super::address::{Host, random};
use super::channel::Channel;
use super::handshake::{Claim, Greeting, Medium, Proof, Verdict};
use super::{Address, ConnectionManager, Event, Incarnation, Secret, listener};
use crate::Role;
use crate::testing::fuzz::{Result, Unstructured, mangle, one_in, some_bytes, sometimes_mangle};

const SECRET: Secret = Secret([7; 16]);
const PATIENCE: Duration = Duration::from_secs(60);

fn new_address() -> Address {
    let incarnation = Incarnation(u64::from_le_bytes(random().expect("random bytes")));
    thread_local!(static HOST: Host = Host::this());
    Address::new(HOST.with(|&host| host), incarnation, SECRET)
}

/// An endpoint's address, which must be what it was read from.
pub fn address(input: &mut Unstructured) -> Result<usize> {
    let ips = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let mut bytes = new_address().listening_on(7000, &ips).to_bytes().to_vec();
    mangle(input, &mut bytes)?;
    let Ok(address) = Address::from_bytes(&bytes) else { return Ok(0) };
    assert!(address.to_bytes() == bytes[..] && address.candidates().count() <= 7);
    assert_eq!(format!("{address:?}"), format!("{:?}", address.with_secret(Secret([0; 16]))));
    Ok(1)
}

/// A frame's bytes, which are encoded as they are.
struct Verbatim<'a>(&'a [u8]);

impl Serialize for Verbatim<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut tuple = serializer.serialize_tuple(self.0.len())?;
        self.0.iter().try_for_each(|byte| tuple.serialize_element(byte))?;
        tuple.end()
    }
}

/// The far end of one of a connection manager's streams, whose bytes are damaged on their way.
struct Impostor {
    manager: ConnectionManager,
    /// Only listens.
    stream: Channel,
    socket: Socket,
    /// Encodes into `spool`.
    encoder: Channel,
    spool: UnixStream,
    is_admitted: bool,
}

impl Impostor {
    fn new(manager: ConnectionManager, socket: Socket) -> Self {
        let stream = Channel::new(socket.try_clone().expect("a descriptor"));
        let (encoder, spool) = UnixStream::pair().expect("a socket pair");
        Self {
            manager,
            stream,
            socket,
            encoder: Channel::new(encoder.into()),
            spool,
            is_admitted: false,
        }
    }

    fn serve(&mut self) {
        while let Some((_, event)) = self.manager.poll() {
            self.is_admitted |= matches!(event, Event::Established(..));
            assert!(self.is_admitted || matches!(event, Event::Ended(_)), "{event:?}");
        }
    }

    fn hear<T: serde::de::DeserializeOwned>(&mut self) -> Option<T> {
        self.serve();
        let frame = self.stream.receive().ok()??;
        assert!(!frame.bytes.windows(SECRET.0.len()).any(|bytes| bytes == SECRET.0));
        frame.decode().ok()
    }

    fn say(&mut self, input: &mut Unstructured, message: &impl Serialize) -> Result<()> {
        self.encoder.send(message, &[]).expect("the spool has room");
        let mut bytes = vec![0; 1024];
        let len = self.spool.read(&mut bytes).expect("the spool has the message");
        bytes.truncate(len);
        sometimes_mangle(input, 3, &mut bytes)?;
        let (first, second) = bytes.split_at(input.int_in_range(0..=bytes.len())?);
        for piece in [first, second] {
            // The connection manager may have hung up.
            let _ = self.socket.send_with_flags(piece, libc::MSG_NOSIGNAL);
            self.serve();
        }
        Ok(())
    }
}

/// Both sides of the handshake, and the frames after it. Only the secret may get an end in.
pub fn handshake(input: &mut Unstructured) -> Result<usize> {
    let mut manager =
        ConnectionManager::open(None, SECRET, PATIENCE, PATIENCE).expect("a connection manager");
    let own = new_address();
    let ours = Greeting::new(&own).expect("a nonce");
    let secret = if one_in(input, 3)? { Secret(input.arbitrary()?) } else { SECRET };
    let by = *input.choose(&[Role::Initiator, Role::Acceptor])?;
    let medium = if one_in(input, 8)? { Medium::Network } else { Medium::Host };
    let mut impostor;
    if by == Role::Initiator {
        let attempt = listener::dial(&own, &manager.address()).remove(0);
        impostor = Impostor::new(manager, attempt.expect("it listens").socket);
        let theirs = impostor.hear().expect("a greeting");
        let proof = Proof::new((secret, medium), by, &theirs, &ours);
        let is_reconnection = one_in(input, 8)?;
        impostor.say(input, &Claim { caller: ours, proof, is_reconnection })?;
        impostor.hear::<Verdict>();
    } else {
        let listener = listener::listen_on_host(own.incarnation()).expect("a listener");
        manager.dial(&own).expect("we listen");
        let (socket, _) =
            listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC).expect("a call");
        impostor = Impostor::new(manager, socket);
        impostor.say(input, &ours)?;
        let Some(Claim { caller, proof: theirs, .. }) = impostor.hear() else { return Ok(0) };
        let proof = Proof::new((secret, medium), by, &ours, &caller);
        let verdict = Verdict::Welcome(if one_in(input, 8)? { theirs } else { proof });
        impostor.say(input, &verdict)?;
    }
    for _ in 0..input.int_in_range(0..=3)? {
        let message = Verbatim(some_bytes(input, 200)?);
        impostor.say(input, &message)?;
    }
    assert!(!impostor.is_admitted || (secret, medium) == (SECRET, Medium::Host));
    Ok(impostor.is_admitted.into())
}

/// Stands between two endpoints with their secret, and damages what they say after the handshake.
pub struct Relay {
    manager: ConnectionManager,
    callee: Address,
    caller: Option<Incarnation>,
}

impl Relay {
    /// Makes a relay, which will put its caller through to `callee`.
    pub fn to(callee: Address) -> Self {
        let manager = ConnectionManager::open(None, callee.secret(), PATIENCE, PATIENCE)
            .expect("a connection manager");
        Self { manager, callee, caller: None }
    }

    /// The address to call.
    pub fn address(&self) -> Address {
        self.manager.address()
    }

    /// Passes on what has arrived: as it is, damaged, twice, or back to its sender.
    pub fn serve(&mut self, input: &mut Unstructured) -> Result<()> {
        let callee = self.callee.incarnation();
        while let Some((from, event)) = self.manager.poll() {
            let to = if from == callee { self.caller.unwrap_or(from) } else { callee };
            match event {
                Event::Established(Role::Acceptor, _) => {
                    self.caller = Some(from);
                    self.manager.dial(&self.callee).expect("the callee listens");
                }
                Event::Message(mut frame) => {
                    let also = one_in(input, 16)?.then_some(*input.choose(&[from, to])?);
                    for to in [to].into_iter().chain(also) {
                        sometimes_mangle(input, 6, &mut frame.bytes)?;
                        // That end may have hung up.
                        let _ = self.manager.send(to, &Verbatim(&frame.bytes), &frame.descriptors);
                    }
                }
                Event::Ended(_) => self.manager.hang_up(to),
                _ => {}
            }
        }
        Ok(())
    }
}
