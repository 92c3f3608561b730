//! What each guest is to do, written as the files that the scripts in `guest/` read.
//!
//! The user's words reach a shell only through [`Script`], which quotes them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::initramfs::Entry;
use crate::options::Options;
use crate::program::{RDMA, search_path};
use crate::topology::{Link, Node, Slot};

/// Where rank 0 listens. Below the ephemeral range, so no outgoing connection can take it.
const ROOT_PORT: u16 = 7470;

pub struct Job<'a> {
    options: &'a Options,
    directory: PathBuf,
    out: Option<PathBuf>,
    rdma: PathBuf,
    key: String,
    marker: String,
}

impl<'a> Job<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        Ok(Self {
            options,
            directory: env::current_dir().context("cannot find the working directory")?,
            out: options.out.as_deref().map(create_folder).transpose()?,
            rdma: RDMA.locate()?,
            key: random_hex()?,
            marker: random_hex()?,
        })
    }

    /// The output folder's absolute path.
    pub fn out(&self) -> Option<&Path> {
        self.out.as_deref()
    }

    /// The text with which a guest ends the command's stdout and stderr.
    pub fn marker(&self) -> &str {
        &self.marker
    }

    pub fn files(&self, node: Node) -> Result<Vec<Entry>> {
        Ok(vec![
            ("testbed/settings".into(), self.settings(node)?.0),
            ("testbed/command".into(), self.command(node)?.0),
            ("testbed/links".into(), self.links(node).into()),
            ("testbed/hosts".into(), self.hosts().into()),
        ])
    }

    fn settings(&self, node: Node) -> Result<Script> {
        let mut script = Script::default();
        script.line("hostname=", [node.to_string()])?;
        script.line("directory=", [&self.directory])?;
        script.line("out=", &self.out)?;
        script.line("rdma=", [&self.rdma])?;
        script.line("marker=", [&self.marker])?;
        script.line("nics=", [self.nics(node)])?;
        Ok(script)
    }

    fn command(&self, node: Node) -> Result<Script> {
        let mut script = Script::default();
        script.line("cd ", [&self.directory])?;
        for (name, value) in self.environment(node).iter().chain(&self.options.env) {
            script.line(&format!("export {name}="), [value])?;
        }
        script.line("exec ", self.options.command_of(node))?;
        Ok(script)
    }

    fn environment(&self, node: Node) -> Vec<(String, OsString)> {
        let topology = self.options.topology();
        let root = Link::Management.address(Node::ROOT);
        let devices = topology.links().filter_map(|link| self.device(link, node));
        let btls: Vec<_> = devices.map(|device| format!("verbs:{device}")).collect();

        let mut variables = vec![
            ("BYWAY_RANK".into(), node.index().to_string().into()),
            ("BYWAY_SIZE".into(), topology.nodes.to_string().into()),
            ("BYWAY_ROOT".into(), format!("{root}:{ROOT_PORT}").into()),
            ("BYWAY_JOB_KEY".into(), self.key.clone().into()),
            ("BYWAY_BTL".into(), btls.join(",").into()),
            ("PATH".into(), search_path()),
            ("TMPDIR".into(), "/run/tmp".into()),
            ("MODPROBE_OPTIONS".into(), "-d /run/testbed/kernel".into()),
        ];
        // Not BYWAY_*: the library reports names of that form that it does not know.
        for link in topology.links() {
            let name = match link {
                Link::Management => "TESTBED_NODES".into(),
                Link::Rail(rail) => format!("TESTBED_RAIL{rail}"),
            };
            let addresses: Vec<_> = topology.nodes().map(|n| link.address(n).to_string()).collect();
            variables.push((name, addresses.join(" ").into()));
        }
        if self.options.net.device_of(node).uses_vfio() {
            variables.push(("TESTBED_NICS".into(), self.nics(node).into()));
        }
        variables.extend(self.out().map(|out| ("TESTBED_OUT".into(), out.into())));
        variables.extend(env::var_os("HOME").map(|home| ("HOME".into(), home)));
        variables
    }

    /// A line per link that the kernel keeps: interface, address, MTU, and the RDMA device if there is one.
    fn links(&self, node: Node) -> String {
        let line = |link: Link| {
            let (interface, mtu) = (link.interface(), link.mtu());
            let (address, prefix) = (link.address(node), link.prefix_length());
            let device = self.device(link, node).unwrap_or_default();
            format!("{interface} {address}/{prefix} {mtu} {device}\n")
        };
        let links = self.options.topology().links();
        links.filter(|&link| self.vfio_slot(link, node).is_none()).map(line).collect()
    }

    /// The PCI addresses of the NICs that are bound to vfio-pci, separated by spaces.
    fn nics(&self, node: Node) -> String {
        let slots = self.options.topology().links().filter_map(|link| self.vfio_slot(link, node));
        slots.map(|slot| slot.to_string()).collect::<Vec<_>>().join(" ")
    }

    fn hosts(&self) -> String {
        let line = |node| format!("{} {node}\n", Link::Management.address(node));
        let nodes: String = self.options.topology().nodes().map(line).collect();
        format!("127.0.0.1 localhost\n::1 localhost\n{nodes}")
    }

    /// The link's RDMA device, as `BYWAY_BTL` names it.
    fn device(&self, link: Link, node: Node) -> Option<String> {
        let Link::Rail(rail) = link else { return None };
        Some(match self.vfio_slot(link, node) {
            Some(slot) => format!("vfio/{slot}@{}/{}", link.address(node), link.prefix_length()),
            None => format!("rxe{rail}"),
        })
    }

    fn vfio_slot(&self, link: Link, node: Node) -> Option<Slot> {
        let Link::Rail(rail) = link else { return None };
        self.options.net.device_of(node).uses_vfio().then(|| self.options.topology().slot(rail))
    }
}

/// Shell source.
#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    /// Adds `code` as it is, followed by `words`, each quoted.
    fn line(&mut self, code: &str, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let words: Vec<_> = words.into_iter().collect();
        let quoted = shlex::bytes::try_join(words.iter().map(|word| word.as_ref().as_bytes()))?;
        self.0.extend([code.as_bytes(), &quoted, b"\n"].concat());
        Ok(())
    }
}

fn create_folder(path: &Path) -> Result<PathBuf> {
    fs::create_dir_all(path)
        .and_then(|()| fs::canonicalize(path))
        .with_context(|| format!("cannot create {}; give --out another folder", path.display()))
}

fn random_hex() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).context("cannot get random bytes")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
