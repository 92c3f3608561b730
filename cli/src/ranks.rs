//! What `bench` and `check` share: choosing transports, and becoming a job.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use byway::{Config, Endpoint, Job, Transport};

use crate::run::Launch;

/// What [`main`](crate::main) was given.
static INVOCATION: OnceLock<(Option<Vec<OsString>>, Vec<OsString>)> = OnceLock::new();

/// Says how to run this same command again.
pub fn note_invocation(program: Option<Vec<OsString>>, arguments: Vec<OsString>) {
    INVOCATION.get_or_init(|| (program, arguments));
}

#[derive(clap::Args)]
pub struct Transports {
    /// Transports, such as `sm`, `tcp:eth0` or `verbs:mlx5_0,verbs:mlx5_1` [default: BYWAY_BTL]
    #[arg(long, value_name = "LIST", value_parser = Transport::parse_list)]
    // Spelt out, so that clap takes the list as one value.
    btl: Option<std::vec::Vec<Transport>>,
}

impl Transports {
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        if let Some(transports) = &self.btl {
            config.transports.clone_from(transports);
        }
        Ok(config)
    }
}

/// Does `work` as a rank of the job that this process was launched in. Outside a job, it runs this
/// same command as `size` local ranks.
pub fn as_rank(
    config: &Config,
    size: u32,
    work: impl FnOnce(Job) -> Result<ExitCode>,
) -> Result<ExitCode> {
    if Job::is_launched() {
        return work(Job::join_with(config)?);
    }
    // One complaint about a missing device is clearer than one from each rank.
    let mut trial = config.clone();
    trial.log = None;
    Endpoint::open(&trial)?;
    let (program, arguments) = INVOCATION.get().cloned().unwrap_or_default();
    let executable = || std::env::current_exe().map(|path| vec![path.into()]);
    let program = program.map_or_else(executable, Ok).context("cannot find this program")?;
    Launch::new(size, [program, arguments].concat()).run()
}
