//! Endpoints and jobs.

use std::sync::Arc;

use byway::Tag;
use byway_pml::Started;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;

use crate::address::Address;
use crate::array::{Array, Sweeper};
use crate::dtype::DType;
use crate::error::{misuse, translate, translate_start};
use crate::group::Group;
use crate::link::{Link, Peer, rank_of};
use crate::messages::{self, envelope, pattern};
use crate::options::configure;
use crate::remote::RemoteWindow;
use crate::request::{Deadline, Request, Timeout, Value, enter};
use crate::view::Shape;
use crate::window::Window;

/// One end of any number of connections. Any number of threads and tasks may use it at once.
///
/// The options are the `BYWAY_*` variables in lower case and without the prefix, as in `btl="sm,tcp"`, and
/// `secret`, which is the phrase that a secret file would hold. They override the environment.
#[pyclass(frozen, subclass, weakref, module = "byway")]
pub struct Endpoint(Arc<Link>, Sweeper);

impl Endpoint {
    fn telemetry_now(&self, py: Python<'_>) -> PyResult<byway::Telemetry> {
        enter(py, &self.0, usize::MAX, |core| Ok(core.telemetry()))
    }
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "most are keywords")]
impl Endpoint {
    #[new]
    #[pyo3(signature = (**options))]
    fn new(py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let config = configure(options)?;
        let endpoint =
            py.detach(|| byway::Endpoint::open(&config)).map_err(|it| translate_start(&it))?;
        Ok(Self(Link::new(endpoint, None), Sweeper))
    }

    /// What a peer needs in order to connect.
    #[getter]
    fn address(&self) -> Address {
        Address(self.0.endpoint.address())
    }

    /// Makes a peer known by its address, in any form. Nothing is connected until the peer is first used.
    fn add_peer(&self, address: &Bound<'_, PyAny>) -> PyResult<Peer> {
        let (py, address) = (address.py(), Address::new(address)?.0);
        enter(py, &self.0, 0, |core| Ok(self.0.peer(core.add_peer(&address))))
    }

    /// Connects to the endpoint that listens at "host:port" and has the same secret, and gives its `Peer`.
    #[pyo3(signature = (service, *, timeout=None))]
    fn start_connect(
        &self,
        py: Python<'_>,
        service: String,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let endpoint = self.0.endpoint.clone();
        Request::eager(py, &self.0, timeout, async move {
            let peer = endpoint.connect_async(&service).await;
            let value: Value = Arc::new(move |py, link| {
                link.peer(*peer.as_ref().map_err(translate_start)?).into_py_any(py)
            });
            Ok(value)
        })
    }

    /// Connects to a peer if need be, and names the transports that carry its traffic, quickest first.
    #[pyo3(signature = (peer, *, timeout=None))]
    fn start_transports_to(
        &self,
        peer: &Bound<'_, PyAny>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (py, peer, endpoint) = (peer.py(), self.0.peer_of(peer)?, self.0.endpoint.clone());
        Request::eager(py, &self.0, timeout, async move {
            let names = endpoint.transports_to_async(peer).await?;
            let value: Value = Arc::new(move |py, _| (&names).into_py_any(py));
            Ok(value)
        })
    }

    /// Delivers what was sent to a peer, disconnects it and forgets it.
    #[pyo3(signature = (peer, *, timeout=None))]
    fn start_remove_peer(
        &self,
        peer: &Bound<'_, PyAny>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let (py, peer) = (peer.py(), self.0.peer_of(peer)?);
        Request::plain(py, &self.0, timeout, |core| core.remove_peer(peer))
    }

    /// Forgets a peer at once, with its unread messages. Whatever is pending with it raises `PeerLostError`.
    fn cut_off(&self, peer: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, peer) = (peer.py(), self.0.peer_of(peer)?);
        self.0.check_origin().map(|()| py.detach(|| self.0.endpoint.cut_off(peer)))
    }

    /// Refuses every peer that calls from now on, while those that are connected carry on.
    fn stop_accepting(&self) -> PyResult<()> {
        self.0.check_origin().map(|()| self.0.endpoint.stop_accepting())
    }

    /// Waits for news of a peer joining or leaving, and gives the oldest `Event`.
    #[pyo3(signature = (*, timeout=None))]
    fn _start_event(&self, timeout: Option<Timeout>) -> PyResult<Request> {
        let worker = self.0.worker().reference();
        Request::lazy(&self.0, timeout, async move {
            let event = worker.find(|core| core.next_event()).await?;
            let value: Value = Arc::new(move |py, link| link.event(event.clone()).into_py_any(py));
            Ok(value)
        })
    }

    /// Sends an array's bytes as a message. It is over when the array may be changed.
    ///
    /// `user_data` is 64 bits for the receiver's `Status`. A `confirmed` send is over only once the message is at
    /// the peer, and a `synchronous` one once a receive has taken it.
    ///
    /// An array on a GPU is read after all the work that is queued there. With `stream`, only that stream's work
    /// is waited for, and with `stream=-1`, none. So it is for every call that takes a `stream`.
    #[pyo3(signature = (peer, data, tag=0, *, user_data=None, synchronous=false, confirmed=false, stream=None, timeout=None))]
    fn send(
        &self,
        peer: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        tag: u64,
        user_data: Option<u64>,
        synchronous: bool,
        confirmed: bool,
        stream: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let envelope =
            envelope((self.0.peer_of(peer)?, Tag(tag)), user_data, (synchronous, confirmed));
        messages::send(
            peer.py(),
            &self.0,
            (envelope, Array::source(data, stream)?),
            Deadline::after(timeout),
        )
    }

    /// Starts what `send` does.
    #[pyo3(signature = (peer, data, tag=0, *, user_data=None, synchronous=false, confirmed=false, stream=None, timeout=None))]
    fn start_send(
        &self,
        peer: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        tag: u64,
        user_data: Option<u64>,
        synchronous: bool,
        confirmed: bool,
        stream: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let envelope =
            envelope((self.0.peer_of(peer)?, Tag(tag)), user_data, (synchronous, confirmed));
        messages::start_send(
            peer.py(),
            &self.0,
            (envelope, Array::source(data, stream)?),
            Deadline::after(timeout),
        )
    }

    /// Receives the earliest message that matches into an array, and gives its `Status`.
    ///
    /// With no `source` or no `tag`, any matches. The bits of the tag that are set in `ignore` play no part.
    #[pyo3(signature = (buffer, source=None, tag=None, *, ignore=0, stream=None, timeout=None))]
    fn recv(
        &self,
        buffer: &Bound<'_, PyAny>,
        source: Option<&Bound<'_, PyAny>>,
        tag: Option<u64>,
        ignore: u64,
        stream: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Py<PyAny>> {
        let pattern = pattern(&self.0, source, tag, ignore)?;
        messages::recv(
            buffer.py(),
            &self.0,
            (pattern, Array::target(buffer, stream)?),
            Deadline::after(timeout),
        )
    }

    /// Starts what `recv` does.
    #[pyo3(signature = (buffer, source=None, tag=None, *, ignore=0, stream=None, timeout=None))]
    fn start_recv(
        &self,
        buffer: &Bound<'_, PyAny>,
        source: Option<&Bound<'_, PyAny>>,
        tag: Option<u64>,
        ignore: u64,
        stream: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let pattern = pattern(&self.0, source, tag, ignore)?;
        messages::start_recv(
            buffer.py(),
            &self.0,
            (pattern, Array::target(buffer, stream)?),
            Deadline::after(timeout),
        )
    }

    /// Receives a message of any length up to `limit`, such as a notification, and gives its bytes and `Status`.
    #[pyo3(signature = (source=None, tag=None, *, ignore=0, limit=1073741824, timeout=None))]
    fn _start_recv_bytes(
        &self,
        source: Option<&Bound<'_, PyAny>>,
        tag: Option<u64>,
        ignore: u64,
        limit: usize,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        messages::start_recv_bytes(&self.0, pattern(&self.0, source, tag, ignore)?, limit, timeout)
    }

    /// Waits for a message that matches, and gives its `Status` without receiving it.
    #[pyo3(signature = (source=None, tag=None, *, ignore=0, timeout=None))]
    fn _start_probe(
        &self,
        source: Option<&Bound<'_, PyAny>>,
        tag: Option<u64>,
        ignore: u64,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        messages::start_probe(&self.0, pattern(&self.0, source, tag, ignore)?, timeout)
    }

    /// Makes a window of an array's own memory, which stays in place until the window has been closed.
    fn window(&self, array: &Bound<'_, PyAny>) -> PyResult<Window> {
        Window::over(&self.0, array)
    }

    /// Makes a window of new, zeroed memory, which peers on this host map and use directly.
    #[pyo3(signature = (shape, dtype=DType::BYTE), text_signature = "($self, shape, dtype='uint8')")]
    fn allocate(&self, py: Python<'_>, shape: Shape, dtype: DType) -> PyResult<Window> {
        Window::allocate(py, &self.0, shape, dtype)
    }

    /// Opens a window by its key, and gives the `RemoteWindow`. The owner must be a peer, or this endpoint.
    #[pyo3(signature = (key, *, timeout=None))]
    fn start_attach(
        &self,
        py: Python<'_>,
        key: PyBackedBytes,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        RemoteWindow::attach(py, &self.0, &key, timeout)
    }

    /// Waits until every earlier access to a peer's windows, or to anyone's, is complete there.
    #[pyo3(signature = (peer=None, *, timeout=None))]
    fn start_flush(
        &self,
        py: Python<'_>,
        peer: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Request> {
        let peer = peer.map(|peer| self.0.peer_of(peer)).transpose()?;
        Request::plain(py, &self.0, timeout, |core| match peer {
            Some(peer) => core.flush(peer),
            None => core.flush_all(),
        })
    }

    /// Makes a group of peers, in which this endpoint is `members[rank]`. Every member gives the same list and id.
    ///
    /// The id only has to tell apart the groups of the same members that are made before any of them is used.
    #[pyo3(signature = (members, rank, id=0))]
    fn group(&self, members: &Bound<'_, PyAny>, rank: i64, id: u32) -> PyResult<Group> {
        let members =
            members.try_iter()?.map(|peer| self.0.peer_of(&peer?)).collect::<PyResult<_>>()?;
        let group = byway::Group::new(id, members, rank_of(rank)?).map_err(translate)?;
        Ok(Group { group, link: self.0.clone() })
    }

    /// What the endpoint has done so far, by protocol, rail and peer, as plain dictionaries and lists.
    fn telemetry<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = serde_json::to_string(&self.telemetry_now(py)?).map_err(misuse)?;
        py.import("json")?.call_method1("loads", (json,))
    }

    /// The same, in Prometheus's text format.
    fn prometheus(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.telemetry_now(py)?.prometheus())
    }

    /// Delivers what was sent, says goodbye to every peer, and ends every key. What is pending then fails.
    #[pyo3(signature = (*, timeout=None))]
    fn start_close(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Request> {
        Request::plain(py, &self.0, timeout, |core| Ok(Started::Pending(core.close())))
    }
}

/// An endpoint that has joined the job that this process was started in. It takes a rank wherever it takes a peer.
#[pyclass(frozen, extends = Endpoint, module = "byway")]
pub struct Job {
    /// All the ranks, for collectives.
    #[pyo3(get)]
    world: Py<Group>,
    /// This process's rank.
    #[pyo3(get)]
    rank: u32,
    /// The number of ranks.
    #[pyo3(get)]
    size: u32,
}

/// Joins the job. Nothing can interrupt this, so `byway.join` runs it on a thread of its own.
#[pyfunction]
pub fn _join(options: &Bound<'_, PyDict>) -> PyResult<Py<Job>> {
    let (py, config) = (options.py(), configure(Some(options))?);
    let job = py.detach(|| byway::Job::join_with(&config)).map_err(|it| translate_start(&it))?;
    let (rank, size, (endpoint, world)) = (job.rank().0, job.size(), job.into_parts());
    let link = Link::new(endpoint, Some(world));
    let group = link.world.clone().expect("it has just been given one");
    let world = Py::new(py, Group { group, link: link.clone() })?;
    Py::new(
        py,
        PyClassInitializer::from(Endpoint(link, Sweeper)).add_subclass(Job { world, rank, size }),
    )
}
