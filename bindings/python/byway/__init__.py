"""Messages, collectives, one-sided access and paged transfers over RDMA, shared memory and TCP.

Whatever takes time has three forms. `recv` blocks, `recv_async` is a coroutine, and `start_recv`
gives a `Request`. A collective has a fourth, such as `prepare_allreduce`, which is persistent.
"""

from . import _forms
from ._errors import (
    AccessError,
    BacklogError,
    CancelledError,
    ClosedError,
    DTypeError,
    Error,
    ForkedError,
    InDoubtError,
    PeerError,
    PeerLostError,
    RangeError,
    ResourceError,
    TimeoutError,
    TruncatedError,
    UnreachableError,
    UsageError,
    WithdrawnError,
)
from ._job import join, join_async
from ._native import (
    Address,
    Collective,
    Endpoint,
    Event,
    Group,
    Job,
    Pages,
    Peer,
    RemotePages,
    RemoteWindow,
    Request,
    Status,
    Window,
    __version__,
)

__all__ = [
    "AccessError",
    "Address",
    "BacklogError",
    "CancelledError",
    "ClosedError",
    "Collective",
    "DTypeError",
    "Endpoint",
    "Error",
    "Event",
    "ForkedError",
    "Group",
    "InDoubtError",
    "Job",
    "Pages",
    "Peer",
    "PeerError",
    "PeerLostError",
    "RangeError",
    "RemotePages",
    "RemoteWindow",
    "Request",
    "ResourceError",
    "Status",
    "TimeoutError",
    "TruncatedError",
    "UnreachableError",
    "UsageError",
    "Window",
    "WithdrawnError",
    "__version__",
    "join",
    "join_async",
]

_forms.complete_classes()
