//! The command line. Whatever is wrong with it is reported here, with exit status 2.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum, value_parser};

use crate::topology::{MAX_NODES, MAX_RAILS, Node, Topology};

/// Boots QEMU guests linked by soft-RoCE or by NICs on VFIO, and runs COMMAND in each, as one rank of a job.
#[derive(Parser)]
#[command(name = "testbed/run", bin_name = "testbed/run")]
pub struct Options {
    /// How many guests to boot [default: 2, or one per command if that is more]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_NODES.into()))]
    nodes: Option<u8>,

    /// What carries data between the guests
    #[arg(long, default_value = "rxe")]
    pub net: Net,

    /// Data links per guest
    #[arg(long, value_name = "R", default_value = "1")]
    #[arg(value_parser = value_parser!(u8).range(1..=MAX_RAILS.into()))]
    rails: u8,

    /// Put a guest's data NICs on one card, so that they share an IOMMU group
    #[arg(long)]
    one_card: bool,

    /// Drop this share of the frames on the data links
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = probability)]
    pub loss: f64,

    /// Decides which frames are dropped
    #[arg(long, value_name = "S", default_value = "0")]
    pub seed: u64,

    /// Capture node 0's data links, in both directions
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,

    /// Time limit for the command, counted from when every guest is up
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    pub timeout: Duration,

    /// How long the other nodes may go on after one has failed
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    pub grace: Duration,

    /// Set a variable in every guest; overrides the testbed's own
    #[arg(long, value_name = "NAME=VALUE")]
    #[arg(value_parser = OsStringValueParser::new().try_map(assignment))]
    pub env: Vec<(String, OsString)>,

    /// A folder that guests may write, at the same path as on the host; created if missing
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Virtual CPUs per guest
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u8).range(1..))]
    pub cpus: u8,

    /// Let the virtual CPUs have only the host's idle time, so that polling delays no frame
    #[arg(long)]
    pub idle_cpus: bool,

    /// Memory per guest
    #[arg(long, value_name = "MIB", default_value = "1024")]
    #[arg(value_parser = value_parser!(u32).range(256..))]
    pub memory: u32,

    /// Split COMMAND at each WORD into one command per node; the last also runs on any nodes left
    #[arg(long, value_name = "WORD")]
    split: Option<OsString>,

    /// The program and its arguments, which no shell interprets
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// The kinds of device on the data links.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Net {
    /// Linux's soft-RoCE
    Rxe,
    /// virtio-net, bound to vfio-pci
    Virtio,
    /// Intel's 82574L, bound to vfio-pci
    E1000e,
    /// Soft-RoCE on node 0, and virtio-net bound to vfio-pci on the others
    Mixed,
}

impl Net {
    pub fn device_of(self, node: Node) -> Device {
        match self {
            Self::Rxe => Device::Rxe,
            Self::Mixed if node == Node::ROOT => Device::Rxe,
            Self::Virtio | Self::Mixed => Device::Virtio,
            Self::E1000e => Device::E1000e,
        }
    }
}

/// The kind of device on one guest's data links.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Rxe,
    Virtio,
    E1000e,
}

impl Device {
    /// Whether the guest has an IOMMU, and hands its data NICs to user space.
    pub fn uses_vfio(self) -> bool {
        self != Self::Rxe
    }
}

impl Options {
    /// Parses this process's arguments, or exits with a usage message.
    pub fn from_command_line() -> Self {
        let options = Self::parse();
        if let Err(message) = options.check_commands() {
            Self::command().error(ErrorKind::ValueValidation, message).exit();
        }
        options
    }

    pub fn topology(&self) -> Topology {
        let wanted = self.commands().count().clamp(2, MAX_NODES.into()) as u8;
        Topology { nodes: self.nodes.unwrap_or(wanted), rails: self.rails, one_card: self.one_card }
    }

    /// The program and arguments that `node` runs.
    pub fn command_of(&self, node: Node) -> &[OsString] {
        self.commands().take(node.index() + 1).last().unwrap_or_default()
    }

    fn commands(&self) -> impl Iterator<Item = &[OsString]> {
        self.command.split(|word| Some(word) == self.split.as_ref())
    }

    fn check_commands(&self) -> Result<(), String> {
        let (commands, nodes) = (self.commands().count(), self.topology().nodes);
        if self.commands().any(<[_]>::is_empty) {
            Err("--split leaves an empty command; put its WORD only between commands".into())
        } else if commands > nodes.into() {
            Err(format!("--split gives {commands} commands, but the number of nodes is {nodes}"))
        } else {
            Ok(())
        }
    }
}

fn probability(percent: &str) -> Result<f64, &'static str> {
    match percent.parse() {
        Ok(percent @ 0.0..=100.0) => Ok(percent / 100.0),
        _ => Err("expected a number from 0 to 100"),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    // The upper bound keeps deadlines within what an `Instant` can hold.
    match text.parse() {
        Ok(seconds @ 0.001..=1e9) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a positive number of seconds, at most 1e9"),
    }
}

fn assignment(text: OsString) -> Result<(String, OsString), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let (Some(name), Some(value)) = (parts.next(), parts.next()) else {
        return Err("expected NAME=VALUE");
    };
    let is_identifier = name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_identifier {
        return Err("NAME takes letters, digits and underscores, and cannot start with a digit");
    }
    Ok((String::from_utf8_lossy(name).into(), OsStr::from_bytes(value).into()))
}
