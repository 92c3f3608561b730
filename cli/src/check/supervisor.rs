//! Watching a rank's check from another thread, since a broken fabric may never let a call return,
//! and a receive from any source outlives the rank that was to send.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use byway::{Endpoint, Error, Group};

use super::{Plan, Report, run};

/// How often the other ranks are looked at.
const GLANCE: Duration = Duration::from_millis(100);
/// A rank that has failed stays this long, so that the others see the first cause before it goes.
const LINGER: Duration = Duration::from_millis(300);

pub enum News {
    /// The rank has begun what is named.
    Began(String),
    /// Its exercises are over. No rank leaves until this has been dropped.
    Exercised(Sender<()>),
    Ended(Result<Report>),
}

/// Runs the check, and fails as soon as it stalls or a rank is lost.
///
/// It calls `glance` now and then, after the exercises and after a failure. An error from that ends
/// the check too.
pub fn supervise(
    endpoint: Endpoint,
    world: Group,
    plan: Plan,
    mut glance: impl FnMut() -> Result<()>,
) -> Result<Report> {
    let (monitor, members) = (endpoint.monitor(), world.members().to_vec());
    let find_loss = || {
        members.iter().enumerate().find_map(|(rank, &peer)| match monitor.is_connected(peer) {
            Err(error @ (Error::PeerLost { .. } | Error::Unreachable { .. })) => {
                Some(anyhow!(error).context(format!("rank {rank} is lost")))
            }
            _ => None,
        })
    };
    let (timeout, (news, listener)) = (plan.timeout, channel());
    let (stay, until_reported) = channel::<()>();
    let worker = std::thread::Builder::new().spawn(move || {
        let mut endpoint = Some(endpoint);
        let outcome = run(&mut endpoint, &world, &plan, &news);
        // After a failure the endpoint is still open, and closing it may take long.
        let _ = (news.send(News::Ended(outcome)), until_reported.recv());
    })?;

    let (mut task, mut began, mut glanced) = ("starting".into(), Instant::now(), Instant::now());
    let failure = loop {
        match listener.recv_timeout(GLANCE) {
            Ok(News::Began(next)) => (task, began) = (next, Instant::now()),
            Ok(News::Exercised(_hold)) => _ = glance(),
            Ok(News::Ended(Ok(report))) => {
                drop(stay);
                return worker.join().map(|()| report).map_err(|_| anyhow!("the check crashed"));
            }
            // A call may have failed only because another rank gave up first.
            Ok(News::Ended(Err(error))) if error.is::<Error>() => {
                std::thread::sleep(GLANCE);
                break find_loss().unwrap_or(error);
            }
            Ok(News::Ended(Err(error))) => break error,
            Err(RecvTimeoutError::Disconnected) => break anyhow!("the check crashed"),
            Err(RecvTimeoutError::Timeout) if began.elapsed() >= timeout => {
                break anyhow!("not done after {timeout:?}");
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        if glanced.elapsed() >= GLANCE {
            glanced = Instant::now();
            if let Some(failure) = find_loss().or_else(|| glance().err()) {
                break failure;
            }
        }
    };
    let _ = glance();
    std::thread::sleep(LINGER);
    Err(failure).context(task)
}
