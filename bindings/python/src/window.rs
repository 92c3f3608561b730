//! This endpoint's windows.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use byway::{After, Atomics, GpuBuffer, Rights};
use byway_process::lock;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Array, CUDA, HOST, Sweeper, capsule};
use crate::dtype::DType;
use crate::error::{misuse, translate};
use crate::handle::{Handle, Local, start_using};
use crate::link::Link;
use crate::pages::{Pages, Part};
use crate::request::{Request, Timeout, nothing};
use crate::stream::{NO_STREAM, Named, order};
use crate::view::{Shape, View, unlabel};

/// Memory that peers can be given a key to, and that pages move to and from.
///
/// Indexing gives a view of part of it, as in NumPy. `numpy.asarray(window)` and `torch.from_dlpack(window)`
/// share its memory, but only the latter if that is a GPU's. Closing or dropping it revokes its keys.
#[pyclass(frozen, mapping, module = "byway")]
pub struct Window {
    pub handle: Arc<Handle<Local>>,
    pub view: View,
    exported: OnceLock<Exported>,
    _sweeper: Sweeper,
}

impl Window {
    fn new(
        link: &Arc<Link>,
        window: byway::Window,
        view: View,
        is_writable: bool,
    ) -> PyResult<Self> {
        let base = match window.gpu_buffer() {
            Some(buffer) => buffer.address() as usize,
            None => {
                let start = window.source(0, 0).map_err(translate)?.convertor().address();
                start.expect("no bytes are contiguous").expose_provenance()
            }
        };
        let handle = Handle::new(link, Local { window, is_writable, base, keys: Mutex::default() });
        Ok(Self { handle, view, exported: OnceLock::new(), _sweeper: Sweeper })
    }

    pub fn allocate(
        py: Python<'_>,
        link: &Arc<Link>,
        shape: Shape,
        dtype: DType,
    ) -> PyResult<Self> {
        let view = View::whole(shape.layout(dtype, None)?);
        let window = py.detach(|| link.endpoint.window(view.extent())).map_err(translate)?;
        Self::new(link, window, view, true)
    }

    pub fn over(link: &Arc<Link>, array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let array = Array::of(array)?.keep(array.py());
        if array.layout().is_reversed() {
            return Err(misuse("a window cannot be made of an array with a negative stride"));
        }
        let (view, is_writable) = (View::whole(array.layout().clone()), array.is_writable());
        let len = view.layout.extent().ok_or_else(|| translate(byway::LayoutError::Overflow))?;
        let bytes = std::ptr::slice_from_raw_parts_mut(array.base(), len);
        // SAFETY: the array keeps its elements, and the gaps between them belong to the same allocation. Neither
        // a key nor a transfer is allowed to write one that is read-only.
        let window = unsafe {
            match array.gpu() {
                // Each key and each transfer says for itself what it waits for.
                Some(gpu) => link
                    .endpoint
                    .gpu_window(GpuBuffer::new(gpu, bytes, array).after(After::Nothing)),
                None => link.endpoint.window_keeping(bytes, array, Atomics::default()),
            }
        };
        Self::new(link, window.map_err(translate)?, view, is_writable)
    }

    fn with(&self, view: View) -> Self {
        Self { handle: self.handle.clone(), view, exported: OnceLock::new(), _sweeper: Sweeper }
    }
}

fn rights_named(letters: &str) -> PyResult<Rights> {
    let rights = letters.trim().chars().map(|letter| match letter.to_ascii_lowercase() {
        'r' => Some(Rights::READ),
        'w' => Some(Rights::WRITE),
        'a' => Some(Rights::ATOMIC),
        _ => None,
    });
    rights.collect::<Option<Rights>>().filter(|rights| !rights.is_empty()).ok_or_else(|| {
        misuse(format!("`{letters}` is not some of r (read), w (write) and a (atomics)"))
    })
}

/// What exports of a window's buffer point at. It lasts as long as the object, even if that is closed, since
/// `torch.frombuffer` and `numpy.ndarray` keep only the object and release their export.
struct Exported {
    _memory: Arc<Local>,
    shape: Vec<isize>,
    strides: Vec<isize>,
}

#[pymethods]
impl Window {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.view.shape(py)
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> String {
        self.view.layout.dtype.to_string()
    }

    /// The bytes in all the elements.
    #[getter]
    fn nbytes(&self) -> usize {
        self.view.layout.len()
    }

    fn __getitem__(&self, index: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(self.with(self.view.index(index)?))
    }

    /// The same bytes as other elements, or in another shape.
    #[pyo3(signature = (dtype=None, shape=None))]
    fn view(&self, dtype: Option<DType>, shape: Option<Shape>) -> PyResult<Self> {
        Ok(self.with(self.view.view(dtype, shape)?))
    }

    /// Divides it into pages: one for each index along `axis`, which is 0 unless given, or of `size` bytes.
    #[pyo3(signature = (axis=None, *, size=None))]
    fn pages(&self, axis: Option<isize>, size: Option<usize>) -> PyResult<Pages> {
        Part::new(&self.handle, &self.view, axis, size).map(Pages::of)
    }

    /// Makes a key, with which any peer can attach the bytes from this view's first element to its last.
    ///
    /// `rights` is some of "r" (get, read), "w" (put, write) and "a" (accumulate, atomics). It is all that the
    /// memory allows unless given. A `raw` key leaves out the dtype and shape, as a peer in C or Rust needs.
    ///
    /// On a GPU, this first waits for all the work that is queued there, or for that of `stream`.
    #[pyo3(signature = (rights=None, *, raw=false, stream=None))]
    fn key(
        &self,
        py: Python<'_>,
        rights: Option<&str>,
        raw: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Vec<u8>> {
        let local = self.handle.get()?;
        let allowed = if local.is_writable { Rights::all() } else { Rights::READ };
        let rights = rights.map_or(Ok(allowed), rights_named)?;
        if !allowed.contains(rights) {
            return Err(misuse(
                "the window's array is read-only, so a key can only let peers read",
            ));
        }
        let stream = stream.map(Named::of).transpose()?;
        local.wait_for(py, order(stream, local.gpu().map(|gpu| gpu.index()))?)?;
        let range = self.view.offset..self.view.offset + self.view.extent();
        let make = || local.window.key(range, rights);
        let key = start_using(py, &self.handle.link, [&*self.handle].into_iter(), make)?;
        let bytes = if raw { key.as_bytes().into() } else { self.view.label(key.as_bytes()) };
        lock(&local.keys).insert(key.as_bytes().into(), key);
        Ok(bytes)
    }

    /// Ends a key. Once that is over, no peer can use it and all their writes have landed.
    #[pyo3(signature = (key, *, timeout=None))]
    fn start_revoke(
        &self,
        py: Python<'_>,
        key: &[u8],
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (local, link) = (self.handle.get()?, &self.handle.link);
        let key = lock(&local.keys).get(unlabel(key).map_err(translate)?.0).cloned();
        let key = key.ok_or_else(|| misuse("the key is not this window's, or has been revoked"))?;
        let (endpoint, local) = (link.endpoint.clone(), Arc::downgrade(&local));
        Request::eager(py, link, timeout, async move {
            endpoint.revoke_async(&key).await?;
            local.upgrade().and_then(|local| lock(&local.keys).remove(key.as_bytes()));
            Ok(nothing())
        })
    }

    /// Closes the whole window and revokes its keys. Once that is over, nothing touches its array again.
    #[pyo3(signature = (*, timeout=None))]
    fn start_close(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Request> {
        let (handle, local) = (self.handle.clone(), self.handle.close()?);
        // A use that found the window open must have started before this looks for those to wait for.
        py.detach(|| drop(handle.link.starting.write()));
        Request::eager(py, &self.handle.link, timeout, async move {
            if let Some(local) = local {
                handle.link.endpoint.revoke_all_async(&local.window).await?;
                handle.release();
            }
            Ok(nothing())
        })
    }

    fn __repr__(&self) -> String {
        format!("<byway.Window of {}>", self.view.describe())
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        Ok(self.handle.get()?.gpu().map_or(HOST.into(), |gpu| (CUDA, gpu.index() as i32)))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (local, device) = (self.handle.get()?, self.__dlpack_device__()?);
        if local.gpu().is_none() && stream.is_some_and(|it| it != NO_STREAM)
            || dl_device.is_some_and(|it| it != device)
            || copy == Some(true)
        {
            let place = if local.gpu().is_some() { "in GPU memory" } else { "on the CPU" };
            return Err(PyBufferError::new_err(format!("a window is shared as it is, {place}")));
        }
        // Any stream may be writing it, so there is no one stream for the consumer's to follow.
        local.wait_for(
            py,
            if stream == Some(NO_STREAM) { After::Nothing } else { After::Everything },
        )?;
        let first = std::ptr::with_exposed_provenance_mut(local.base + self.view.offset);
        let memory = (device.into(), first, &self.view.layout, local.is_writable);
        capsule(py, memory, Box::new(local), max_version.is_some_and(|it| it.0 >= 1))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        export: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python gives a view to fill, which must have no object if that fails.
        let export = unsafe { &mut *export };
        export.obj = null_mut();
        let Self { handle, view: View { offset, layout }, exported, .. } = this.get();
        let (local, wants) = (handle.get()?, |wanted: c_int| flags & wanted == wanted);
        let refuse = |why: &str| Err(PyBufferError::new_err(why.to_owned()));
        let format = layout.dtype.format().filter(|_| wants(ffi::PyBUF_FORMAT));
        let needs_order = !wants(ffi::PyBUF_STRIDES)
            || [ffi::PyBUF_C_CONTIGUOUS, ffi::PyBUF_ANY_CONTIGUOUS].into_iter().any(wants);
        if local.gpu().is_some() {
            return refuse("the window is in GPU memory, which only `from_dlpack` can share");
        } else if wants(ffi::PyBUF_WRITABLE) && !local.is_writable {
            return refuse("the window is read-only");
        } else if wants(ffi::PyBUF_FORMAT) && format.is_none() {
            return refuse(&format!(
                "a buffer cannot hold {}; view the window as uint8",
                layout.dtype
            ));
        } else if wants(ffi::PyBUF_F_CONTIGUOUS)
            && (layout.axes.len() > 1 || !layout.is_contiguous())
            || needs_order && !layout.is_contiguous()
        {
            return refuse("the window is not contiguous");
        }
        export.buf = std::ptr::with_exposed_provenance_mut(local.base + offset);
        (export.len, export.itemsize) = (layout.len() as isize, layout.dtype.size as isize);
        export.readonly = (!local.is_writable).into();
        export.format = format.map_or(null_mut(), |format| format.as_ptr().cast_mut());
        export.ndim = if wants(ffi::PyBUF_ND) { layout.axes.len() as c_int } else { 1 };
        let Exported { shape, strides, .. } = exported.get_or_init(|| {
            let (shape, strides) =
                layout.axes.iter().map(|it| (it.count as isize, it.stride)).unzip();
            Exported { _memory: local, shape, strides }
        });
        let list =
            |list: &[isize], flag| if wants(flag) { list.as_ptr().cast_mut() } else { null_mut() };
        (export.shape, export.strides) =
            (list(shape, ffi::PyBUF_ND), list(strides, ffi::PyBUF_STRIDES));
        (export.suboffsets, export.internal) = (null_mut(), null_mut());
        export.obj = this.into_ptr();
        Ok(())
    }
}
