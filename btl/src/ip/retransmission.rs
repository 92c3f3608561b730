//! The kernel's retransmissions on a TCP socket, which both the TCP BTL and the control channel watch.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// From Linux's `tcp.h`, since 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// The state of a socket whose retransmission or probe awaits its answer.
#[derive(Clone, Copy)]
pub struct Retrying {
    /// The tries so far.
    pub tries: u16,
    /// The time since the last answer of any kind.
    pub unanswered: Duration,
}

/// Whether the kernel has bytes that the peer has not acknowledged, sent or not.
pub fn has_unacknowledged(socket: impl AsFd) -> bool {
    let mut len: libc::c_int = 0;
    // SAFETY: this request writes one `int`. Failure leaves it zero.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut len) };
    len > 0
}

pub fn retrying(socket: impl AsFd) -> Option<Retrying> {
    // SAFETY: the struct is all integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (fd, out) = (socket.as_fd().as_raw_fd(), &raw mut info);
    // SAFETY: the kernel writes at most `len` bytes. Failure leaves them zero.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, out.cast(), &mut len) };
    let tries = u16::from(info.tcpi_retransmits) + u16::from(info.tcpi_probes);
    let unanswered = Duration::from_millis(info.tcpi_last_ack_recv.into());
    (tries > 0).then_some(Retrying { tries, unanswered })
}

/// Bounds the kernel's back-off, so that traffic resumes soon after an outage. Its fifteen tries
/// still outlast `patience`. An older kernel refuses, and then only resumes later.
pub fn bound_back_off(socket: impl AsFd, patience: Duration) {
    let longest = (patience / 8).as_millis().clamp(1000, 120_000) as libc::c_int;
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&longest) as libc::socklen_t);
    // SAFETY: the option is an `int`, and `len` is the size of ours.
    unsafe {
        libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const longest).cast(), len)
    };
}
