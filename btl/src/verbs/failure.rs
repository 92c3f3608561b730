//! Failures: of a request, a queue pair, a port or the device.
//!
//! A failure stops its queue pair at once, and is reported once, with its first cause, after all
//! that the link had received. The link keeps its buffers and slots until it is disconnected.

use std::fmt::Display;
use std::mem;
use std::time::Instant;

use byway_verbs::{Completion, Event, Provider, Refusal, Status};

use super::Verbs;
use super::connection::{Connection, PROBE_PATIENCE, State};
use crate::{Error, Link, Sink};

impl From<byway_verbs::Error> for Error {
    fn from(error: byway_verbs::Error) -> Self {
        Self::Device(error.into())
    }
}

impl<P: Provider> Verbs<P> {
    /// An error that names the device.
    #[cold]
    pub(super) fn fault(&self, what: impl Display) -> Error {
        Error::Device(format!("{}: {what}", self.device().name()).into())
    }

    pub(super) fn unreachable(&self, why: impl Display) -> Error {
        Error::Unreachable(format!("{} does not reach the peer: {why}", self.device().name()))
    }

    /// Refuses a device that has failed for good.
    pub(super) fn check_device(&self) -> Result<(), Error> {
        self.fatal.as_deref().map_or(Ok(()), |cause| Err(Error::Device(cause.into())))
    }

    #[cold]
    pub(super) fn fail(&mut self, link: Link, error: Error) {
        let connection = &mut self.links[link.0 as usize];
        match connection.state {
            State::Failing | State::Down => return,
            // The caller hears of it from `connect`.
            State::Offered(_) => connection.state = State::Down,
            State::Unproven | State::Probing | State::Up => {
                connection.state = State::Failing;
                self.probes.retain(|&(probed, _)| probed != link);
                self.failures.push((link, error));
                self.alarm.raise();
            }
        }
        connection.abort();
    }

    #[cold]
    pub(super) fn fail_post(&mut self, link: Link, refusal: Refusal) {
        self.fail(link, self.fault(format_args!("cannot post a work request: {refusal}")));
    }

    #[cold]
    pub(super) fn fail_request(&mut self, link: Link, completion: &Completion) {
        if self.links[link.0 as usize].state == State::Failing {
            return;
        }
        let (qp, status, code) = (completion.qp(), completion.status(), completion.vendor_error());
        if status == Status::Flushed {
            // This is only an effect, and an event may have the cause.
            self.read_events();
        }
        let error = self.fault(format_args!("queue pair {qp}: {status}, vendor code {code:#x}"));
        self.fail(link, error);
    }

    fn fail_links(&mut self, cause: &str, is_spared: fn(&Connection<P>) -> bool) {
        let failing = self.links.iter().filter(|(_, connection)| !is_spared(connection));
        let links: Vec<_> = failing.map(|(link, _)| Link(link as u32)).collect();
        for link in links {
            self.fail(link, Error::Device(cause.into()));
        }
    }

    /// Fails every link, and every later offer.
    #[cold]
    pub(super) fn fail_device(&mut self, error: Error) {
        if self.fatal.is_none() {
            tracing::error!(%error, "giving up an RDMA device");
            let cause = error.to_string();
            self.fail_links(&cause, |_| false);
            self.fatal = Some(cause);
            self.ignore_device();
        }
    }

    #[cold]
    pub(super) fn read_events(&mut self) {
        loop {
            match self.device().next_event() {
                Ok(Some(event)) => self.handle_event(event),
                Ok(None) => return,
                Err(error) => return self.fail_device(error.into()),
            }
        }
    }

    fn handle_event(&mut self, event: Event) {
        let port = self.device().port().number;
        let explain = |cause| self.fault(format_args!("{event} (likely cause: {cause})"));
        let (qp, cause) = match event {
            Event::QueuePairFailed(qp) => (qp, Status::Fatal.likely_cause()),
            Event::AccessViolation(qp) => (qp, Status::RemoteAccess.likely_cause()),
            Event::InvalidRequest(qp) => (qp, Status::RemoteInvalidRequest.likely_cause()),
            Event::LastReceiveTaken(qp) => {
                if let Some(link) = self.numbers.links.get(&qp) {
                    self.links[link.0 as usize].is_drained = true;
                }
                return;
            }
            Event::PortDown(down) if down == port => {
                let error = explain("a cable, a switch or the network interface is down");
                return self.fail_links(&error.to_string(), |link| link.outlasts_port);
            }
            Event::AddressChanged(changed) if changed == port => return self.doubts_address = true,
            Event::CompletionQueueOverrun
            | Event::SharedReceiveQueueFailed
            | Event::DeviceFailed => {
                return self.fail_device(explain(Status::Fatal.likely_cause()));
            }
            _ => return tracing::debug!(device = self.device().name(), %event, "an RDMA event"),
        };
        if let Some(&link) = self.numbers.links.get(&qp) {
            self.fail(link, explain(cause));
        }
    }

    #[cold]
    pub(super) fn expire_probes(&mut self, now: Instant) {
        while let Some(&(link, deadline)) = self.probes.first()
            && deadline <= now
        {
            self.probes.remove(0);
            let cause = Status::RetryExceeded.likely_cause();
            let why = format_args!("no answer in {PROBE_PATIENCE:?} (likely cause: {cause})");
            self.fail(link, self.unreachable(why));
        }
    }

    #[cold]
    pub(super) fn report_failures(&mut self, sink: &mut impl Sink) {
        // A link that fails from here on may receive after the drain, so it waits for the next.
        let failures = mem::take(&mut self.failures);
        self.drain_completions();
        self.handle_backlog(sink);
        for (link, error) in failures {
            let connection = &mut self.links[link.0 as usize];
            connection.state = State::Down;
            sink.link_down(connection.peer, link, error);
        }
    }
}
