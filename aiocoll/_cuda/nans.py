"""Keeps NaNs through a min or max that drops them: they are marked before it and restored after.

An array library's kernels do that on the GPU. With no library it goes through the host.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from aiocoll._arrays.dtypes import storage_of
from aiocoll._cuda.device import Device
from aiocoll._cuda.libraries import Library, scratch
from aiocoll._cuda.memory import SLAB_BYTES, DeviceMemory
from aiocoll._cuda.streams import SpareStream
from aiocoll.backend import Buffer

_log = logging.getLogger("aiocoll")

# As integers, so that every library writes the same NaN.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}
_NAN = {dtype: bits | bits >> 1 for dtype, bits in _INFINITY.items()}

_works: dict[tuple[Library, Device, str], bool] = {}


def has_kernels(library: Library, device: Device, dtypes: Collection[str]) -> bool | None:
    """None until `load_kernels` has tried them."""
    found = [_works.get((library, device, dtype)) for dtype in dtypes]
    return None if None in found else all(found)


def load_kernels(library: Library, device: Device, dtypes: Collection[str]) -> None:
    """On a worker. A kernel's first use may compile it or wait for the GPU, and cannot be ended."""
    stream = SpareStream(device)
    with device.in_background():
        room = scratch(256, device, stream.handle)
        for dtype in dtypes:
            values, flags = room[:128].view(storage_of(dtype)), room[128:]
            flags = flags[: values.size]
            try:
                library.mark_nans(values, dtype, flags, stream.handle)
                library.fill_where(values, flags, _NAN[dtype], stream.handle)
            except Exception as error:
                _log.warning("min and max of %s go through host memory, since %r", dtype, error)
                _works[library, device, dtype] = False
            else:
                _works[library, device, dtype] = True


class Nans:
    """Marks and restores NaNs in the order of a group's stream. A flag is a byte, 0 or 1."""

    def __init__(self, memory: DeviceMemory) -> None:
        self.library: Library | None = None
        self._memory = memory

    def mark(self, values: Buffer, flags: Buffer) -> None:
        memory, dtype = self._memory, values.dtype
        if self.library is not None:
            return self.library.mark_nans(values.array, dtype, flags.array, memory.stream)
        with self._chunks(values, flags) as chunks:
            for part, bits, its_flags, marks in chunks:
                memory.copy(bits, part)
                memory.drain()
                np.greater(bits & np.iinfo(bits.dtype).max, _INFINITY[dtype], out=marks)
                memory.copy(its_flags, marks)

    def restore(self, values: Buffer, flags: Buffer) -> None:
        memory, nan = self._memory, _NAN[values.dtype]
        if self.library is not None:
            return self.library.fill_where(values.array, flags.array, nan, memory.stream)
        with self._chunks(values, flags) as chunks:
            for part, bits, its_flags, marks in chunks:
                memory.copy(marks, its_flags)
                memory.drain()
                if marks.any():
                    memory.copy(bits, part)
                    memory.drain()
                    bits[marks] = nan
                    memory.copy(part, bits)

    @contextmanager
    def _chunks(self, values: Buffer, flags: Buffer) -> Iterator[list[tuple[Any, Any, Any, Any]]]:
        """Parts of the values and of the flags, each followed by its place on the host."""
        itemsize, half = values.array.itemsize, SLAB_BYTES // 2
        width, chunks = half // itemsize, []
        with self._memory.slab() as slab:
            bits, marks = slab[:half].view(f"i{itemsize}"), slab[half:].view(bool)
            for at in range(0, values.count, width):
                part, its_flags = values.array[at : at + width], flags.array[at : at + width]
                chunks.append((part, bits[: part.size], its_flags, marks[: part.size]))
            yield chunks
