"""Makes, copies and computes with the CUDA arrays of torch and CuPy, on a given stream.

Nothing here may start a context on another GPU than the rank's: that takes hundreds of MiB there.
"""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any, Final, TypeAlias

import numpy as np

from aiocoll._arrays.dtypes import numpy_dtype
from aiocoll._arrays.libraries import imported
from aiocoll._core.once import once
from aiocoll._cuda.device import Device, Event
from aiocoll._cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM, CudaError
from aiocoll._cuda.view import DeviceView, layout_at

_BYTE = np.dtype(np.uint8)
_Ref: TypeAlias = weakref.ref[Any]

Stream: TypeAlias = tuple[int, object]
"""A stream's handle, and what keeps that valid."""


class _Torch:
    """The CUDA tensors and streams of torch."""

    def usable(self) -> bool:
        torch = imported("torch")
        return torch is not None and bool(torch.cuda.is_available())

    def in_use(self) -> bool:
        torch = imported("torch")
        return torch is not None and bool(torch.cuda.is_initialized())

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def current_stream(self, device: Device) -> Stream:
        torch = imported("torch")
        if torch is None or not torch.cuda.is_initialized():
            return 0, None
        stream = torch.cuda.current_stream(device.ordinal)
        return stream.cuda_stream, stream

    def empty(self, dtype: str, shape: tuple[int, ...], device: Device, stream: int) -> Any:
        """None if the library lacks the dtype."""
        torch = sys.modules["torch"]
        if (kind := getattr(torch, dtype, None)) is None:
            return None
        is_current = stream == self.current_stream(device)[0]
        with nullcontext() if is_current else self._on(device, stream):
            return torch.empty(shape, dtype=kind, device=torch.device("cuda", device.ordinal))

    def copy(self, target: Any, source: Any, device: Device, stream: int) -> None:
        # A tensor that was made in inference mode can be written in no other.
        with self._on(device, stream), sys.modules["torch"].inference_mode():
            target.copy_(source)

    def mark_nans(self, values: DeviceView, dtype: str, flags: DeviceView, stream: int) -> None:
        with self._on(values.device, stream):
            tensor = self._over(values, dtype)
            sys.modules["torch"].ne(tensor, tensor, out=self._over(flags, "bool"))

    def fill_where(self, values: DeviceView, flags: DeviceView, bits: int, stream: int) -> None:
        with self._on(values.device, stream):
            integers = self._over(values, f"int{8 * values.itemsize}")
            integers.masked_fill_(self._over(flags, "bool"), bits)

    def used_on(self, made: _Ref, device: Device, home: Stream, handle: int, user: object) -> None:
        """Keep an array's memory, once it is dropped, until another stream's work has ended."""
        if (tensor := made()) is None or handle == home[0]:
            return
        if hasattr(user, "stream_id"):  # torch's own
            tensor.record_stream(user)
        else:
            _follow_when_dropped(tensor, tensor.untyped_storage(), device, home, (handle, user))

    def _over(self, view: DeviceView, dtype: str) -> Any:
        torch = sys.modules["torch"]
        data, shape = (view.address, False), (view.nbytes,)
        interface = {"version": 2, "data": data, "shape": shape, "strides": None, "typestr": "|u1"}
        where = torch.device("cuda", view.device.ordinal)
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=where)
        return flat.view(getattr(torch, dtype))

    @contextmanager
    def _on(self, device: Device, stream: int) -> Iterator[None]:
        cuda = sys.modules["torch"].cuda
        # Leaving a stream sets the device from before, and would start a context on an unused one.
        with device.current(), cuda.device(device.ordinal):
            if stream in (0, LEGACY_STREAM):  # ExternalStream(0) would take one from torch's pool.
                chosen = cuda.default_stream(device.ordinal)
            else:
                chosen = cuda.ExternalStream(stream, device=device.ordinal)
            with cuda.stream(chosen):
                yield


class _CuPy:
    """The arrays and streams of CuPy."""

    def usable(self) -> bool:
        return imported("cupy") is not None

    in_use = usable

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def current_stream(self, device: Device) -> Stream:
        if (cupy := imported("cupy")) is None:
            return 0, None
        stream = cupy.cuda.get_current_stream(device.ordinal)
        return stream.ptr, stream

    def empty(self, dtype: str, shape: tuple[int, ...], device: Device, stream: int) -> Any:
        with self._on(device, stream):
            try:
                return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))
            except (TypeError, ValueError):
                return None

    def copy(self, target: Any, source: Any, device: Device, stream: int) -> None:
        with self._on(device, stream):
            sys.modules["cupy"].copyto(target, source)

    def mark_nans(self, values: DeviceView, dtype: str, flags: DeviceView, stream: int) -> None:
        with self._on(values.device, stream):
            sys.modules["cupy"].isnan(self._over(values, dtype), out=self._over(flags, "bool"))

    def fill_where(self, values: DeviceView, flags: DeviceView, bits: int, stream: int) -> None:
        with self._on(values.device, stream):
            integers = self._over(values, f"int{8 * values.itemsize}")
            sys.modules["cupy"].copyto(integers, bits, where=self._over(flags, "bool"))

    def used_on(self, made: _Ref, device: Device, home: Stream, handle: int, user: object) -> None:
        if (array := made()) is not None and handle != home[0]:
            _follow_when_dropped(array, array.data, device, home, (handle, user))

    def _over(self, view: DeviceView, dtype: str) -> Any:
        cupy = sys.modules["cupy"]
        memory = cupy.cuda.UnownedMemory(view.address, view.nbytes, view, view.device.ordinal)
        return cupy.ndarray(view.shape, numpy_dtype(dtype), cupy.cuda.MemoryPointer(memory, 0))

    @contextmanager
    def _on(self, device: Device, stream: int) -> Iterator[None]:
        cuda = sys.modules["cupy"].cuda
        # CuPy's device is the current context's. Leaving its own `with Device` would start a
        # context on GPU 0, where the thread had none.
        with device.current():
            # Leaving a `with stream` would forget a stream that the user chose with use().
            before = cuda.get_current_stream(device.ordinal)
            if stream == before.ptr:
                yield
                return
            if stream in (0, LEGACY_STREAM):
                chosen = cuda.Stream.null
            elif hasattr(cuda.Stream, "from_external"):
                handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
                chosen = cuda.Stream.from_external(handle)
            else:
                chosen = cuda.ExternalStream(stream, device.ordinal)
            chosen.use()
            try:
                yield
            finally:
                before.use()


Library: TypeAlias = _CuPy | _Torch
NATIVE: Final[dict[str, Library]] = {"torch.cuda": _Torch(), "cupy": _CuPy()}


def library_in_use() -> Library | None:
    return next((each for each in NATIVE.values() if each.in_use()), None)


def scratch(nbytes: int, device: Device, stream: int) -> DeviceView:
    """Bytes for work on ``stream``, freed in its order. It raises if the GPU has none left.

    They come from an array library that is in use, since its cache may hold the whole GPU.
    """
    for library in NATIVE.values():
        if nbytes and library.in_use():
            home = _home_stream(device)
            with suppress(MemoryError, RuntimeError):  # Another cache may have some.
                array = library.empty("uint8", (nbytes,), device, home)
                Event(device, home).precede(stream)
                _when_dropped(loan := _Loan(), array, device, (home, None), (stream, None))
                layout = layout_at(library.address(array), (nbytes,), None, _BYTE)
                return DeviceView(layout, device, loan)
    return DeviceView.scratch(nbytes, _BYTE, device, stream)


class _Loan:
    """The owner of scratch memory from a library."""


@once
def _home_stream(device: Device) -> int:
    """Never destroyed, since a library's cache goes on using the stream of a freed block."""
    return device.new_stream()


def _follow_when_dropped(
    array: object, memory: object, device: Device, home: Stream, user: Stream
) -> None:
    # A bare handle may have been destroyed by then.
    if not any(isinstance(owner, int) and owner > PER_THREAD_STREAM for _, owner in (home, user)):
        _when_dropped(array, memory, device, home, user)


def _when_dropped(
    owner: object, memory: object, device: Device, home: Stream, user: Stream
) -> None:
    """Hold ``memory`` while ``owner`` lives. Then ``home``, which reuses it, follows ``user``."""
    weakref.finalize(owner, _follow, memory, device, home, user, os.getpid()).atexit = False


def _follow(memory: object, device: Device, home: Stream, user: Stream, pid: int) -> None:
    # Any thread may run this. The legacy stream stands for every thread's own.
    later, first = (LEGACY_STREAM if s == PER_THREAD_STREAM else s for s, _ in (home, user))
    if pid == os.getpid():
        with suppress(CudaError), device.in_background():
            if not (device.is_capturing(later) or device.is_capturing(first)):
                Event(device, first).precede(later)
