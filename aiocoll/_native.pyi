from collections.abc import Callable, Generator, Sequence
from typing import Any, final

import numpy.typing as npt

_Buffers = tuple[tuple[npt.NDArray[Any], str], ...]

def anonymous_file() -> int: ...
def begin_exit() -> None:
    """Once this thread finalizes Python, others stop where they are instead of unwinding."""

def hold_sigterm(replaced: bool, /) -> None:
    """native/python/termination.hpp describes this and the next three."""

def await_sigterm() -> bool: ...
def release_sigterm() -> None: ...
def stop_holding_sigterm() -> None: ...
def segment_bytes(size: int, /) -> int: ...
def select_simd(name: str | None, /) -> str | None: ...
def convert(source: npt.NDArray[Any], target: npt.NDArray[Any], half: str, /) -> None:
    """Copy between float32 and the 16-bit float that ``half`` names, in either direction."""

def encode_object(
    value: object,
    convert: Callable[[object, bool], object],
    registered: dict[type, Any],
    path: list[tuple[Any, Any]],
    max_bytes: int,
    max_depth: int,
    /,
) -> bytearray: ...
def decode_some(
    tokens: memoryview,
    stack: list[object],
    restore: Callable[[bytes], object],
    build: Callable[[bytes, object], object],
    /,
) -> int:
    """Run the first few tokens on the stack, and return how many bytes they took."""

def pin(storages: Sequence[object], /) -> object:
    """Keep torch storages from being resized, for as long as the result lives."""

def work_queue() -> object: ...
def await_work(queue: object, /) -> int:
    """Block until an endpoint has posted its number there."""

class FastFuture:
    def __await__(self) -> Generator[Any, None, Any]: ...

@final
class Endpoint:
    """native/endpoint/endpoint.hpp describes it. In a forked child every method gives None."""

    def __new__(
        cls,
        fd: int,
        rank: int,
        size: int,
        salt: int,
        key_memory: float,
        max_pending: int,
        crowded: bool,
        bypass: bool,
        neighbours: Sequence[int],
        array_route: str,
        object_route: str,
        done: object,
        describe: Callable[..., object],
        abridge: Callable[[str, int], str],
        work: object = None,
        number: int = 0,
        threads: object = None,
        places: Sequence[int] = (),
    ) -> Endpoint: ...
    def submit(self, call: object, holder: object, /) -> int:
        """Give the call's handle, and set it as ``holder._handle`` before anything can end it."""
    def prepare_offers(self, *arguments: object) -> None:
        """native/python/offering.hpp describes it."""
    def take_offers(self, wanted: bool, /) -> None: ...
    def offer(
        self,
        kind: str,
        peer: object,
        t: object,
        option: object,
        out: object,
        key: object,
        timeout: object,
        stream: object,
        /,
    ) -> Any:
        """Start a call from the user's unchecked arguments and give its future, or None."""
    def claim(
        self, future: object, arrays: Sequence[tuple[object, bool]], sending: bool, /
    ) -> tuple[object, tuple[Any, ...]]: ...
    def poll(self, handle: object, mode: int, /) -> Any: ...
    def withdraw(self, handle: object, reason: str, /) -> None: ...
    def refuse(self, kind: str, key: bytes, peer: int | None, reason: str, why: str, /) -> None: ...
    def ban(self, key: bytes, /) -> None: ...
    def ban_scope(self, name: bytes, reason: str, why: str, has_exited: bool, /) -> None: ...
    def exit_scope(self, name: bytes, has_children: bool, /) -> None: ...
    def open_direct(self, binding: bytes, key: bytes, /) -> None: ...
    def offer_direct(self, *arguments: object) -> Any: ...
    def close_direct(self) -> None: ...
    def allow_direct(self, sequence: int, /) -> None: ...
    def direct_state(self) -> tuple[int, int, int, int, bool]: ...
    def hold_engine(self) -> None: ...
    def release_engine(self) -> None: ...
    def watch_launch(self, handle: object, /) -> bool: ...
    def take_launched(self) -> Any: ...
    def end_turn(self) -> bool: ...
    def threads(self) -> object:
        """For the endpoints of subgroups, with their ranks here as ``places``."""
    def take_finished(self) -> tuple[Any, Any] | None: ...
    def take_slice(
        self,
    ) -> tuple[int, str, str, int, _Buffers, _Buffers, int, bool, bool] | None: ...
    def end_slice(self, number: int, succeeded: bool, /) -> None: ...
    def progress(self, handle: object, /) -> int: ...
    def progress_with(self, rank: int, /) -> int: ...
    def waiting(self) -> tuple[tuple[Any, float, bool, tuple[int, ...]], ...]: ...
    def make_room(self) -> bool:
        """End one call that has succeeded with no plan, and is not watched. False if none has."""
    def pending(self) -> int: ...
    def remembered(self) -> int:
        """How many keys, tags and scopes take up memory in this rank's matcher."""
    def counters(self) -> tuple[tuple[float, ...], dict[str, int], int, int, int]:
        """Seconds waited for each rank, the fast path's calls and bytes, a count of moves, and
        the pending operations."""
    def record(
        self, kind: str, key: bytes, peer: int | None, call: bytes, began_ns: int, outcome: str, /
    ) -> None: ...
    def record_fast_path(self, wanted: bool, /) -> None:
        """It is on from the start. The benchmark of its cost turns it off."""
    def history(self) -> tuple[tuple[str, ...], bytes, bytes, list[Any], list[int]]:
        """Names, the operations that have ended, and the fast path's that nobody has taken.

        Then the dispatcher's unfinished operations, and the ``_began_ns`` of each.
        """
    def latencies(
        self,
    ) -> tuple[tuple[float, ...], tuple[str, ...], tuple[tuple[tuple[int, ...], float], ...]]:
        """The buckets' bounds, names, and for each name its counts and their seconds."""
    def close(self, lost: Sequence[int], /) -> None: ...

    # For a log that goes over the network.
    def attach(self, functions: bytes, socket: int, fd: int, secret: bytes, /) -> None: ...
    def detach(self) -> None: ...
    def follow(self, sequencer: int, /) -> None: ...
    def depart(self, rank: int, /) -> None: ...
    def ping(self) -> int: ...
    def unacknowledged(self, rank: int, /) -> tuple[bytes, ...]: ...
    def deliver(self, rank: int, frame: bytes, /) -> None: ...
