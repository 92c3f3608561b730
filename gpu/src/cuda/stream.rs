//! The caller's streams.

use std::sync::Mutex;
use std::{fmt, ptr};

use byway_btl::Error;
use byway_btl::gpu::Stream;
use byway_process::lock;

use super::context::Context;
use super::library::{is_done, output, refusal};
use super::sys::*;

/// Streams that have been dropped, with their GPU's index. Safe code may still have their handles.
static SPARE: Mutex<Vec<(usize, CUstream)>> = Mutex::new(Vec::new());

/// The driver's handle of a stream that is really running its work.
pub fn live(context: &Context, stream: Stream) -> Result<CUstream, Error> {
    let handle = CUstream(stream.as_raw().expose_provenance());
    let status = context.run("use the stream", |driver| {
        // SAFETY: whoever made the `Stream` vouches that it exists.
        output(|it| unsafe { driver.cuStreamIsCapturing(handle, it) })
    })?;
    if status != CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(refusal(
            "the stream is capturing a graph, of which an operation cannot be part; start the \
             operation outside the capture",
        ));
    }
    Ok(handle)
}

/// A stream that Byway has made for its caller.
pub struct UserStream {
    context: &'static Context,
    handle: CUstream,
}

impl UserStream {
    pub fn new(context: &'static Context) -> Result<Self, Error> {
        // SAFETY: spare streams are never destroyed, and the other call only stores a handle.
        let handle = context.run("make a stream", |driver| unsafe {
            let mut spare = lock(&SPARE);
            let is_idle = |stream| is_done(driver.cuStreamQuery(stream)).unwrap_or(false);
            match spare.iter().position(|&(gpu, stream)| gpu == context.index && is_idle(stream)) {
                Some(at) => Ok(spare.swap_remove(at).1),
                None => {
                    output(|it| driver.cuStreamCreateWithPriority(it, CU_STREAM_NON_BLOCKING, 0))
                }
            }
        })?;
        Ok(Self { context, handle })
    }

    pub fn handle(&self) -> Stream {
        // SAFETY: the stream is never destroyed.
        unsafe { Stream::from_raw(ptr::with_exposed_provenance_mut(self.handle.0)) }
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        // SAFETY: the stream exists.
        self.context
            .run("finish its work", |driver| unsafe { driver.cuStreamSynchronize(self.handle) })
    }
}

impl Drop for UserStream {
    fn drop(&mut self) {
        if self.context.is_here() {
            lock(&SPARE).push((self.context.index, self.handle));
        }
    }
}

impl fmt::Debug for UserStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x} on GPU {}", self.handle.0, self.context.index)
    }
}
