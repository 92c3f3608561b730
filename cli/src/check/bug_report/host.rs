//! A host as one process sees it: its kernel and CPU, and all that `byway info` finds.

use std::fs;

use byway::{Config, Rank};
use rustix::system::uname;

/// The lines of `/proc/cpuinfo` that name a processor, on x86, Arm and POWER.
const MODEL_KEYS: [&str; 4] = ["model name", "CPU implementer", "CPU part", "cpu"];

/// Names this process, and its rank if it has one.
pub fn title(rank: Option<Rank>) -> String {
    let who = rank.map_or("No rank".into(), |rank| format!("Rank {rank}"));
    format!("{who}: process {} on {}", std::process::id(), uname().nodename().to_string_lossy())
}

pub fn describe(config: &Config) -> String {
    let system = uname();
    let [name, release, version, machine] =
        [system.sysname(), system.release(), system.version(), system.machine()]
            .map(|it| it.to_string_lossy());
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let [cpus, nodes] = ["cpu", "node"].map(|kind| {
        let list = fs::read_to_string(format!("/sys/devices/system/{kind}/online"));
        list.map_or("unknown".into(), |list| list.trim().to_owned())
    });
    format!(
        "Kernel: {name} {release} {version}\nCPU: {machine}, {}; CPUs {cpus}; NUMA nodes {nodes}\n\n{}",
        model(&cpuinfo),
        crate::info::survey(config)
    )
}

fn model(cpuinfo: &str) -> String {
    let fields = || cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let value = |key: &str| fields().find(|it| it.0.trim() == key).map(|it| it.1.trim());
    let values = Vec::from_iter(MODEL_KEYS.into_iter().filter_map(value));
    if values.is_empty() { "an unknown model".into() } else { values.join(" ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_processor_is_named_on_x86_and_on_arm() {
        assert_eq!(model("cpu family\t: 6\nmodel name\t: Xeon\n\nmodel name\t: Other\n"), "Xeon");
        assert_eq!(model("CPU implementer\t: 0x41\nCPU part\t: 0xd4f\n"), "0x41 0xd4f");
        assert_eq!(model(""), "an unknown model");
    }
}
