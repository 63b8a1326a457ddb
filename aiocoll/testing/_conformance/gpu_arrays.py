"""The suite's arrays on a GPU. Work on them is queued on the default stream, and not waited for."""

import importlib
from typing import Any

import numpy as np

from aiocoll._core.errors import BackendUnavailableError
from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.reference import Array, dtype_of, expect


class _GpuArrays(Arrays):
    widens_halves = divides_last = False

    def __init__(self, library: Any, count: int) -> None:
        if not count:
            raise RuntimeError("it sees no GPU")
        self._library, self._count, self._ordinal = library, count, 0

    def settle(self, process: int) -> None:
        self._ordinal = process % self._count
        self.device = f"cuda:{self._ordinal}"

    def make(self, values: Array) -> Any:
        values = values.copy()
        return self.view(self._upload(values.reshape(-1).view(np.uint8)), 0, values)

    def protect(self, array: Any) -> None:
        pass

    def _upload(self, data: Array) -> Any:
        raise NotImplementedError


class _Torch(_GpuArrays):
    layouts = ("plain", "strided", "fortran", "column")

    def __init__(self, torch: Any) -> None:
        super().__init__(torch, torch.cuda.is_available() and torch.cuda.device_count())

    def settle(self, process: int) -> None:
        super().settle(process)
        self._library.cuda.set_device(self._ordinal)

    def has(self, dtype: str) -> bool:
        return hasattr(self._library, dtype)

    def read(self, array: Any) -> Array:
        torch = self._library
        expect("the type of the array", type(array), torch.Tensor)
        expect("the device of the array", str(array.device), self.device)
        values = np.empty(tuple(array.shape), dtype_of(str(array.dtype).removeprefix("torch.")))
        if values.size:
            data = torch.from_numpy(values.reshape(-1).view(np.uint8))
            data.view(array.dtype).view(values.shape).copy_(array)
        return values

    def fill(self, array: Any, value: int) -> None:
        array.fill_(value)

    def view(self, block: Any, offset: int, like: Array) -> Any:
        dtype, unit = getattr(self._library, like.dtype.name), like.itemsize
        if not like.size:
            return self._library.empty(like.shape, dtype=dtype, device=self.device)
        whole = block[: len(block) // unit * unit].view(dtype)
        return whole.as_strided(like.shape, [step // unit for step in like.strides], offset // unit)

    def _upload(self, data: Array) -> Any:
        return self._library.from_numpy(data).to(self.device)


class _CuPy(_GpuArrays):
    layouts = ("plain", "strided", "reversed", "fortran", "column")

    def __init__(self, cupy: Any) -> None:
        super().__init__(cupy, cupy.cuda.runtime.getDeviceCount())

    def settle(self, process: int) -> None:
        super().settle(process)
        self._library.cuda.Device(self._ordinal).use()

    def has(self, dtype: str) -> bool:
        """Only some releases have kernels for bfloat16, and copying a view needs one."""
        if dtype == "bfloat16":
            return int(self._library.__version__.partition(".")[0]) >= 14
        return not dtype.startswith("float8")

    def read(self, array: Any) -> Array:
        expect("the type of the array", type(array), self._library.ndarray)
        expect("the device of the array", array.device.id, self._ordinal)
        values: Array = array.get()
        return values

    def fill(self, array: Any, value: int) -> None:
        with array.device:  # Callbacks come on any thread.
            array.fill(value)

    def view(self, block: Any, offset: int, like: Array) -> Any:
        if not like.size:
            return self._library.empty(like.shape, like.dtype)
        return self._library.ndarray(like.shape, like.dtype, block.data + offset, like.strides)

    def _upload(self, data: Array) -> Any:
        return self._library.asarray(data)


def find_gpu_arrays() -> Arrays:
    """CuPy comes first, since many a torch has no CUDA and takes seconds to say so."""
    reasons = []
    for name, kind in ("cupy", _CuPy), ("torch", _Torch):
        try:
            return kind(importlib.import_module(name))
        except Exception as error:
            reasons.append(f"{name}: {error}")
    raise BackendUnavailableError(
        f"checking CUDA arrays needs a GPU, and CuPy or a CUDA torch ({'; '.join(reasons)}). "
        "Check nvidia-smi, and install aiocoll with its `cu12` or `cu13` extra"
    )
