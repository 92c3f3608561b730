//! A window or an attachment that Python can close while views of it, and other threads, still have it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use byway_btl::gpu::GpuRef;
use byway_process::lock;
use pyo3::prelude::*;

use crate::error::exception;
use crate::link::Link;
use crate::stream::gpu_failure;

/// One of this endpoint's windows, and what Python needs to know of it.
pub struct Local {
    pub window: byway::Window,
    pub is_writable: bool,
    /// The address of its first byte, which may be a [GPU's](Self::gpu).
    pub base: usize,
    /// The keys that have yet to be revoked, by their bytes.
    pub keys: Mutex<HashMap<Vec<u8>, byway::Key>>,
}

impl Local {
    /// The GPU that has its memory, unless the host does.
    pub fn gpu(&self) -> Option<GpuRef> {
        self.window.gpu_buffer().map(byway::GpuBuffer::gpu)
    }

    /// Waits for work on its GPU, if it has one, without the interpreter.
    pub fn wait_for(&self, py: Python<'_>, work: byway::After) -> PyResult<()> {
        let Some(buffer) = self.window.gpu_buffer() else { return Ok(()) };
        py.detach(|| buffer.after(work).synchronize()).map_err(gpu_failure)
    }
}

pub struct Handle<T> {
    /// The thing until it is released, and whether it is open.
    inner: Mutex<(Option<Arc<T>>, bool)>,
    pub link: Arc<Link>,
}

fn closed() -> PyErr {
    exception("ClosedError", "the window is closed")
}

/// Starts a use of some windows without the interpreter, unless another thread has closed one of them by then.
pub fn start_using<'a, T: Send>(
    py: Python<'_>,
    link: &Link,
    mut windows: impl Iterator<Item = &'a Handle<Local>> + Send,
    start: impl FnOnce() -> byway::Result<T> + Send,
) -> PyResult<T> {
    let started = py.detach(|| {
        let _starting = link.starting.read();
        windows.all(|window| lock(&window.inner).1).then(start)
    });
    started.ok_or_else(closed)?.map_err(|error| link.raise(error))
}

impl<T> Handle<T> {
    pub fn new(link: &Arc<Link>, inner: T) -> Arc<Self> {
        Arc::new(Self { inner: Mutex::new((Some(Arc::new(inner)), true)), link: link.clone() })
    }

    /// The thing, unless it has been closed.
    pub fn get(&self) -> PyResult<Arc<T>> {
        self.link.check_origin()?;
        let (inner, is_open) = lock(&self.inner).clone();
        inner.filter(|_| is_open).ok_or_else(closed)
    }

    /// Refuses every later use, and gives the thing unless it has been released.
    pub fn close(&self) -> PyResult<Option<Arc<T>>> {
        self.link.check_origin()?;
        let mut inner = lock(&self.inner);
        inner.1 = false;
        Ok(inner.0.clone())
    }

    /// Lets go of a thing that has been closed.
    pub fn release(&self) {
        let released = lock(&self.inner).0.take();
        drop(released);
    }
}
