//! Moving datagrams between an engine and UDP sockets, whose headers the kernel writes.

use byway_driver::Result;
use byway_driver::udp::{Datagram, Route, Udp};

use super::Arrivals;
use crate::roce::engine::{Engine, Outlet, Path, Time};
use crate::roce::wire::Flow;

/// The most packets that one call sends, so that a long response does not keep out what arrives.
/// Whole trains of the largest packets add up to it.
const MAX_FLUSH: usize = 240;
/// So many packets at once are a stream, whose last can wait for one more system call.
const STREAM: usize = 16;

/// Takes one datagram or train. Asking for another would delay the answer to a lone message.
#[inline]
pub fn receive(udp: &mut Udp, engine: &mut Engine, clock: impl Fn() -> Time) -> Result<Arrivals> {
    let (local, mut now) = (udp.local(), None);
    udp.receive(|Datagram { from, traffic_class, bytes }| {
        if let Some(flow) = Flow::new(from, local, traffic_class) {
            engine.receive_datagram(*now.get_or_insert_with(&clock), &flow, bytes);
        }
    })?;
    Ok(now.map_or(Arrivals::None, Arrivals::Some))
}

#[inline]
pub fn flush(udp: &mut Udp, engine: &mut Engine, now: Time) -> Result<()> {
    if engine.has_output() || udp.is_blocked() {
        let mut trains = Trains { udp, room: MAX_FLUSH };
        loop {
            let room = trains.room();
            engine.transmit(now, &mut trains);
            // In a stream, a request or an ACK that is waiting lets the last train be filled.
            let is_streaming = trains.room() > 0 && room - trains.room() >= STREAM;
            if !is_streaming || matches!(receive(trains.udp, engine, || now)?, Arrivals::None) {
                break;
            }
        }
        udp.flush();
    }
    Ok(())
}

struct Trains<'a> {
    udp: &'a mut Udp,
    room: usize,
}

impl Outlet for Trains<'_> {
    fn room(&self) -> usize {
        if self.udp.is_blocked() { 0 } else { self.room }
    }

    #[inline]
    fn packet(&mut self, path: &Path, len: usize) -> &mut [u8] {
        let flow = path.envelope.flow();
        let (from, to, traffic_class) =
            (flow.source_port(), flow.destination(), flow.traffic_class);
        self.room -= 1;
        // The datagrams of a train have one IPv4 id after another, and not the 0 of their ICRCs.
        self.udp.push(Route { from, to, traffic_class, may_segment: path.ignores_ids }, len)
    }
}
