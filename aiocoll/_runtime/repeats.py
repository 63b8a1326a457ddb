"""The fast path on a GPU: an allreduce like one that has been launched directly needs no plan."""

import struct
import sys
from typing import Any, NamedTuple

import numpy as np

from aiocoll._arrays.adapter import library_of
from aiocoll._core.future import PEEK, Handoff, Promise
from aiocoll._core.outcomes import DONE, LAUNCHED, Done, Outcome
from aiocoll._core.threads import run_soon
from aiocoll._cuda.arrays import hand_off
from aiocoll._cuda.device import Device, Event
from aiocoll._cuda.driver import CudaError, address_of
from aiocoll._cuda.launch_order import DeviceCall
from aiocoll._cuda.libraries import NATIVE
from aiocoll._cuda.view import DeviceView, layout_at
from aiocoll._runtime.fast_path import FastPathFuture, compiled
from aiocoll._runtime.submitter import Submitter
from aiocoll.backend import Buffer, Call

_MOST_TEMPLATES = 4096


class _Template(NamedTuple):
    """What is the same in all calls of one op, dtype and shape. Native code reads the first two."""

    signature: str
    words: bytes
    op: str
    dtype: str
    storage: np.dtype[Any]
    count: int  # type: ignore[assignment]


class _Kit(NamedTuple):
    """What one call at a time needs. Native code reads the first, and uses a kit again."""

    words: bytes
    device: Device
    ready: Event
    done: Event
    stand_in: Call


class _NoKitError(Exception):
    """The driver has failed to make a kit's events, so the call has not been submitted."""


class RepeatFuture(FastPathFuture[Any]):
    """Such a call's future. If native code cannot launch it after all, the scheduler does."""

    # Until it ends: the template, the kit, the address, and what keeps and claims the memory.
    _extra: tuple[_Template, _Kit, int, object, object] | None
    _direct = True

    @property
    def _handoff(self) -> Promise[Handoff]:  # type: ignore[override]
        """Made on demand, since native code then has to tell of the launch."""
        handoff: Promise[Handoff] = vars(self).setdefault("_wanted", Promise())
        if self._dispatcher.native.watch_launch(self):
            self.finish(LAUNCHED)
        return handoff

    def finish(self, outcome: Outcome = DONE, /) -> None:
        extra = self._extra
        if outcome is LAUNCHED:
            if extra is not None:
                self._queued(extra[1].device, extra[1].done)
        elif outcome is DONE or not isinstance(outcome, Done):
            self._end(outcome)
        elif extra is not None:
            mine = object()
            try:
                if vars(self).setdefault("_match", mine) is mine:  # Only once.
                    self._schedule(*extra[:3], outcome)
            except BaseException:
                if vars(self).get("_match") is mine:
                    run_soon(self._lose_match)
                raise

    def _schedule(self, template: _Template, kit: _Kit, address: int, match: Done) -> None:
        layout = layout_at(address, (template.count,), None, template.storage)
        inputs = [Buffer(DeviceView(layout, kit.device, self._extra), template.dtype)]
        call = DeviceCall(
            *("allreduce", inputs, (), template.op, None, self._key, template.signature, self._end),
            device=kit.device,
            ready=[kit.ready],
            queued=lambda event: self._queued(kit.device, event),
        )
        self._scheduled, self._direct = True, False
        self._dispatcher.operations[self] = None
        self._dispatcher.scheduler.load().run(call, kit.stand_in, match)

    def _queued(self, device: Device, event: Event) -> None:
        hand_off(device, vars(self).setdefault("_wanted", Promise()), self._value, event)

    def _end(self, outcome: Outcome = DONE, /) -> None:
        if outcome is DONE or self._failure is not None:
            super().finish(outcome)
        else:  # It keeps its memory for as long as the GPU may write to that.
            self._end_with(outcome)

    def _progress(self) -> tuple[int, tuple[int, ...]]:
        scheduler, extra = self._dispatcher.scheduler.load(), self._extra
        if self._scheduled:
            return scheduler.progress(self._end)
        begun = extra is not None and scheduler.has_begun_directly([extra[1].ready])
        return super()._progress() if begun else (0, ())

    def _drive(self, mode: int) -> None:
        if not self._scheduled:
            super()._drive(mode)

    def _disown(self, inbox: object) -> None:
        """In a forked child, its next poll ends it."""
        self._scheduled = False
        self._end(self._dispatcher.poll(self, PEEK))

    def _release(self) -> None:
        self._extra = None
        super()._release()


_COMPILED = compiled(RepeatFuture)


class Repeats:
    """One rank's templates, each learnt from a call that had a plan."""

    def __init__(self, dispatcher: Submitter, device: Device) -> None:
        self._dispatcher, self._device = dispatcher, device
        self._scheduler = dispatcher.scheduler.load()
        self._offer = dispatcher.native.offer_direct
        self._readers: dict[type, Any] = {}
        self._templates: dict[object, _Template] = {}

    def learn(self, t: Any, op: object, call: Call, program: bytes) -> None:
        """``program`` launches ``call``, which is the allreduce of ``t``."""
        library = library_of(t)
        if library == "cupy" and type(t) is sys.modules["cupy"].ndarray:
            self._readers[type(t)] = _read_cupy
        elif library == "torch.cuda" and type(t).__name__ in ("Tensor", "Parameter"):
            self._readers[type(t)] = _read_tensor
        read = self._readers.get(type(t))
        if read is None or type(op) is not str or (found := read(t, self._device)) is None:
            return
        form, address, _, _ = found
        if (buffer := call.inputs[0]).address != address:  # It has a stand-in.
            return
        launch = struct.unpack_from("9Q", program, 16)
        places = sum(1 << at for at, word in enumerate(launch[1:]) if word == address)
        asked = address_of("cuCtxGetCurrent"), address_of("cuStreamIsCapturing")
        words = struct.pack("14Q", *asked, buffer.nbytes, buffer.array.itemsize, places, *launch)
        if len(self._templates) >= _MOST_TEMPLATES:
            self._templates.clear()
        self._templates[op, form] = _Template(
            call.signature, words, call.op, buffer.dtype, buffer.array.dtype, buffer.count
        )

    def offer(self, t: Any, op: object, key: bytes) -> FastPathFuture[Any] | None:
        """None leaves the call to a plan, which also raises any error so that the call counts."""
        read = self._readers.get(type(t))
        try:
            if read is None or type(op) is not str or (found := read(t, self._device)) is None:
                return None
        except Exception:
            return None
        form, address, stream, held = found
        if (template := self._templates.get((op, form))) is None or self._scheduler.switching:
            return None
        try:
            future: FastPathFuture[Any] | None = self._offer(
                _COMPILED, self._dispatcher, key, t, template, address, stream, held, self._new_kit
            )
        except _NoKitError:
            return None
        if future is not None and read is _read_tensor:
            sys.modules["torch"].autograd.graph.increment_version(t)
        return future

    def _new_kit(self) -> _Kit:
        try:
            ready, done = Event(self._device, None), Event(self._device, None)
        except CudaError:
            raise _NoKitError from None
        flag = np.zeros(1, "u1")
        words = struct.pack("3Q", ready.handle, done.handle, flag.ctypes.data)
        return _Kit(words, self._device, ready, done, Call("allreduce", [Buffer(flag, "uint8")]))


# Each gives all that a template depends on, the address, the stream, and what keeps the memory.
_Found = tuple[object, int, int, object] | None


def _read_cupy(t: Any, device: Device) -> _Found:
    stream, _ = NATIVE["cupy"].current_stream(device)
    return (t.dtype, t.shape, t.strides, t.device.id), t.data.ptr, stream, t


def _read_tensor(t: Any, device: Device) -> _Found:
    torch = sys.modules["torch"]
    if not t.is_cuda or t.layout is not torch.strided or t.is_nested or not t.is_contiguous():
        return None
    if t.is_conj() or t.is_neg() or (t.requires_grad and torch.is_grad_enabled()):
        return None
    try:
        storage, address = t.untyped_storage(), t.data_ptr()
        # A storage can be shrunk under its tensors.
        if not storage.data_ptr() or address + t.nbytes > storage.data_ptr() + storage.nbytes():
            return None
    except RuntimeError:
        return None
    stream, _ = NATIVE["torch.cuda"].current_stream(device)
    return (t.dtype, t.shape, t.device.index), address, stream, storage
