//! An endpoint's address: 64 bytes that say who it is, where it listens, and its secret.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::PROTOCOL_VERSION;
use crate::error::{During, Error};

pub(crate) fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(std::io::Error::other).during("get random bytes")?;
    Ok(bytes)
}

/// Names one life of one endpoint. A restarted process has a new one.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(transparent)]
pub struct Incarnation(pub(super) u64);

impl Incarnation {
    /// The `n`th of a job's, which all who have its random seed can tell in advance.
    pub fn derive(seed: &[u8; 32], n: u32) -> Self {
        let hash = blake3::keyed_hash(seed, &n.to_le_bytes());
        Self(u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])))
    }
}

/// Names a kernel and a network namespace: the reach of an abstract Unix socket. It is only a hint,
/// since hosts that were restored from one snapshot have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Host(u64);

impl Host {
    /// That of a process which has no `/proc`. It may be any host.
    const UNKNOWN: Self = Self(0);

    /// The calling thread's.
    pub fn this() -> Self {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
        let (Ok(boot), Ok(namespace)) = (boot, std::fs::metadata("/proc/thread-self/ns/net"))
        else {
            return Self::UNKNOWN;
        };
        let mut hash = [0; 8];
        let mut hasher = blake3::Hasher::new();
        hasher.update(&boot).update(&namespace.ino().to_le_bytes()).finalize_xof().fill(&mut hash);
        Self(u64::from_le_bytes(hash))
    }
}

/// What a peer must know to connect. It is never printed.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Secret(pub(super) [u8; 16]);

impl Secret {
    /// A secret that nobody else has.
    pub fn random() -> Result<Self, Error> {
        random().map(Self)
    }

    /// The secret that stands for a shared phrase.
    pub fn from_phrase(phrase: &[u8]) -> Self {
        let key = blake3::derive_key("Byway endpoint secret", phrase);
        Self(std::array::from_fn(|i| key[i]))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Why some bytes are not an address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// They are not [`Address::LEN`] long.
    #[error("an address has 64 bytes, not {0}")]
    Length(usize),
    /// They come from another version of Byway, or from something else.
    #[error("the address is of protocol version {0}, and this is version {PROTOCOL_VERSION}")]
    Version(u8),
    /// They list more IP addresses than fit.
    #[error("the address is damaged")]
    Damaged,
}

const CANDIDATE_BYTES: usize = 28;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    version: u8,
    /// The number of IPv4 candidates, plus 16 times the number of IPv6 ones, which follow them.
    counts: u8,
    port: U16,
    host: U64,
    incarnation: U64,
    secret: Secret,
    candidates: [u8; CANDIDATE_BYTES],
}

/// All that it takes to connect to an endpoint. It holds the endpoint's secret, so pass it only to
/// those who may connect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(Fields);

impl Address {
    /// The length of every address.
    pub const LEN: usize = 64;

    /// An address that only its own host can reach.
    pub(super) fn new(host: Host, incarnation: Incarnation, secret: Secret) -> Self {
        Self(Fields {
            version: PROTOCOL_VERSION,
            counts: 0,
            port: 0.into(),
            host: host.0.into(),
            incarnation: incarnation.0.into(),
            secret,
            candidates: [0; CANDIDATE_BYTES],
        })
    }

    /// Keeps the first of `ips` that fit: seven IPv4 addresses, or three and one IPv6 address.
    pub(super) fn listening_on(mut self, port: u16, ips: &[IpAddr]) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for ip in ips {
            match (ip, CANDIDATE_BYTES - v4.len() - v6.len()) {
                (IpAddr::V4(ip), 4..) => v4.extend(ip.octets()),
                (IpAddr::V6(ip), 16..) => v6.extend(ip.octets()),
                _ => {}
            }
        }
        self.0.port = port.into();
        self.0.counts = (v4.len() / 4 + v6.len()) as u8;
        self.0.candidates[..v4.len() + v6.len()].copy_from_slice(&[&v4[..], &v6].concat());
        self
    }

    /// The bytes to hand to a peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self.0)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        let fields =
            Fields::read_from_bytes(bytes).map_err(|_| AddressError::Length(bytes.len()))?;
        if fields.version != PROTOCOL_VERSION {
            return Err(AddressError::Version(fields.version));
        }
        let (v4, v6) = Self(fields).candidate_bytes();
        if v4 + v6 > CANDIDATE_BYTES {
            return Err(AddressError::Damaged);
        }
        Ok(Self(fields))
    }

    /// The same address with another secret. Endpoints that share a secret can blank it before
    /// their addresses cross an open channel, and put it back afterwards.
    pub fn with_secret(self, secret: Secret) -> Self {
        Self(Fields { secret, ..self.0 })
    }

    /// Whether the two endpoints may share a kernel and a network namespace.
    pub fn shares_host_with(&self, other: &Self) -> bool {
        self.host() == other.host() || [self.host(), other.host()].contains(&Host::UNKNOWN)
    }

    /// A number that such endpoints have in common. It is 0 for any that has no `/proc`.
    pub fn host_id(&self) -> u64 {
        self.host().0
    }

    /// Which endpoint this is.
    pub fn incarnation(&self) -> Incarnation {
        Incarnation(self.0.incarnation.get())
    }

    /// Where the endpoint may be listening for other hosts.
    pub fn candidates(&self) -> impl Iterator<Item = SocketAddr> {
        let (v4_len, v6_len) = self.candidate_bytes();
        let (v4, v6) = self.0.candidates[..v4_len + v6_len].split_at(v4_len);
        let v4 = v4.as_chunks::<4>().0.iter().map(|&ip| IpAddr::from(ip));
        let v6 = v6.as_chunks::<16>().0.iter().map(|&ip| IpAddr::from(ip));
        v4.chain(v6).map(|ip| SocketAddr::new(ip, self.0.port.get()))
    }

    fn candidate_bytes(&self) -> (usize, usize) {
        (usize::from(self.0.counts & 0xf) * 4, usize::from(self.0.counts & 0xf0))
    }

    /// The TCP port on which it listens for other hosts, or 0 if it does not.
    pub fn port(&self) -> u16 {
        self.0.port.get()
    }

    /// Whether it has opened a port, which it may have no address for.
    pub(super) fn has_port(&self) -> bool {
        self.0.port != 0
    }

    pub(super) fn host(&self) -> Host {
        Host(self.0.host.get())
    }

    pub(super) fn secret(&self) -> Secret {
        self.0.secret
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Address")
            .field("incarnation", &format_args!("{:016x}", self.0.incarnation.get()))
            .field("candidates", &self.candidates().collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(ips: &[&str]) -> Address {
        let ips: Vec<IpAddr> = ips.iter().map(|ip| ip.parse().unwrap()).collect();
        Address::new(Host(1), Incarnation(2), Secret([0xab; 16])).listening_on(7000, &ips)
    }

    fn candidates(ips: &[&str]) -> Vec<String> {
        let address = Address::from_bytes(&address(ips).to_bytes()).unwrap();
        address.candidates().map(|candidate| candidate.to_string()).collect()
    }

    #[test]
    fn an_address_keeps_as_many_candidates_as_fit() {
        assert_eq!(candidates(&["127.0.0.9"; 9]), ["127.0.0.9:7000"; 7]);
        assert_eq!(
            candidates(&["::1", "127.0.0.1", "::2", "127.0.0.2", "127.0.0.3", "127.0.0.4"]),
            ["127.0.0.1:7000", "127.0.0.2:7000", "127.0.0.3:7000", "[::1]:7000"]
        );
    }

    #[test]
    fn bad_bytes_are_refused_with_the_cause() {
        let good = address(&[]).to_bytes();
        assert_eq!(Address::from_bytes(&good[1..]), Err(AddressError::Length(63)));
        for (index, value, error) in
            [(0, 99, AddressError::Version(99)), (1, 0x14, AddressError::Damaged)]
        {
            let mut bytes = good;
            bytes[index] = value;
            assert_eq!(Address::from_bytes(&bytes), Err(error));
        }
    }

    #[test]
    fn printing_an_address_hides_its_secret() {
        let printed = format!("{:?} {:?}", address(&[]), address(&[]).secret());
        assert!(!printed.contains("171") && !printed.contains("abab"), "{printed}");
    }
}
