//! `byway nic list`: the PCI NICs, and what stands between each and Byway's drivers.

use std::io::{self, Write, stdout};

use byway_driver::host::{self, Nic};
use byway_driver::{Error, Model};
use serde::{Serialize, Serializer};

/// The options of `byway nic list`.
#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    address: String,
    id: String,
    model: Option<Model>,
    interfaces: Vec<String>,
    driver: Option<String>,
    iommu_group: Option<u32>,
    usable: bool,
    #[serde(rename = "problem")]
    obstacle: Option<Obstacle>,
}

struct Obstacle {
    reason: String,
    remedy: String,
}

impl Serialize for Obstacle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}; {}", self.reason, self.remedy))
    }
}

impl Row {
    fn of(nic: Nic) -> Result<Self, Error> {
        let obstacle = match nic.check() {
            Ok(()) => None,
            Err(Error::Unusable { cause, remedy, .. }) => Some(Obstacle { reason: cause, remedy }),
            Err(other) => return Err(other),
        };
        Ok(Self {
            address: nic.address.to_string(),
            id: format!("{:04x}:{:04x}", nic.ids.0, nic.ids.1),
            model: nic.model().ok(),
            interfaces: nic.interfaces,
            driver: nic.driver,
            iommu_group: nic.iommu_group,
            usable: obstacle.is_none(),
            obstacle,
        })
    }
}

/// Prints the list. What cannot be driven is a finding, and not a failure.
pub fn main(options: Options) -> anyhow::Result<()> {
    let rows = host::nics()?.into_iter().map(Row::of).collect::<Result<Vec<_>, _>>()?;
    if options.json {
        writeln!(stdout(), "{}", serde_json::to_string_pretty(&rows)?)?;
    } else if rows.is_empty() {
        writeln!(stdout(), "This host has no PCI NIC. Any interface can be used as xdp/NAME.")?;
    } else {
        table(&rows)?;
    }
    Ok(())
}

fn table(rows: &[Row]) -> io::Result<()> {
    line(["address", "id", "interface", "driver", "group", "usable"])?;
    for row in rows {
        let interfaces = row.interfaces.join(",");
        let driver = row.driver.as_deref().unwrap_or_default();
        let group = row.iommu_group.map(|group| group.to_string()).unwrap_or_default();
        let usable = if row.usable { "yes" } else { "no" };
        line([&row.address, &row.id, &interfaces, driver, &group, usable])?;
        if let Some(Obstacle { reason, remedy }) = &row.obstacle {
            writeln!(stdout(), "    reason: {reason}\n    remedy: {remedy}")?;
        }
    }
    Ok(())
}

fn line(cells: [&str; 6]) -> io::Result<()> {
    let [address, id, interface, driver, group, usable] =
        cells.map(|cell| if cell.is_empty() { "-" } else { cell });
    writeln!(stdout(), "{address:<13} {id:<10} {interface:<16} {driver:<12} {group:<6} {usable}")
}
