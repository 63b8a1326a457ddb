"""The arguments of a served call, in the form in which a batch of announcements carries them."""

from typing import Any

import anyio.to_thread
import numpy as np

from aiocoll._arrays.adapter import Array
from aiocoll._arrays.dtypes import storage_of
from aiocoll._core.future import Future
from aiocoll._ops import codec
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import RankInfo

_MOST_BYTES = 16_384
_LIBRARIES = "numpy", "torch"


def pack(info: RankInfo, args: tuple[Any, ...]) -> tuple[list[Any] | None, list[Array]]:
    """What to announce, and the arrays among the arguments. Raises if they cannot be sent.

    The first is the encoded object, and then a copy of each array. It is None if they need a
    broadcast of their own: they are large, on a GPU, or yet to be written.
    """
    operands = Operands(info, None)
    try:
        encoded, arrays = codec.encode(operands, args, "args")
        room = _MOST_BYTES - len(encoded)
        for array in arrays:
            if array.library not in _LIBRARIES or not array.plain:
                return None, arrays
            room -= array.data.nbytes
        if room < 0 or (arrays and next(operands.claim(), None) is not None):
            return None, arrays
        return [encoded, *[array.data.tobytes() for array in arrays]], arrays
    finally:
        operands.release()


def users_of(info: RankInfo, arrays: list[Array]) -> list[Future[Any]]:
    """The unfinished operations that read or write any of these."""
    claim = info.native.claim(None, [(array.layout, True) for array in arrays], False)
    return [each for each in claim[1] if not each.done()]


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
