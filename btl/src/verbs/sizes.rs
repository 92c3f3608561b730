//! The size of every pool and queue: what the link's speed calls for, cut to the rail's share of the
//! locked-memory limit and to what the device allows.

use std::time::Duration;

use byway_verbs::{Atomics, Device, Provider, SendCapacity};

use super::credits::UNREAD_UPDATES;
use super::frame;
use super::port::VerbsSegment;
use crate::{Attributes, Link, MAX_HEADER, MIN_EAGER_LIMIT, Rdma};

/// The most inline data that is asked for. It fills a ConnectX request to a 64-byte boundary.
pub(super) const INLINE: usize = 188;
const EAGER_LIMIT: usize = 8 << 10;

/// A window of frames lasts this long on the wire. Credits come back half a window at a time, so that
/// covers a round trip of 10 µs.
const WINDOW_TIME: Duration = Duration::from_micros(20);
const WINDOWS: (u32, u32) = (32, 256);
/// Drivers round a send queue up to a power of two, some after adding one. The next size up would
/// take a link on rxe past 16 KiB.
const SOFTWARE_SEND_DEPTH: u32 = 15;
/// On Byway's own engine each signalled request costs the peer a packet, so they are further apart.
const ENGINE_SEND_DEPTH: u32 = 63;
const SEND_BUFFERS: u32 = 128;
/// Most cards that have no shared receive queue cannot resize a completion queue either, and each
/// link's buffers take entries, so they start with more.
const COMPLETIONS: (u32, u32) = (8192, 32_768);
/// What most drivers pin for one completion.
const COMPLETION_BYTES: u64 = 64;
/// A rail has this many buffers even if they are more than its share, and else does not open.
const FEWEST_BUFFERS: u32 = 24;
/// The buffers of a link's own receive queue that may wait to be posted again.
const OWN_SPARE: u32 = 3;
const NARROWEST_WINDOW: u32 = 4;

/// Fragments queue behind a transfer, so one must not take longer than this.
const TRANSFER_TIME: Duration = Duration::from_micros(5);
/// rxe renews a request's retries only at an ACK, however far the NAKs show it to have come, so with
/// 2% loss a write of hundreds of packets uses them up. This is 16 packets.
const SHORTEST_MAX_TRANSFER: usize = 64 << 10;

/// On Byway's own engine, the first and last packets of a transfer each break a train of datagrams.
const ENGINE_MAX_TRANSFER: usize = 256 << 10;

/// What is assumed of a device that does not give its speed: 100 Gb/s.
const NOMINAL_BANDWIDTH: u64 = 12_500_000_000;
/// A link of this many bytes a second outruns a core that copies, or one that registers.
const FAST: u64 = 10_000_000_000;
/// One queue pair reads at most this many bytes a second.
const READ_LIMIT: u64 = 38_000_000_000;
/// Below these, copying at both ends costs less than a handshake: on a fast link, and on any other.
const RENDEZVOUS_THRESHOLDS: (usize, usize) = (32 << 10, 64 << 10);
/// A registration takes about 16 µs and 0.06 ns a byte, and a copy 0.1 ns a byte.
const BREAK_EVEN: usize = 400 << 10;

/// The sizes in force on one device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// Bytes in the largest frame, and so in a buffer.
    pub(super) frame: usize,
    /// The buffers that the shared receive queue starts with, and the most that it may come to have.
    /// Both are 0 if each link has a receive queue of its own.
    pub(super) receive_buffers: u32,
    pub(super) receive_depth: u32,
    /// The used receive buffers that may wait to be posted again, with no link going short.
    pub(super) spare_receives: u32,
    pub(super) send_buffers: u32,
    /// The credits that a link is granted, unless it is past the first `favoured` links.
    window: u32,
    favoured: u32,
    /// How many times that many links get more than the narrowest window.
    tiers: u32,
    /// The entries that the completion queue starts with.
    pub(super) completions: u32,
    pub(super) send_queue: SendCapacity,
    /// The bytes a second of a card's link. A device that is software has none.
    bandwidth: Option<u64>,
}

/// The bytes that a link carries in some time.
fn bytes_in(time: Duration, bandwidth: Option<u64>) -> usize {
    (bandwidth.unwrap_or(0) as f64 * time.as_secs_f64()) as usize
}

impl Sizes {
    /// The sizes for a device that is one of this many on its host.
    pub(super) fn of<P: Provider>(device: &Device<P>, devices: usize) -> byway_verbs::Result<Self> {
        let (limits, port) = (device.limits(), device.port());
        let unusable = |reason| byway_verbs::Error::Unusable {
            device: device.name().into(),
            reason,
            remedy: "choose another device, or TCP",
        };
        let frame = frame::size(MAX_HEADER, EAGER_LIMIT).min(port.max_message as usize);
        if frame < frame::size(MAX_HEADER, MIN_EAGER_LIMIT) {
            return Err(unusable(format!("its largest message has only {frame} bytes")));
        }
        let bandwidth = port.speed.filter(|_| port.engine.is_none()).map(|bits| bits / 8);
        let frames = bytes_in(WINDOW_TIME, bandwidth) / EAGER_LIMIT;
        let window =
            frames.clamp(WINDOWS.0 as usize, WINDOWS.1 as usize).next_power_of_two() as u32;

        // The rails together leave half of the limit for links and for the program's buffers. Of a
        // rail's share, an eighth is for completions, and the rest for buffers. More rails than
        // devices mean more endpoints than one, whose rails must fit in that other half.
        let parts = if device.open_devices() > devices { 8 * devices } else { 2 * devices };
        let share = device.memlock_limit().map_or(u64::MAX, |limit| limit / parts as u64);
        let most = |bytes: u64, each: u64| u32::try_from(bytes / each).unwrap_or(u32::MAX);
        let buffers = most(share / 8 * 7, frame as u64).max(FEWEST_BUFFERS);
        let wanted = if limits.shared_depth > 0 { COMPLETIONS.0 } else { COMPLETIONS.1 };
        let completions = most(share / 8, COMPLETION_BYTES).clamp(256, wanted);
        let completions = ((1 << completions.ilog2()) - 1).min(limits.completion_depth);
        let receives = (8 * window - 1).min(buffers / 3 * 2).min(completions / 2);
        let window_in = |buffers: u32| buffers.saturating_sub(UNREAD_UPDATES).clamp(1, window);

        let mut sizes = Self {
            frame,
            receive_buffers: 0,
            receive_depth: 0,
            spare_receives: 0,
            send_buffers: SEND_BUFFERS.max(2 * window).min(buffers / 3),
            window,
            favoured: u32::MAX,
            // Where locked memory is short already, wide windows would cost later peers their links.
            tiers: if receives == buffers / 3 * 2 { 2 } else { 16 },
            completions,
            send_queue: SendCapacity { depth: 0, entries: 1, inline: INLINE as u32 },
            bandwidth,
        };
        if let shared = receives.min(limits.shared_depth)
            && shared > UNREAD_UPDATES
        {
            sizes.receive_buffers = shared;
            // On Byway's own engine a deep queue costs nothing until it is used, and pins nothing.
            sizes.receive_depth = port.engine.map_or(shared, |_| limits.shared_depth);
            sizes.window = window_in(shared / 2);
            sizes.spare_receives = shared % (sizes.window + UNREAD_UPDATES);
        } else if let own = receives.min(limits.queue_depth)
            && own > UNREAD_UPDATES
        {
            sizes.spare_receives = OWN_SPARE.min(own / 8);
            sizes.window = window_in(own - sizes.spare_receives);
            sizes.favoured = receives / sizes.own_receives(Link(0));
        } else {
            return Err(unusable("it has no receive queue of a useful size".into()));
        }
        let of_software = port.engine.map_or(0, |_| ENGINE_SEND_DEPTH);
        let depth = bandwidth.map_or(of_software, |_| sizes.window.next_power_of_two() - 1);
        sizes.send_queue.depth = depth.max(SOFTWARE_SEND_DEPTH).min(limits.queue_depth);
        Ok(sizes)
    }

    pub(super) fn shares_receives(&self) -> bool {
        self.receive_depth > 0
    }

    /// The credits that a link is granted. Where each link pins buffers for its own window, only the
    /// first few get all of it, and the many get little.
    pub(super) fn window(&self, link: Link) -> u32 {
        match link.0 / self.favoured {
            0 => self.window,
            tier if tier < self.tiers => self.window.min(NARROWEST_WINDOW.max(self.window / 4)),
            _ => self.window.min(NARROWEST_WINDOW),
        }
    }

    /// The buffers of a link's own receive queue.
    pub(super) fn own_receives(&self, link: Link) -> u32 {
        self.window(link) + UNREAD_UPDATES + self.spare_receives
    }

    /// Whether reads need a second queue pair to fill the link.
    pub(super) fn wants_reader(&self) -> bool {
        self.bandwidth.is_some_and(|bandwidth| bandwidth > READ_LIMIT)
    }

    pub(super) fn attributes<P: Provider>(&self, device: &Device<P>) -> Attributes {
        let eager_limit = self.frame - frame::size(MAX_HEADER, 0);
        let max_message = device.port().max_message as usize;
        let max_transfer = match device.port().engine {
            Some(_) => ENGINE_MAX_TRANSFER,
            None => bytes_in(TRANSFER_TIME, self.bandwidth).next_power_of_two(),
        };
        let is_fast = self.bandwidth.is_some_and(|bandwidth| bandwidth >= FAST);
        let threshold = if is_fast { RENDEZVOUS_THRESHOLDS.0 } else { RENDEZVOUS_THRESHOLDS.1 };
        Attributes {
            kind: "verbs",
            name: format!("verbs:{}", device.name()),
            eager_limit,
            max_fragment: eager_limit,
            rendezvous_threshold: threshold.min(max_message),
            latency: Duration::from_micros(1),
            bandwidth: self.bandwidth.unwrap_or(NOMINAL_BANDWIDTH),
            exclusivity: 150,
            is_network: true,
            shares_memory: false,
            endurance: device.port().endurance(),
            rdma: Some(Rdma {
                segment_len: VerbsSegment::LEN,
                max_transfer: max_transfer.max(SHORTEST_MAX_TRANSFER).min(max_message),
                unregistered_limit: eager_limit,
                break_even: if is_fast { BREAK_EVEN } else { 0 },
                put: true,
                get: true,
                atomics: device.limits().atomics != Atomics::None,
                map: false,
                cpu_driven: false,
            }),
        }
    }
}
