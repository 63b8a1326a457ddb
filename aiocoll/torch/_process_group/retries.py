"""Second tries, for calls that Gloo lets meet although aiocoll's quick forms of them differ.

No rank knows what the others call. So each tries its quick form, and a mismatch then shows all
of them every call. If another form suits those, all try that, whether or not anybody waits.
"""

import functools
import hashlib
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor

import aiocoll
from aiocoll.lowlevel import Promise, ThreadScope, derive

_PREFIX = "aiocoll.torch/again "
# A callback on a running operation can triple its time, so a caller gets this long to wait for it.
_UNATTENDED_SECONDS = 0.02
_SIZE = re.compile(r"array (?:on cuda )?uint8\[(\d+)\]")

Again = Callable[[dict[int, str]], tuple[int | None, Callable[[], aiocoll.Future[Any]]] | None]
"""Given a mismatch's calls: None, or the peer of a second try and what starts that."""


class _Tries(Promise[None]):
    """Ends as a call's last try does. ``attend`` has the outcome of the first one acted on."""

    def __init__(
        self,
        first: aiocoll.Future[Any],
        queue: object,
        peer: int | None,
        attend: Callable[["_Tries"], None],
        stream: Any,
    ) -> None:
        super().__init__()
        self.latest, self.queue, self.peer, self.attend = first, queue, peer, attend
        self._stream = stream
        self._queued: Promise[None] | None = None if stream is None else Promise()

    @property
    def source(self) -> int | None:
        return self.latest.source

    def withdraw(self) -> None:
        self.latest.withdraw()

    def wait(self, timeout: float | None = None) -> None:
        with suppress(aiocoll.CollectiveError):
            self.latest.wait(timeout)  # That can end on this thread, which is quicker.
        self.attend(self)
        super().wait(timeout)

    def done(self) -> bool:
        if self.latest.done():
            self.attend(self)
        return super().done()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        self.attend(self)
        super().add_done_callback(callback)

    def on_stream(self, stream: Any) -> Any:
        return _TriesOnStream(self, stream)

    def decided(self) -> aiocoll.Future[None]:
        """Resolves once no other try can follow: the latest is on a GPU's stream, or has ended."""
        if self._queued is None:
            return self
        self.attend(self)
        latest = self.latest

        def see(_: object) -> None:
            if not latest.done():  # One that has ended may lead to another.
                self._mark_queued()

        latest.on_stream(self._stream).ready().add_done_callback(see)
        return self._queued

    def try_again(self, second: aiocoll.Future[Any]) -> None:
        self.latest = second
        self.decided()

    def _mark_queued(self) -> None:
        if self._queued is not None:
            with suppress(RuntimeError):  # It has been marked.
                self._queued.set_result(None)

    def fail(self, error: BaseException) -> None:
        # A call that is still under way when its process exits ends so, and is no failure.
        self.set_exception(error, expected=isinstance(error, aiocoll.GroupClosedError))
        self._mark_queued()

    def end(self, last: aiocoll.Future[Any]) -> None:
        if (error := last.exception()) is None:
            self.set_result(None)
            self._mark_queued()
        else:
            self.fail(error)


class _TriesOnStream:
    """What `Future.on_stream` gives, for a call's last try."""

    def __init__(self, tries: _Tries, stream: Any) -> None:
        self._tries, self._stream = tries, stream

    def ready(self) -> aiocoll.Future[None]:
        return self._tries.decided()

    def wait(self) -> None:
        self.ready().wait()
        if self._tries.done():
            self._tries.result()
        else:
            self._tries.latest.on_stream(self._stream).wait()


class Retries:
    """Starts one group's all-to-alls and messages. Their tensors are flat."""

    def __init__(self, group: aiocoll.Group) -> None:
        self._group = group
        self._unfinished: dict[_Tries, None] = {}
        self._unattended: dict[_Tries, Again] = {}
        self._timer_runs = self._has_retried = False

    def alltoall(self, data: Any, out: Any, seconds: float) -> aiocoll.Future[None]:
        """Of tensors in equal shares, or of lists. If the ranks differ in that, all use lists."""
        group, even = self._group, isinstance(data, Tensor)
        first = group.alltoall(data, out=out, timeout=seconds)
        stream, key = _stream_of(data if even else data[0]), _prefix()

        def with_lists() -> aiocoll.Future[Any]:
            parts, outs = (t.tensor_split(group.world_size) if even else t for t in (data, out))
            return group.alltoall(parts, out=outs, key=key, timeout=seconds, stream=stream)

        def again(calls: dict[int, str]) -> Any:
            if any(not call.startswith("alltoall(") for call in calls.values()):
                return None
            forms = {call.startswith("alltoall(list of") for call in calls.values()}
            return (None, with_lists) if len(forms) == 2 else None

        return self._follow(first, ("alltoall", key), None, again, stream)

    def send(self, data: Tensor, dst: int, tag: int) -> aiocoll.Future[None]:
        """Of bytes, which may be fewer than the receiver has room for."""
        group, stream, second = self._group, _stream_of(data), f"{_prefix()}{tag}"

        def again(calls: dict[int, str]) -> Any:
            if dst == group.rank or _size(calls[dst]) <= len(data):
                return None
            return dst, lambda: group.send(data, dst, tag=second, stream=stream)

        return self._follow(group.send(data, dst, tag=tag), ("send", second), dst, again, stream)

    def recv(self, room: Tensor, src: int | None, tag: int) -> aiocoll.Future[None]:
        group, stream, second = self._group, _stream_of(room), f"{_prefix()}{tag}"

        def again(calls: dict[int, str]) -> Any:
            source = next((rank for rank in calls if rank != group.rank), None)
            if source is None or (size := _size(calls[source])) >= len(room):
                return None
            out = room[:size]
            return source, lambda: group.recv(source, tag=second, out=out, stream=stream)

        return self._follow(
            group.recv(src, tag=tag, out=room), ("recv", second), src, again, stream
        )

    def _follow(
        self, first: aiocoll.Future[Any], queue: object, peer: int | None, again: Again, stream: Any
    ) -> _Tries:
        tries = _Tries(first, queue, peer, self._attend, stream)
        self._unfinished[tries], self._unattended[tries] = None, again
        if self._has_retried:
            self._attend(tries)
        elif not self._timer_runs:
            self._timer_runs = True
            try:
                threading.Timer(_UNATTENDED_SECONDS, self._attend_all).start()
            except RuntimeError:  # The interpreter is exiting.
                self._attend_all()
        return tries

    def _attend_all(self) -> None:
        self._timer_runs = False  # First, so that a call which this misses starts another timer.
        for tries in list(self._unattended):
            self._attend(tries)

    def _attend(self, tries: _Tries) -> None:
        if (again := self._unattended.pop(tries, None)) is not None:
            tries.latest.add_done_callback(functools.partial(self._decide, tries, again))

    def _decide(self, tries: _Tries, again: Again, first: aiocoll.Future[Any]) -> None:
        error = first.exception()
        if not isinstance(error, aiocoll.MismatchError) or (second := again(error.calls)) is None:
            return self._end(tries, first)
        # Second tries pair by their order. The earlier calls that this waits for have all matched,
        # since they would otherwise have taken its partner.
        peer, start = second
        self._has_retried = True
        calls = list(self._unfinished)
        earlier = [
            each
            for each in calls[: calls.index(tries)]
            if each.queue == tries.queue and each.peer in (None, peer)
        ]
        decided = derive([each.decided() for each in earlier], lambda _: None)
        decided.add_done_callback(lambda _: self._retry(tries, start))

    def _retry(self, tries: _Tries, start: Callable[[], aiocoll.Future[Any]]) -> None:
        try:
            tries.try_again(start())
        except Exception as error:
            del self._unfinished[tries]
            tries.fail(error)
        else:
            tries.latest.add_done_callback(functools.partial(self._end, tries))

    def _end(self, tries: _Tries, last: aiocoll.Future[Any]) -> None:
        del self._unfinished[tries]
        tries.end(last)


def _prefix() -> str:
    """A second try starts in a callback, which is not in the scope of the first."""
    if (scope := ThreadScope.current()) is None:
        return _PREFIX
    return f"{_PREFIX}{hashlib.sha256(scope.name.encode()).hexdigest()} "


def _size(signature: str) -> int:
    match = _SIZE.match(signature)
    assert match is not None, signature
    return int(match[1])


def _stream_of(tensor: Tensor) -> Any:
    """A second try starts on another thread, whose current stream is not the caller's."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
