"""Makes and copies the CUDA arrays of torch and CuPy, on a given stream.

Of torch it uses ``empty``, ``device``, ``inference_mode``, the dtypes, ``Tensor.copy_``, and from
``torch.cuda``: ``is_available``, ``is_initialized``, ``current_stream``, ``default_stream``,
``device``, ``ExternalStream``, ``stream`` and ``Stream.cuda_stream``.

Of CuPy it uses ``empty``, ``copyto``, and from ``cupy.cuda``: ``get_current_stream``,
``Stream.null``, ``Stream.from_external`` (before CuPy 14, ``ExternalStream``), ``Stream.use`` and
``Stream.ptr``.
"""

import functools
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, Final

import numpy as np

from aiocoll._arrays.dtypes import numpy_dtype
from aiocoll._arrays.libraries import imported
from aiocoll._cuda.device import Device, Event
from aiocoll._cuda.driver import LEGACY_STREAM, CudaError
from aiocoll._cuda.view import DeviceView, layout_at

_BYTE = np.dtype(np.uint8)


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

    def current_stream(self, device: Device) -> tuple[int, object]:
        """Its handle, and what keeps that valid."""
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
        with self._on(device, stream):
            return torch.empty(shape, dtype=kind, device=torch.device("cuda", device.ordinal))

    def copy(self, target: Any, source: Any, device: Device, stream: int) -> None:
        # A tensor that was made in inference mode can be written in no other.
        with self._on(device, stream), sys.modules["torch"].inference_mode():
            target.copy_(source)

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

    def current_stream(self, device: Device) -> tuple[int, object]:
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


NATIVE: Final[dict[str, _CuPy | _Torch]] = {"cupy": _CuPy(), "torch.cuda": _Torch()}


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
                loan = _Loan()
                weakref.finalize(
                    loan, _give_back, array, device, stream, os.getpid()
                ).atexit = False
                layout = layout_at(library.address(array), (nbytes,), None, _BYTE)
                return DeviceView(layout, device, loan)
    return DeviceView.scratch(nbytes, _BYTE, device, stream)


class _Loan:
    """The owner of scratch memory from a library."""


@functools.cache
def _home_stream(device: Device) -> int:
    """Never destroyed, since a library's cache goes on using the stream of a freed block."""
    return device.new_stream()


def _give_back(array: object, device: Device, stream: int, pid: int) -> None:
    if pid == os.getpid():
        with suppress(CudaError), device.in_background():
            Event(device, stream).precede(_home_stream(device))
