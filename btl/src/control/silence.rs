//! Noticing that a host has fallen silent.
//!
//! The kernels at both ends of a TCP channel probe each other. So an idle process is never woken,
//! and one that is busy or stopped still answers. The time allowed has two parts: the probes' own,
//! and then a chance to find another way to the peer, in case only one network has failed.

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

/// The silences that can be asked for. The kernel times its probes in whole seconds.
pub const SILENCE_RANGE: RangeInclusive<Duration> =
    Duration::from_secs(4)..=Duration::from_secs(24 * 3600);

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// How long a host may be silent.
#[derive(Clone, Copy)]
pub struct Silence(pub Duration);

impl Silence {
    /// Has the kernel fail the socket after three fifths of the time.
    pub fn watch(self, socket: &Socket) -> io::Result<()> {
        let fifths = |count: u64| Duration::from_secs((self.0.as_secs() * count / 5).max(1));
        let probes = TcpKeepalive::new().with_time(fifths(1)).with_interval(PROBE_INTERVAL);
        socket.set_tcp_keepalive(&probes)?;
        // This overrides the count of probes (tcp(7)), and is looked at only when one is due.
        socket.set_tcp_user_timeout(Some(fifths(3) - PROBE_INTERVAL / 2))
    }

    /// How long another way may then take to find. The two ends may start up to a fifth apart.
    pub fn detour(self) -> Duration {
        self.0 / 3
    }
}
