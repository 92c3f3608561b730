//! The report's file, and its layout: the result, each rank, and then each host.

use std::fmt::Write as _;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::output::Usage;

/// What one process has to say.
#[derive(Default, Serialize, Deserialize)]
pub struct Part {
    pub title: String,
    /// Its host as it sees it, with the settings in force.
    pub host: String,
    /// Its rails, what they do for each peer, and its counters.
    pub findings: String,
    pub error: Option<String>,
}

pub struct Document {
    file: File,
    path: PathBuf,
}

fn refusal(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    Usage(format!("cannot write the report to {}: {cause}", path.display())).into()
}

impl Document {
    pub fn create(path: &Path) -> Result<Self> {
        if fs::metadata(path).is_ok_and(|it| !it.is_file()) {
            return Err(refusal(path, "it is not a regular file"));
        }
        let file = File::options().write(true).create(true).truncate(false).open(path);
        Ok(Self { file: file.map_err(|error| refusal(path, error))?, path: path.into() })
    }

    /// Replaces what the file holds.
    pub fn write(&self, result: &str, parts: &[Part]) -> Result<()> {
        self.replace(&lay_out(result, parts)?).map_err(|error| refusal(&self.path, error))
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        // Ranks that cannot join may all write at once. Not every file system has locks.
        let _ = self.file.lock();
        let written = self.file.write_all_at(text.as_bytes(), 0);
        let cut = written.and_then(|()| self.file.set_len(text.len() as u64));
        let _ = self.file.unlock();
        cut
    }
}

fn lay_out(result: &str, parts: &[Part]) -> Result<String, std::fmt::Error> {
    let version = env!("CARGO_PKG_VERSION");
    let mut text = format!("Report of `byway check`, from Byway {version}\n\n== Result\n\n");
    writeln!(text, "{}", result.trim_end())?;
    let mut hosts: Vec<&str> = Vec::new();
    for Part { title, host, findings, error } in parts {
        write!(text, "\n== {title}")?;
        if !host.is_empty() {
            if !hosts.contains(&&**host) {
                hosts.push(host);
            }
            write!(text, " (survey {})", hosts.iter().take_while(|it| *it != host).count() + 1)?;
        }
        writeln!(text, "\n")?;
        error.iter().try_for_each(|error| writeln!(text, "FAILED: {error}"))?;
        text += findings;
    }
    for (number, host) in (1..).zip(hosts) {
        write!(text, "\n== Survey {number}\n\n{host}")?;
    }
    Ok(text)
}
