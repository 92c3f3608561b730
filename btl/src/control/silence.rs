//! Noticing that a host has fallen silent.
//!
//! The kernels at both ends of a TCP channel probe each other. So an idle process is never woken,
//! and one that is busy or stopped still answers. A stream lasts until it has had no answer for the
//! whole time allowed. A short attempt to reconnect follows, in case only one network has failed, or
//! the network is back.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

use crate::ip::retransmission;

/// The silences that can be asked for. The kernel times its probes in whole seconds.
pub const SILENCE_RANGE: RangeInclusive<Duration> =
    Duration::from_secs(4)..=Duration::from_secs(24 * 3600);

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// How long a host may be silent.
#[derive(Clone, Copy)]
pub struct Silence(pub Duration);

impl Silence {
    /// How long a stream is idle before it is probed.
    fn idle(self) -> Duration {
        Duration::from_secs(self.0.as_secs() / 10).max(PROBE_INTERVAL)
    }

    /// Has the kernel fail the socket when it has been idle and unanswered for the whole time.
    pub fn watch(self, socket: &Socket) -> io::Result<()> {
        let probes = TcpKeepalive::new().with_time(self.idle()).with_interval(PROBE_INTERVAL);
        socket.set_tcp_keepalive(&probes)?;
        retransmission::bound_back_off(socket, self.0);
        // This overrides the count of probes (tcp(7)), and is looked at only when one is due.
        socket.set_tcp_user_timeout(Some(self.0 - PROBE_INTERVAL / 2))
    }

    /// Whether a stream with bytes to deliver has been unanswered too long. The kernel would count
    /// from when they were written, however long the host had been silent by then.
    pub fn has_run_out(self, socket: impl AsFd) -> bool {
        retransmission::retrying(socket).is_some_and(|retrying| retrying.unanswered >= self.0)
    }

    /// How long a reconnection may then take. The last answer may have come an idle time before the
    /// outage began, and the kernel repeats an unanswered SYN only once a second.
    pub fn reconnection(self) -> Duration {
        self.idle() + PROBE_INTERVAL * 3 / 2
    }
}
