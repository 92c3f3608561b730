//! A running guest: its QEMU process, and the threads that turn its streams into events.
//!
//! `guest/node.sh` is the other end of each stream.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::thread;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;

use crate::network::Cable;
use crate::qemu::{self, Machine};
use crate::topology::Node;

/// Events of one stream arrive in order; those of different streams do not.
pub enum Event {
    /// The links are up, and the guest waits for [`Guest::release`].
    Ready,
    /// The command ended with this status.
    Exited(u8),
    /// All of the command's stdout, or all of its stderr, has been passed on.
    Drained,
    /// The host's stdout or stderr refused the command's output.
    Unwritable(io::Error),
    /// A line from the guest's console or from QEMU.
    Console(String),
    /// QEMU has ended.
    Stopped,
}

/// Dropping a guest stops it.
pub struct Guest {
    pub node: Node,
    qemu: Child,
    control: UnixStream,
}

impl Guest {
    /// Starts the guest. It holds copies of `reports` until it has stopped and its streams are dry.
    pub fn boot(
        node: Node,
        machine: &Machine,
        initramfs: OwnedFd,
        cables: Vec<Cable>,
        marker: &str,
        reports: &Sender<(Node, Event)>,
    ) -> Result<Self> {
        let mut qemu = machine.qemu(node, initramfs)?;
        cables.into_iter().for_each(|cable| qemu.nic(cable));
        let control = qemu.port("control")?;

        let reporter = Reporter { node, reports: reports.clone() };
        reporter.follow(control.try_clone()?, read_control)?;
        reporter.follow(qemu.console()?, read_console)?;
        reporter.follow(qemu.port("stdout")?, relay(io::stdout(), marker.into()))?;
        reporter.follow(qemu.port("stderr")?, relay(io::stderr(), marker.into()))?;
        Ok(Self { node, qemu: qemu.spawn()?, control })
    }

    /// Leaves its virtual CPUs only the time that nothing else on the host wants.
    pub fn idle_cpus(&self) -> Result<()> {
        qemu::idle_cpus(&self.qemu)
            .with_context(|| format!("cannot lower the priority of {}'s CPUs", self.node))
    }

    /// Lets the command start.
    pub fn release(&self) {
        // This fails only if QEMU has ended, which `Event::Stopped` reports.
        let _ = (&self.control).write_all(b"go\n");
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // A guest has no disk, and its writes to the output folder are already with the host.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

#[derive(Clone)]
struct Reporter {
    node: Node,
    reports: Sender<(Node, Event)>,
}

impl Reporter {
    fn report(&self, event: Event) {
        // Nobody listens once the run has been given up.
        let _ = self.reports.send((self.node, event));
    }

    fn follow(
        &self,
        stream: UnixStream,
        reader: impl FnOnce(UnixStream, &Self) + Send + 'static,
    ) -> io::Result<()> {
        let reporter = self.clone();
        thread::Builder::new().spawn(move || reader(stream, &reporter)).map(drop)
    }
}

fn read_control(stream: UnixStream, reporter: &Reporter) {
    for line in lines(stream) {
        let line = String::from_utf8_lossy(&line);
        if line == "ready" {
            reporter.report(Event::Ready);
        } else if let Some(Ok(status)) = line.strip_prefix("exit ").map(str::parse) {
            reporter.report(Event::Exited(status));
        }
    }
}

fn read_console(stream: UnixStream, reporter: &Reporter) {
    for line in lines(stream) {
        reporter.report(Event::Console(String::from_utf8_lossy(&line).trim_end().into()));
    }
    reporter.report(Event::Stopped);
}

/// Copies a stream to `sink` as far as `marker`. One write a line keeps the nodes' lines apart.
fn relay(mut sink: impl Write, marker: String) -> impl FnOnce(UnixStream, &Reporter) {
    move |stream, reporter| {
        for line in lines(stream) {
            // Text before the marker is a last line that lacked its newline.
            let last = line.strip_suffix(marker.as_bytes());
            if last != Some(b"")
                && let Err(error) = sink.write_all(&[last.unwrap_or(&line), b"\n"].concat())
            {
                return reporter.report(Event::Unwritable(error));
            }
            if last.is_some() {
                return reporter.report(Event::Drained);
            }
        }
    }
}

/// A stream's lines, without their newlines. An error means that QEMU is gone, as the end does.
fn lines(stream: UnixStream) -> impl Iterator<Item = Vec<u8>> {
    BufReader::new(stream).split(b'\n').map_while(Result::ok)
}
