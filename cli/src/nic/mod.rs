//! `byway nic`: hands a NIC to VFIO and back, and drives it raw.

mod forward;
mod ledger;
mod list;
mod pattern;
mod pktgen;
mod report;
mod session;

use std::io::{Write, stdout};
use std::process::ExitCode;

use byway_driver::host::{Bind, Nic};

use crate::output::complain;

/// The subcommands of `byway nic`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the PCI NICs, and for each that Byway cannot drive, the reason and the remedy
    List(list::Options),
    /// Take a NIC from the kernel and hand it to vfio-pci
    Bind {
        /// Its PCI address or interface
        nic: String,
        /// Take it even if it has an address or a route
        #[arg(long)]
        force: bool,
        /// Let this user drive it: a name or an id
        #[arg(long, value_parser = user_id)]
        user: Option<u32>,
    },
    /// Give a NIC back to the kernel's own driver
    Unbind {
        /// Its PCI address, or the interface that it had
        nic: String,
    },
    /// Send numbered frames to a forwarder, and verify every byte that comes back
    Pktgen(pktgen::Options),
    /// Send frames back to where they came from
    Forward(forward::Options),
}

pub fn main(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::List(options) => list::main(options)?,
        Command::Bind { nic, force, user } => {
            let mut terms = Bind::default();
            (terms.force, terms.user) = (force, user);
            let nic = Nic::find(&nic)?.bind(terms)?;
            show_driver(&nic)?;
            // Not a failure: the NICs of a shared group can only be bound one at a time.
            if let Err(obstacle) = nic.check() {
                complain(format_args!("warning: {obstacle}"));
            }
        }
        Command::Unbind { nic } => show_driver(&Nic::find(&nic)?.unbind()?)?,
        Command::Pktgen(options) => pktgen::main(options)?,
        Command::Forward(options) => forward::main(options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn show_driver(nic: &Nic) -> std::io::Result<()> {
    let state = match (&nic.driver, nic.interfaces.join(", ")) {
        (None, _) => "has no driver; load the kernel's with modprobe".into(),
        (Some(driver), names) if names.is_empty() => format!("is bound to {driver}"),
        (Some(driver), names) => format!("is bound to {driver}, as {names}"),
    };
    writeln!(stdout(), "{} {state}", nic.address)
}

fn user_id(text: &str) -> Result<u32, &'static str> {
    // To chown, the highest id means "no change".
    let id = || text.parse().ok().filter(|&id| id != u32::MAX);
    uzers::get_user_by_name(text).map(|user| user.uid()).or_else(id).ok_or("there is no such user")
}
