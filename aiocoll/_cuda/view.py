"""Device memory with the geometry of a NumPy array, and no way to read it from the host."""

import ctypes
import functools
import itertools
from collections.abc import Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from aiocoll._cuda.device import Allocation, Device, copy
from aiocoll._cuda.driver import Copy2D, call

_UNIFIED = 4
_MAX_PITCH = 2**31 - 1
_INVALID_VALUE = 1


def layout_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: np.dtype[Any]
) -> npt.NDArray[Any]:
    data = address or 256, False  # An empty array has no address, and NumPy wants one.
    fields = {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=fields))


@functools.lru_cache(maxsize=4096)
def shared_layout(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: np.dtype[Any]
) -> npt.NDArray[Any]:
    """`layout_at`, for arrays that come again and again. Its flags must not be changed."""
    return layout_at(address, shape, strides, dtype)


class DeviceView:
    """A view of device memory, which ``owner`` keeps alive.

    NumPy does the arithmetic of slices and overlaps on ``layout``, an array at the device's
    address. Reading that would crash, so it must never be printed, copied or passed on.
    """

    __slots__ = ("_address", "device", "layout", "owner")

    shape = property(attrgetter("layout.shape"))
    dtype = property(attrgetter("layout.dtype"))
    flags = property(attrgetter("layout.flags"))
    size = property(attrgetter("layout.size"))
    itemsize = property(attrgetter("layout.itemsize"))
    nbytes = property(attrgetter("layout.nbytes"))

    def __init__(
        self, layout: npt.NDArray[Any], device: Device, owner: object, address: int = 0
    ) -> None:
        self._address = address  # NumPy is slow to tell it.
        self.layout = layout
        self.device = device
        self.owner = owner

    @property
    def address(self) -> int:
        return self._address or self.layout.ctypes.data

    @classmethod
    def scratch(cls, count: int, dtype: np.dtype[Any], device: Device, stream: int) -> "DeviceView":
        memory = Allocation(device, count * dtype.itemsize, stream)
        return cls(layout_at(memory.address, (count,), None, dtype), device, memory)

    def view(self, dtype: npt.DTypeLike) -> "DeviceView":
        return DeviceView(self.layout.view(dtype), self.device, self.owner, self._address)

    def reshape(self, *shape: int) -> "DeviceView":
        if not self.layout.flags.c_contiguous:
            raise ValueError("only contiguous device memory can be reshaped")
        return DeviceView(self.layout.reshape(shape), self.device, self.owner, self._address)

    def ravel(self) -> "DeviceView":
        layout = self.layout
        return self if layout.strides == (layout.itemsize,) else self.reshape(layout.size)

    def is_block_of(self, whole: "DeviceView", index: int) -> bool:
        """Whether it is that one of the equal blocks of ``whole``. Both are contiguous."""
        return bool(self.address == whole.address + index * self.nbytes)

    def __getitem__(self, index: slice) -> "DeviceView":
        return self._with(self.layout[index])

    def __len__(self) -> int:
        return len(self.layout)

    def __iter__(self) -> Iterator["DeviceView"]:
        return (self._with(self.layout[row, ...]) for row in range(len(self)))

    def assign(self, source: "DeviceView", stream: int) -> None:
        """Queue a copy from a view of the same shape, not empty, with the driver alone.

        It may take a call for each row, so it is for arrays whose library is unknown.
        """
        every = zip(self.shape, self.layout.strides, source.layout.strides, strict=True)
        axes = [axis for axis in every if axis[0] > 1]
        width = self.itemsize
        while axes and axes[-1][1:] == (width, width):
            width *= axes.pop()[0]
        pitched = [axis for axis in axes if all(width <= step <= _MAX_PITCH for step in axis[1:])]
        rows, to_pitch, of_pitch = longest = max(pitched, default=(1, width, width))
        if pitched:
            axes.remove(longest)
        to, of = self.address, source.address
        for index in itertools.product(*(range(length) for length, _, _ in axes)):
            into = to + sum(at * axis[1] for at, axis in zip(index, axes, strict=True))
            out_of = of + sum(at * axis[2] for at, axis in zip(index, axes, strict=True))
            if pitched:
                request = Copy2D(srcDevice=out_of, srcPitch=of_pitch, WidthInBytes=width)
                request.dstDevice, request.dstPitch, request.Height = into, to_pitch, rows
                request.srcMemoryType = request.dstMemoryType = _UNIFIED
                described = ctypes.byref(request)
                with self.device.current():  # It may decline a pitch that it did not choose itself.
                    if call("cuMemcpy2DAsync_v2", described, stream, tolerating=_INVALID_VALUE):
                        continue
            for row in range(rows):
                copy(self.device, into + row * to_pitch, out_of + row * of_pitch, width, stream)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} at {self.address:#x} on {self.device}>"

    def _with(self, layout: npt.NDArray[Any]) -> "DeviceView":
        return DeviceView(layout, self.device, self.owner)
