from collections.abc import Callable, Generator, Iterable, Sequence
from types import EllipsisType, GenericAlias
from typing import Any, Generic, Literal, Protocol, Self, SupportsIndex, TypeAlias, TypeVar, final

from typing_extensions import Buffer, disjoint_base

from ._dlpack import Lent
from ._errors import Error

__all__ = [
    "Address",
    "Collective",
    "Endpoint",
    "Event",
    "Group",
    "Job",
    "Pages",
    "Peer",
    "RemotePages",
    "RemoteWindow",
    "Request",
    "Status",
    "Window",
    "_Combinations",
    "_Wakeups",
    "__version__",
    "_command",
    "_join",
    "_new_stream",
]
__version__: str

class _Tensor(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

class _CudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...

class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...

class _CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...

_Stream: TypeAlias = SupportsIndex | _CudaStream | _TorchStream | _CupyStream
_Array: TypeAlias = Buffer | _Tensor | Lent
_Index: TypeAlias = SupportsIndex | slice | EllipsisType
_Indices: TypeAlias = _Array | Iterable[SupportsIndex]
_Shape: TypeAlias = int | Sequence[int]
_Op: TypeAlias = Literal["sum", "product", "min", "max", "and", "or", "xor", "replace", "read"]
_How: TypeAlias = _Op | Literal["minloc", "maxloc"] | Callable[[Any, Any], Any]
_Counts: TypeAlias = Iterable[SupportsIndex | range]
# A job takes a rank too.
_To: TypeAlias = Peer | int
_Start: TypeAlias = Callable[..., Request[Any]]
_Number = TypeVar("_Number", int, float)
_T_co = TypeVar("_T_co", covariant=True)

@final
class Address:
    def __new__(cls, form: Address | bytes | bytearray | str) -> Self: ...
    def __bytes__(self) -> bytes: ...
    @property
    def candidates(self) -> list[str]: ...

@final
class Peer: ...

@final
class Status:
    @property
    def source(self) -> Peer: ...
    @property
    def tag(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def user_data(self) -> int | None: ...

@final
class Event:
    @property
    def kind(self) -> Literal["joined", "left", "discarded", "missed"]: ...
    @property
    def peer(self) -> Peer | None: ...
    @property
    def error(self) -> Error | None: ...
    @property
    def missed(self) -> int: ...

@final
class Request(Generic[_T_co]):
    def wait(self, timeout: float | None = None) -> _T_co: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def hold_stream(self, stream: _Stream) -> None: ...
    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @staticmethod
    def _call(start: _Start, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...
    @staticmethod
    def _start(
        started: list[Any], start: _Start, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None: ...
    def _give_up(self, is_leaving: bool) -> float: ...
    def _poll(self, wakeups: _Wakeups, token: int) -> float | None: ...

@disjoint_base
class Endpoint:
    def __new__(cls, **options: object) -> Self: ...
    @property
    def address(self) -> Address: ...
    def add_peer(self, address: Address | bytes | bytearray | str) -> Peer: ...
    def cut_off(self, peer: _To) -> None: ...
    def stop_accepting(self) -> None: ...
    def window(self, array: _Array) -> Window: ...
    def allocate(self, shape: _Shape, dtype: object = "uint8") -> Window: ...
    def group(self, members: Iterable[_To], rank: int, id: int = 0) -> Group: ...
    def telemetry(self) -> dict[str, Any]: ...
    def prometheus(self) -> str: ...
    def connect(self, service: str, *, timeout: float | None = None) -> Peer: ...
    async def connect_async(self, service: str, *, timeout: float | None = None) -> Peer: ...
    def start_connect(self, service: str, *, timeout: float | None = None) -> Request[Peer]: ...
    def transports_to(self, peer: _To, *, timeout: float | None = None) -> list[str]: ...
    async def transports_to_async(
        self, peer: _To, *, timeout: float | None = None
    ) -> list[str]: ...
    def start_transports_to(
        self, peer: _To, *, timeout: float | None = None
    ) -> Request[list[str]]: ...
    def remove_peer(self, peer: _To, *, timeout: float | None = None) -> None: ...
    async def remove_peer_async(self, peer: _To, *, timeout: float | None = None) -> None: ...
    def start_remove_peer(self, peer: _To, *, timeout: float | None = None) -> Request[None]: ...
    def event(self, *, timeout: float | None = None) -> Event: ...
    async def event_async(self, *, timeout: float | None = None) -> Event: ...
    def send(
        self,
        peer: _To,
        data: _Array,
        tag: int = 0,
        *,
        user_data: int | None = None,
        synchronous: bool = False,
        confirmed: bool = False,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def send_async(
        self,
        peer: _To,
        data: _Array,
        tag: int = 0,
        *,
        user_data: int | None = None,
        synchronous: bool = False,
        confirmed: bool = False,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_send(
        self,
        peer: _To,
        data: _Array,
        tag: int = 0,
        *,
        user_data: int | None = None,
        synchronous: bool = False,
        confirmed: bool = False,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def recv(
        self,
        buffer: _Array,
        source: _To | None = None,
        tag: int | None = None,
        *,
        ignore: int = 0,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Status: ...
    async def recv_async(
        self,
        buffer: _Array,
        source: _To | None = None,
        tag: int | None = None,
        *,
        ignore: int = 0,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Status: ...
    def start_recv(
        self,
        buffer: _Array,
        source: _To | None = None,
        tag: int | None = None,
        *,
        ignore: int = 0,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[Status]: ...
    def recv_bytes(
        self,
        source: _To | None = None,
        tag: int | None = None,
        *,
        ignore: int = 0,
        limit: int = 1073741824,
        timeout: float | None = None,
    ) -> tuple[bytes, Status]: ...
    async def recv_bytes_async(
        self,
        source: _To | None = None,
        tag: int | None = None,
        *,
        ignore: int = 0,
        limit: int = 1073741824,
        timeout: float | None = None,
    ) -> tuple[bytes, Status]: ...
    def probe(
        self,
        source: _To | None = None,
        tag: int | None = None,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Status: ...
    async def probe_async(
        self,
        source: _To | None = None,
        tag: int | None = None,
        *,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Status: ...
    def attach(self, key: bytes | bytearray, *, timeout: float | None = None) -> RemoteWindow: ...
    async def attach_async(
        self, key: bytes | bytearray, *, timeout: float | None = None
    ) -> RemoteWindow: ...
    def start_attach(
        self, key: bytes | bytearray, *, timeout: float | None = None
    ) -> Request[RemoteWindow]: ...
    def flush(self, peer: _To | None = None, *, timeout: float | None = None) -> None: ...
    async def flush_async(
        self, peer: _To | None = None, *, timeout: float | None = None
    ) -> None: ...
    def start_flush(
        self, peer: _To | None = None, *, timeout: float | None = None
    ) -> Request[None]: ...
    def close(self, *, timeout: float | None = None) -> None: ...
    async def close_async(self, *, timeout: float | None = None) -> None: ...
    def start_close(self, *, timeout: float | None = None) -> Request[None]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, failure: object, traceback: object, /) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, kind: object, failure: object, traceback: object, /) -> None: ...

@final
class Job(Endpoint):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def world(self) -> Group: ...

@final
class Group:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def peers(self) -> tuple[Peer, ...]: ...
    def barrier(self, *, timeout: float | None = None) -> None: ...
    async def barrier_async(self, *, timeout: float | None = None) -> None: ...
    def start_barrier(self, *, timeout: float | None = None) -> Request[None]: ...
    def prepare_barrier(self, *, timeout: float | None = None) -> Collective: ...
    def broadcast(
        self,
        data: _Array,
        root: int = 0,
        *,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def broadcast_async(
        self,
        data: _Array,
        root: int = 0,
        *,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_broadcast(
        self,
        data: _Array,
        root: int = 0,
        *,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_broadcast(
        self,
        data: _Array,
        root: int = 0,
        *,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def gather(
        self,
        data: _Array,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def gather_async(
        self,
        data: _Array,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_gather(
        self,
        data: _Array,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_gather(
        self,
        data: _Array,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def scatter(
        self,
        data: _Array | None,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def scatter_async(
        self,
        data: _Array | None,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_scatter(
        self,
        data: _Array | None,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_scatter(
        self,
        data: _Array | None,
        out: _Array | None = None,
        root: int = 0,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def allgather(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def allgather_async(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_allgather(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_allgather(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def alltoall(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        out_counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def alltoall_async(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        out_counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_alltoall(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        out_counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_alltoall(
        self,
        data: _Array,
        out: _Array | None = None,
        *,
        counts: _Counts | None = None,
        out_counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def reduce(
        self,
        data: _Array,
        op: _How = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def reduce_async(
        self,
        data: _Array,
        op: _How = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_reduce(
        self,
        data: _Array,
        op: _How = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_reduce(
        self,
        data: _Array,
        op: _How = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def allreduce(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def allreduce_async(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_allreduce(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_allreduce(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def reduce_scatter(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def reduce_scatter_async(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_reduce_scatter(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_reduce_scatter(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        counts: _Counts | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def scan(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def scan_async(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_scan(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_scan(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def exclusive_scan(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def exclusive_scan_async(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_exclusive_scan(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def prepare_exclusive_scan(
        self,
        data: _Array,
        op: _How = "sum",
        *,
        out: _Array | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Collective: ...
    def split(
        self, colour: int | None, key: int = 0, *, timeout: float | None = None
    ) -> Group | None: ...
    async def split_async(
        self, colour: int | None, key: int = 0, *, timeout: float | None = None
    ) -> Group | None: ...
    def split_by_host(self, *, timeout: float | None = None) -> Group: ...
    async def split_by_host_async(self, *, timeout: float | None = None) -> Group: ...
    def duplicate(self, *, timeout: float | None = None) -> Group: ...
    async def duplicate_async(self, *, timeout: float | None = None) -> Group: ...
    def shrink(self, *, timeout: float | None = None) -> Group: ...
    async def shrink_async(self, *, timeout: float | None = None) -> Group: ...
    def subgroup(self, ranks: Iterable[SupportsIndex]) -> Group: ...
    def _refuse(self) -> None: ...
    def _leave(self) -> None: ...
    @staticmethod
    def _begin(
        prepare: Callable[..., Collective], is_blocking: bool, /, *arguments: Any, **keywords: Any
    ) -> Request[None]: ...

@final
class Collective:
    def start(self) -> Request[None]: ...
    def _start(self, is_blocking: bool) -> Request[None]: ...

@final
class Window:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def __getitem__(self, index: _Index | tuple[_Index, ...], /) -> Self: ...
    def view(self, dtype: object = None, shape: _Shape | None = None) -> Self: ...
    def pages(self, axis: int | None = None, *, size: int | None = None) -> Pages: ...
    def key(
        self, rights: str | None = None, *, raw: bool = False, stream: _Stream | None = None
    ) -> bytes: ...
    async def key_async(
        self, rights: str | None = None, *, raw: bool = False, stream: _Stream | None = None
    ) -> bytes: ...
    def revoke(self, key: bytes, *, timeout: float | None = None) -> None: ...
    async def revoke_async(self, key: bytes, *, timeout: float | None = None) -> None: ...
    def start_revoke(self, key: bytes, *, timeout: float | None = None) -> Request[None]: ...
    def close(self, *, timeout: float | None = None) -> None: ...
    async def close_async(self, *, timeout: float | None = None) -> None: ...
    def start_close(self, *, timeout: float | None = None) -> Request[None]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, failure: object, traceback: object, /) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, kind: object, failure: object, traceback: object, /) -> None: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class RemoteWindow:
    @property
    def owner(self) -> Peer: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def __getitem__(self, index: _Index | tuple[_Index, ...], /) -> Self: ...
    def view(self, dtype: object = None, shape: _Shape | None = None) -> Self: ...
    def pages(self, axis: int | None = None, *, size: int | None = None) -> RemotePages: ...
    def put(
        self,
        data: _Array,
        *,
        offset: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def put_async(
        self,
        data: _Array,
        *,
        offset: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_put(
        self,
        data: _Array,
        *,
        offset: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def get(
        self,
        buffer: _Array,
        *,
        offset: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def get_async(
        self,
        buffer: _Array,
        *,
        offset: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_get(
        self,
        buffer: _Array,
        *,
        offset: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def accumulate(
        self,
        data: _Array,
        op: _Op = "sum",
        *,
        old: _Array | None = None,
        offset: int | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def accumulate_async(
        self,
        data: _Array,
        op: _Op = "sum",
        *,
        old: _Array | None = None,
        offset: int | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_accumulate(
        self,
        data: _Array,
        op: _Op = "sum",
        *,
        old: _Array | None = None,
        offset: int | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def fetch_op(
        self, value: _Number, op: _Op = "sum", *, timeout: float | None = None
    ) -> _Number: ...
    async def fetch_op_async(
        self, value: _Number, op: _Op = "sum", *, timeout: float | None = None
    ) -> _Number: ...
    def start_fetch_op(
        self, value: _Number, op: _Op = "sum", *, timeout: float | None = None
    ) -> Request[_Number]: ...
    def compare_swap(
        self, expected: _Number, new: _Number, *, timeout: float | None = None
    ) -> _Number: ...
    async def compare_swap_async(
        self, expected: _Number, new: _Number, *, timeout: float | None = None
    ) -> _Number: ...
    def start_compare_swap(
        self, expected: _Number, new: _Number, *, timeout: float | None = None
    ) -> Request[_Number]: ...
    def flush(self, *, timeout: float | None = None) -> None: ...
    async def flush_async(self, *, timeout: float | None = None) -> None: ...
    def start_flush(self, *, timeout: float | None = None) -> Request[None]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, failure: object, traceback: object, /) -> None: ...

@final
class Pages:
    def __new__(cls, layers: Iterable[Pages]) -> Self: ...
    def __len__(self) -> int: ...
    @property
    def page_size(self) -> int: ...
    def read(
        self,
        indices: _Indices,
        remote: RemotePages,
        remote_indices: _Indices,
        *,
        notify: bytes | str | None = None,
        tag: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def read_async(
        self,
        indices: _Indices,
        remote: RemotePages,
        remote_indices: _Indices,
        *,
        notify: bytes | str | None = None,
        tag: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_read(
        self,
        indices: _Indices,
        remote: RemotePages,
        remote_indices: _Indices,
        *,
        notify: bytes | str | None = None,
        tag: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def write(
        self,
        indices: _Indices,
        remote: RemotePages,
        remote_indices: _Indices,
        *,
        notify: bytes | str | None = None,
        tag: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    async def write_async(
        self,
        indices: _Indices,
        remote: RemotePages,
        remote_indices: _Indices,
        *,
        notify: bytes | str | None = None,
        tag: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_write(
        self,
        indices: _Indices,
        remote: RemotePages,
        remote_indices: _Indices,
        *,
        notify: bytes | str | None = None,
        tag: int | None = None,
        stream: _Stream | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...

@final
class RemotePages:
    def __new__(cls, layers: Iterable[RemotePages]) -> Self: ...
    def __len__(self) -> int: ...
    @property
    def page_size(self) -> int: ...

@final
class _Combinations:
    def next(self) -> list[bytearray] | None: ...
    def finish(self, result: bytearray) -> None: ...
    def fail(self, exception: BaseException) -> None: ...

@final
class _Wakeups:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

def _command(program: Sequence[str], arguments: Sequence[str]) -> int: ...
def _join(options: dict[str, object]) -> Job: ...
def _new_stream(gpu: int) -> int: ...
