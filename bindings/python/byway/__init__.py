"""Tagged messages, one-sided access and paged transfers over RDMA, shared memory and TCP.

Whatever takes time has three forms. `recv` blocks, `recv_async` is a coroutine, and `start_recv`
gives a `Request`.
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
