"""Makes and copies the CUDA arrays of torch and CuPy, on a given stream.

Of torch it uses ``empty``, ``device``, ``inference_mode``, the dtypes, ``Tensor.copy_``, and from
``torch.cuda``: ``is_available``, ``is_initialized``, ``current_stream``, ``default_stream``,
``ExternalStream``, ``stream`` and ``Stream.cuda_stream``.

Of CuPy it uses ``empty``, ``copyto``, and from ``cupy.cuda``: ``Device``, ``get_current_stream``,
``Stream.null``, ``Stream.from_external`` (before CuPy 14, ``ExternalStream``), ``Stream.use`` and
``Stream.ptr``.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Final

from aiocoll._arrays.dtypes import numpy_dtype
from aiocoll._arrays.libraries import imported
from aiocoll._cuda.device import Device
from aiocoll._cuda.driver import LEGACY_STREAM


class _Torch:
    """The CUDA tensors and streams of torch."""

    def usable(self) -> bool:
        torch = imported("torch")
        return torch is not None and bool(torch.cuda.is_available())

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

    def _on(self, device: Device, stream: int) -> Any:
        cuda = sys.modules["torch"].cuda
        if stream in (0, LEGACY_STREAM):  # ExternalStream(0) would take one from torch's pool.
            return cuda.stream(cuda.default_stream(device.ordinal))
        return cuda.stream(cuda.ExternalStream(stream, device=device.ordinal))


class _CuPy:
    """The arrays and streams of CuPy."""

    def usable(self) -> bool:
        return imported("cupy") is not None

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
        with cuda.Device(device.ordinal):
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
