//! The processes of a job: the ranks, and whatever they start.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self as sys, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Variables that would make a rank join the job that we were started in.
const OUTER_JOB: [&str; 5] =
    ["BYWAY_RANK", "BYWAY_SIZE", "BYWAY_ROOT", "BYWAY_JOB_KEY", "PMIX_RANK"];

/// This process's descendants. Dropping it kills them all.
pub struct Family {
    head: Pid,
    /// Children from before `exec`, such as a shell's process substitution. They are not ours.
    lodgers: Vec<Pid>,
    /// The limit on descriptors that we were given, and give to the ranks. We need one for each.
    descriptors: Rlimit,
}

impl Family {
    /// Makes this process the parent of every descendant whose own parent ends.
    pub fn found() -> Result<Self> {
        let head = sys::getpid();
        sys::set_child_subreaper(Some(head)).context("cannot adopt the ranks' children")?;
        let descriptors = sys::getrlimit(Resource::Nofile);
        // If this is refused, a job that is too large says so as it starts.
        let _ = sys::setrlimit(
            Resource::Nofile,
            Rlimit { current: descriptors.maximum, ..descriptors },
        );
        let mut family = Self { head, lodgers: Vec::new(), descriptors };
        family.lodgers = family.children();
        Ok(family)
    }

    /// Starts a rank, whose `socket` leads to the PMI server.
    pub fn start(
        &self,
        words: &[OsString],
        variables: &[(&str, OsString)],
        (rank, size, cpus): (u32, u32, Option<CpuSet>),
        socket: UnixStream,
    ) -> Result<Pid> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        OUTER_JOB.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(variables.iter().cloned());
        command.env("PMI_FD", socket.as_raw_fd().to_string());
        command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", size.to_string());
        command.env("MPI_LOCALRANKID", rank.to_string()).env("MPI_LOCALNRANKS", size.to_string());
        let (head, descriptors) = (self.head, self.descriptors);
        let prepare = move || {
            fcntl_setfd(&socket, FdFlags::empty())?;
            sys::setrlimit(Resource::Nofile, descriptors)?;
            // If this is refused, the rank only runs less evenly.
            let _ = cpus.map(|cpus| sched_setaffinity(None, &cpus));
            // The only way to take the ranks with us if we are killed outright.
            sys::set_parent_process_death_signal(Some(Signal::KILL))?;
            if sys::getppid() == Some(head) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
        };
        // SAFETY: between fork and exec, `prepare` makes only system calls, and does not allocate.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        Ok(Pid::from_child(&child.with_context(|| format!("cannot start {:?}", words[0]))?))
    }

    /// Signals a child that has not been reaped, so that its id is still its own.
    pub fn signal(&self, child: Pid, signal: Signal) {
        if let Err(errno) = sys::kill_process(child, signal) {
            crate::output::complain(format_args!("cannot signal process {child}: {errno}"));
        }
    }

    /// A child that has ended, and how if it failed.
    pub fn reap(&self) -> Option<(Pid, Option<String>)> {
        let (pid, status) = sys::wait(WaitOptions::NOHANG).ok()??;
        Some((pid, failure(status)))
    }

    /// Waits for a child that has been sent SIGKILL, and says how it failed if it did so by itself.
    pub fn failure_before_kill(&self, child: Pid) -> Option<String> {
        let (_, status) = sys::waitpid(Some(child), WaitOptions::empty()).ok()??;
        failure(status).filter(|_| status.terminating_signal() != Some(Signal::KILL.as_raw()))
    }

    fn children(&self) -> Vec<Pid> {
        let parent_of = |pid: Pid| {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
            Pid::from_raw(parent.trim().parse().ok()?)
        };
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
        pids.filter(|&pid| parent_of(pid) == Some(self.head) && !self.lodgers.contains(&pid))
            .collect()
    }
}

fn failure(status: WaitStatus) -> Option<String> {
    match (status.exit_status(), status.terminating_signal()) {
        (Some(0), _) => None,
        (Some(code), _) => Some(format!("exited with status {code}")),
        (_, signal) => {
            let name = signal.and_then(signal_hook::low_level::signal_name);
            Some(format!("was killed by {}", name.unwrap_or("a signal")))
        }
    }
}

impl Drop for Family {
    /// Each generation that dies leaves us the next.
    fn drop(&mut self) {
        loop {
            let mut killed = self.children();
            killed.retain(|&child| sys::kill_process(child, Signal::KILL).is_ok());
            if killed.is_empty() {
                return;
            }
            killed
                .into_iter()
                .for_each(|child| _ = sys::waitpid(Some(child), WaitOptions::empty()));
        }
    }
}
