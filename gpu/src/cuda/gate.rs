//! Gates, each of which makes a stream wait for a word of pinned memory to reach a value.
//!
//! A word only counts up, and the driver's comparison is a cyclic "at least". So a word can serve the next
//! gate at once: a stream that has yet to reach an earlier wait still passes that.

use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use byway_btl::Error;
use byway_btl::gpu::Stream;
use byway_process::lock;

use super::context::Context;
use super::library::{Fault, output, refusal};
use super::reaper::{self, MOMENT, Shut};
use super::stream::live;
use super::sys::*;

/// The GPU polls a word, so each has a cache line to itself.
const SPACING: usize = 128;

/// The words of open gates. Every GPU can read each of them.
static SPARE: Mutex<Vec<&'static AtomicU32>> = Mutex::new(Vec::new());

/// The setting, if any, under which our own copies would wait behind a held stream.
static OBSTACLE: LazyLock<Option<&str>> = LazyLock::new(|| {
    let is_one = |name: &&str| std::env::var(name).is_ok_and(|it| it.trim().parse() == Ok(1));
    ["CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING"].into_iter().find(is_one)
});

pub struct Gate {
    context: &'static Context,
    word: &'static AtomicU32,
    value: u32,
    shut: ManuallyDrop<Shut>,
}

impl Gate {
    /// It is refused while more than `most` bytes wait to be released, or gates that overlap would keep them for ever.
    pub fn new(context: &'static Context, stream: Stream, most: usize) -> Result<Self, Error> {
        const ACTION: &str = "hold a stream back";
        let refuse = |cause: String| Err(refusal(format!("cannot {ACTION}: {cause}")));
        if let Some(name) = *OBSTACLE {
            return refuse(format!(
                "with {name}=1, Byway's copies would wait behind it for ever; unset that, or wait \
                 for the operation instead"
            ));
        }
        let stream = live(context, stream)?;
        // SAFETY: the stream exists, and the call only stores its priority.
        let priority = context
            .run(ACTION, |driver| unsafe { output(|it| driver.cuStreamGetPriority(stream, it)) })?;
        if priority == context.priority {
            return refuse(format!(
                "it has the highest priority ({priority}), as Byway's streams do, so their copies \
                 might wait behind it for ever; use a stream of lower priority"
            ));
        }
        // Gates that follow each other closely would otherwise leave the reaper no time.
        if !reaper::settle(MOMENT)
            && let bytes = reaper::backlog()
            && bytes > most
        {
            return refuse(format!(
                "{bytes} bytes wait to be released, which needs a moment when no stream is held; let \
                 every held operation end, or reuse buffers"
            ));
        }
        context.run(ACTION, |driver| {
            let word = spare_word(context)?;
            let value = word.load(Ordering::Relaxed).wrapping_add(1);
            let gate = Self { context, word, value, shut: ManuallyDrop::new(Shut::within(MOMENT)) };
            let address = word.as_ptr().addr() as CUdeviceptr;
            // SAFETY: the stream exists, and the word is pinned for good.
            unsafe {
                driver.cuStreamWaitValue32_v2(stream, address, value, CU_STREAM_WAIT_VALUE_GEQ)
            }?;
            Ok(gate)
        })
    }
}

fn spare_word(context: &'static Context) -> Result<&'static AtomicU32, Fault> {
    let mut spare = lock(&SPARE);
    loop {
        if let Some(word) = spare.pop() {
            return Ok(word);
        }
        let page = context.tables.take(SPACING)?;
        // SAFETY: the page is aligned, and is never given back.
        spare.extend((0..page.len()).step_by(SPACING).map(|offset| unsafe {
            let word = page.as_ptr().add(offset).cast::<u32>();
            word.write(0);
            AtomicU32::from_ptr(word)
        }));
        mem::forget(page);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.context.is_here() {
            self.word.store(self.value, Ordering::SeqCst);
            lock(&SPARE).push(self.word);
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.shut) };
        }
    }
}
