//! What an endpoint does when its process forks, or exits without closing it.
//!
//! A send is complete once its buffer is free, when its bytes may still be in a queue, a socket or a
//! NIC that dies with the process. So an exit waits until the peers have them. It says no goodbye:
//! the peers see a death, as they should after `exit(1)`.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use byway_btl::Btl;
use byway_process::Resident;

use super::Worker;
use super::state::Shared;

/// A signal handler may call `exit` while its thread is inside the engine, which is then never free.
const ENTRY_PATIENCE: Duration = Duration::from_secs(1);

// SAFETY: `forked` makes two stores, to the child's own copy of the lock.
unsafe impl<B: Btl + 'static> Resident for Shared<B> {
    unsafe fn forked(&self) {
        // SAFETY: the child has no other thread, and every way in now gives `Error::Forked`.
        unsafe { self.lock.withdraw_bias() };
    }

    fn exiting(self: Arc<Self>) -> Box<dyn FnOnce()> {
        let ((entered, progress), patience) = (channel(), self.close_timeout);
        // With no thread there is nothing to wait for, as the sender is dropped.
        let _ = byway_process::spawn("byway-exit", || deliver(&Worker::guest(self), entered));
        let start = Instant::now();
        Box::new(move || {
            if progress.recv_timeout(ENTRY_PATIENCE).is_ok() {
                // The thread drops its sender when it is done.
                let _ = progress.recv_timeout(patience.saturating_sub(start.elapsed()));
            }
        })
    }
}

fn deliver<B: Btl>(worker: &Worker<B>, has_entered: Sender<()>) {
    let mut entered = worker.reenter();
    let _ = has_entered.send(());
    if !entered.engine().is_open() {
        // The goodbyes of a shared endpoint that was dropped may still be under way.
        let id = entered.core().close();
        let _ = worker.finish(entered, id);
        return worker.shared.drop_kept();
    }
    worker.wait_until(entered, None, |core| (!core.has_unattended_sends()).then_some(()));
    let mut entered = worker.reenter();
    let id = entered.core().confirm_deliveries();
    let _ = worker.finish(entered, id);
}
