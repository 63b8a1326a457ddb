"""The suite's arrays on a GPU. Work on them is queued on the default stream, and not waited for."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from aiocoll._core.errors import BackendUnavailableError
from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.reference import Array, dtype_of, expect


class _GpuArrays(Arrays):
    widens_halves = divides_last = False
    _upload: Callable[[Array], Any]

    def __init__(self, library: Any, process: int, count: int) -> None:
        if not count:
            raise RuntimeError("it sees no GPU")
        self._library, self._ordinal = library, process % count
        self.device = f"cuda:{self._ordinal}"

    def make(self, values: Array) -> Any:
        values = values.copy()
        return self.view(self._upload(values.reshape(-1).view(np.uint8)), 0, values)

    def protect(self, array: Any) -> None:
        pass


class _Torch(_GpuArrays):
    layouts = ("plain", "strided", "fortran", "column")

    def __init__(self, torch: Any, process: int) -> None:
        super().__init__(torch, process, torch.cuda.is_available() and torch.cuda.device_count())
        torch.cuda.set_device(self._ordinal)
        self._upload = lambda data: torch.from_numpy(data).to(self.device)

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


class _CuPy(_GpuArrays):
    layouts = ("plain", "strided", "reversed", "fortran", "column")

    def __init__(self, cupy: Any, process: int) -> None:
        super().__init__(cupy, process, cupy.cuda.runtime.getDeviceCount())
        cupy.cuda.Device(self._ordinal).use()
        self._upload = cupy.asarray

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


def find_gpu_arrays(process: int) -> Arrays:
    """CuPy comes first, since many a torch has no CUDA and takes seconds to say so."""
    reasons = []
    for name, kind in ("cupy", _CuPy), ("torch", _Torch):
        try:
            return kind(importlib.import_module(name), process)
        except Exception as error:
            reasons.append(f"{name}: {error}")
    raise BackendUnavailableError(
        f"checking CUDA arrays needs a GPU, and CuPy or a CUDA torch ({'; '.join(reasons)}). "
        "Check nvidia-smi, and install aiocoll with its `cu12` or `cu13` extra"
    )
