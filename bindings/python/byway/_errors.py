"""The exceptions. Each is a `byway.Error`, and also the built-in one that fits, if any does."""

import builtins
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Peer, Status


class Error(Exception):
    """Something that Byway refused, or could not do."""

    __module__ = "byway"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "byway"

    def __reduce__(self) -> tuple[Any, ...]:
        # A peer means nothing in another process, so it stays behind.
        return type(self), self.args


class UsageError(Error, ValueError):
    """The arguments do not fit together, or a target is read-only. Nothing has moved."""


class DTypeError(Error, TypeError):
    """The elements are not of a type that will do. Nothing has moved."""


class RangeError(Error, IndexError):
    """A page, a range or a rank does not exist. Nothing has moved."""


class AccessError(Error, PermissionError):
    """A key is not valid, has been revoked, or does not give the right that is needed."""


class TimeoutError(Error, builtins.TimeoutError):
    """The time is up."""


class CancelledError(Error):
    """The request was cancelled, or the paged transfer aborted. Its arrays are free."""


class InDoubtError(Error):
    """A transfer timed out while its owner was stopped, so its pages may change until a flush."""

    peer: "Peer"


class PeerError(Error, ConnectionError):
    """A peer is gone, or cannot be reached."""

    peer: "Peer | None" = None


class UnreachableError(PeerError):
    """No connection could be made, or the job could not be joined."""


class PeerLostError(PeerError):
    """The peer has died, has left, or was removed."""


class TruncatedError(Error):
    """A message was too long, and is gone but for what fits a buffer. Later ones are unharmed."""

    status: "Status"


class WithdrawnError(Error):
    """The sender took back a message that a started receive had matched."""


class BacklogError(Error, BlockingIOError):
    """Too much already waits for one peer. Nothing was started."""


class ClosedError(Error, ValueError):
    """The endpoint or the window has been closed."""


class ForkedError(ClosedError):
    """The endpoint belongs to the process that forked this one."""


class ResourceError(Error, OSError):
    """The system or a device refused something."""
