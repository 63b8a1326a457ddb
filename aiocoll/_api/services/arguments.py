"""The arguments of a served call, in the form in which a batch of announcements carries them."""

from typing import Any

import anyio.to_thread
import numpy as np

from aiocoll._arrays.adapter import Array
from aiocoll._arrays.dtypes import storage_of
from aiocoll._ops import codec
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import RankInfo

_MOST_BYTES = 16_384
_LIBRARIES = "numpy", "torch"


def pack(info: RankInfo, args: tuple[Any, ...]) -> list[Any] | None:
    """The encoded object, and then a copy of each array. Raises if they cannot be sent.

    None if they need a broadcast of their own: they are large, on a GPU, or yet to be written.
    """
    operands = Operands(info, None)
    try:
        encoded, arrays = codec.encode(operands, args, "args")
        room = _MOST_BYTES - len(encoded)
        for array in arrays:
            if array.library not in _LIBRARIES or not array.plain:
                return None
            room -= array.data.nbytes
        if room < 0 or (arrays and next(operands.claim(), None) is not None):
            return None
        return [encoded, *[array.data.tobytes() for array in arrays]]
    finally:
        operands.release()


async def unpack(info: RankInfo, packed: list[bytearray]) -> Any:
    parcel = codec.Parcel(memoryview(packed[0]))
    arrays = [
        Array(np.ndarray(each.shape, storage_of(each.dtype), data), each.dtype, each.library)
        for each, data in zip(parcel.descriptions, packed[1:], strict=True)
    ]
    plan: Any = parcel.open(Operands(info, None), arrays, None)
    try:
        step = next(plan)
        while True:  # Such as importing torch.
            step = plan.send(await anyio.to_thread.run_sync(step))
    except StopIteration as stop:
        return stop.value
