//! `byway info`: what this host offers, what the settings make of it, and how to mend the rest.
//!
//! A transport is called usable only after it has been opened or tried. The findings are one
//! [`Report`], whose fields are the JSON and which `text` lays out for people.

mod gpu;
mod host;
mod provider;
#[cfg_attr(not(feature = "ibv"), allow(dead_code))]
mod rdma;
mod text;

use std::fmt::Display;
use std::process::ExitCode;

use byway::{Config, Endpoint, Listen, StartError};
use byway_btl::sm::Sm;
use byway_btl::tcp::{self, Tcp};
use serde::Serialize;

/// The options of `byway info`.
#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the shell command that puts the ranks of srun or mpiexec on Byway's MPI library
    #[arg(long, conflicts_with_all = ["json", "mpi"])]
    libmpi: bool,
    /// Print the shell commands that put Open MPI and MPICH on Byway's libfabric provider
    #[arg(long, conflicts_with = "json")]
    mpi: bool,
}

/// Prints the report. What cannot be used is a finding, and not a failure.
pub fn main(options: Options) -> anyhow::Result<ExitCode> {
    let config = Config::from_env()?;
    let output = match options {
        Options { mpi: true, .. } => provider::settings()?,
        Options { libmpi: true, .. } => crate::libmpi::shell_line()?,
        Options { json: true, .. } => {
            serde_json::to_string_pretty(&Report::survey(&config))? + "\n"
        }
        _ => survey(&config),
    };
    crate::output::print(output.as_bytes())
}

/// All that the command prints by default.
pub fn survey(config: &Config) -> String {
    Report::survey(config).to_string()
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    endpoint: Trial,
    btls: Vec<Btl>,
    interfaces: Vec<Interface>,
    devices: Vec<rdma::Device>,
    gpu_driver: Verdict,
    gpus: Vec<gpu::Gpu>,
    memlock: host::Memlock,
    single_copy: Verdict,
    settings: Vec<Setting>,
}

/// Whether something can be used.
#[derive(Clone, Serialize)]
struct Verdict {
    usable: bool,
    /// Why not, and the remedy.
    problem: Option<String>,
}

/// What came of opening an endpoint with the settings in force.
#[derive(Serialize)]
struct Trial {
    #[serde(flatten)]
    verdict: Verdict,
    transports: Vec<String>,
}

#[derive(Serialize)]
struct Btl {
    name: &'static str,
    #[serde(flatten)]
    verdict: Verdict,
}

/// A network interface that `tcp:NAME` can name.
#[derive(Serialize)]
struct Interface {
    name: String,
    addresses: Vec<String>,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    /// Nothing if the choice is left to Byway.
    value: Option<String>,
    #[serde(rename = "default")]
    is_default: bool,
}

impl Report {
    fn survey(config: &Config) -> Self {
        let (verbs, devices) = rdma::survey(&config.verbs);
        let endpoint = Trial::run(config);
        // Byway's own engine needs no device.
        let is_on_verbs = endpoint.transports.iter().any(|rail| rail.starts_with("verbs"));
        let btls = [
            ("self", Verdict::USABLE),
            // SAFETY: it makes no card.
            ("sm", Verdict::of(&unsafe { Sm::open(config.sm_slots) })),
            ("tcp", Verdict::of(&Tcp::open(None))),
            ("verbs", if is_on_verbs { Verdict::USABLE } else { verbs }),
        ];
        let (gpu_driver, gpus) = gpu::survey(&endpoint.transports, &devices);
        Self {
            version: env!("CARGO_PKG_VERSION"),
            endpoint,
            btls: btls.map(|(name, verdict)| Btl { name, verdict }).into(),
            // In a sandbox that hides them, plain `tcp` still works and none can be named.
            interfaces: tcp::interfaces().into_iter().flatten().map(Interface::from).collect(),
            devices,
            gpu_driver,
            gpus,
            memlock: host::Memlock::query(),
            single_copy: host::single_copy(),
            settings: Setting::all(config),
        }
    }
}

impl Verdict {
    const USABLE: Self = Self { usable: true, problem: None };

    fn unusable(problem: impl Display) -> Self {
        Self { usable: false, problem: Some(problem.to_string()) }
    }

    fn of<T>(outcome: &Result<T, impl Display>) -> Self {
        outcome.as_ref().map_or_else(Self::unusable, |_| Self::USABLE)
    }
}

impl Trial {
    fn run(config: &Config) -> Self {
        let mut config = config.clone();
        // The port may belong to the very service that the user is looking into.
        config.listen = Listen::Host;
        let rails: Result<_, StartError> = Endpoint::open(&config)
            .map(|endpoint| endpoint.counters().rails.into_iter().map(|rail| rail.name).collect());
        Self { verdict: Verdict::of(&rails), transports: rails.unwrap_or_default() }
    }
}

impl From<tcp::Interface> for Interface {
    fn from(tcp::Interface { name, addresses }: tcp::Interface) -> Self {
        Self { name, addresses: addresses.iter().map(ToString::to_string).collect() }
    }
}

impl Setting {
    fn all(config: &Config) -> Vec<Self> {
        let defaults = Config::default();
        let pairs = config.variables().zip(defaults.variables());
        pairs
            .map(|((name, value), (_, default))| Self { name, is_default: value == default, value })
            .collect()
    }
}
