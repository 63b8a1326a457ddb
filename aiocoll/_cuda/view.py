"""Device memory with the geometry of a NumPy array, and no way to read it from the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from aiocoll._cuda.device import Allocation, Device


class _Exporter:
    """Makes NumPy build an array at any address."""

    def __init__(
        self, address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, typestr: str
    ) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address or 256, False),  # An empty array has none, and NumPy wants one.
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
        }


class DeviceView:
    """A view of device memory, which ``owner`` keeps alive.

    NumPy does the arithmetic of slices and overlaps on ``layout``, an array at the device's
    address. Reading that would crash, so it must never be printed, copied or passed on.
    """

    __slots__ = ("device", "layout", "owner")

    def __init__(self, layout: npt.NDArray[Any], device: Device, owner: object) -> None:
        self.layout = layout
        self.device = device
        self.owner = owner

    @classmethod
    def at(
        cls,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: np.dtype[Any],
        device: Device,
        owner: object,
    ) -> "DeviceView":
        return cls(np.asarray(_Exporter(address, shape, strides, dtype.str)), device, owner)

    @classmethod
    def scratch(cls, count: int, dtype: np.dtype[Any], device: Device, stream: int) -> "DeviceView":
        memory = Allocation(device, count * dtype.itemsize, stream)
        return cls.at(memory.address, (count,), None, dtype, device, memory)

    @property
    def address(self) -> int:
        return int(self.layout.ctypes.data)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def flags(self) -> Any:
        return self.layout.flags

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def itemsize(self) -> int:
        return self.layout.itemsize

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def view(self, dtype: npt.DTypeLike) -> "DeviceView":
        return self._with(self.layout.view(dtype))

    def reshape(self, *shape: int) -> "DeviceView":
        if not self.layout.flags.c_contiguous:
            raise ValueError("only contiguous device memory can be reshaped")
        return self._with(self.layout.reshape(shape))

    def ravel(self) -> "DeviceView":
        return self.reshape(self.size)

    def __getitem__(self, index: slice) -> "DeviceView":
        return self._with(self.layout[index])

    def __len__(self) -> int:
        return len(self.layout)

    def __iter__(self) -> Iterator["DeviceView"]:
        return (self._with(self.layout[row, ...]) for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} at {self.address:#x} on {self.device}>"

    def _with(self, layout: npt.NDArray[Any]) -> "DeviceView":
        return DeviceView(layout, self.device, self.owner)
