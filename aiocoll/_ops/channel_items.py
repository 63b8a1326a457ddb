"""The plans that move a channel's items, whose receiver does not know what kind comes next."""

import itertools

import numpy as np

from aiocoll._arrays.adapter import library_of
from aiocoll._arrays.libraries import ON_CUDA
from aiocoll._core.outcomes import Received
from aiocoll._ops import p2p
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan, RankInfo
from aiocoll.backend import Call

# A message up to this size always travels with its match: Log::kAlwaysRoom.
_INLINE_BYTES = 4096
# Objects take another route than arrays, and a receive has chosen its route before it meets a
# send. So a larger object is announced in its place, and follows under a tag of its own.
_ANNOUNCEMENT = "announcement "
_announcements = itertools.count()


def is_array(item: object) -> bool:
    """Whether it arrives as the same kind of array. bytes, for one, are an object."""
    return type(item) is np.ndarray or library_of(item) != "numpy"


def is_batch(item: object) -> bool:
    """Whether it is a plain list or dict of arrays in one kind of memory."""
    if type(item) is dict and all(type(key) is str and key.isprintable() for key in item):
        item = list(item.values())
    if type(item) is not list and type(item) is not tuple:
        return False
    return all(map(is_array, item)) and len({library_of(each) in ON_CUDA for each in item}) == 1


def send_object(operands: Operands, item: object, dst: int, tag: bytes) -> Plan[None]:
    call = yield from p2p.pack_object(operands, item, dst)
    if sum(buffer.nbytes for buffer in call.inputs) > _INLINE_BYTES:
        number = next(_announcements)
        yield Call("send", peer=dst, signature=f"{_ANNOUNCEMENT}{number}", encrypted=True)
        call.key = b"%s/%d" % (tag, number)
    yield call


class Reader:
    """Makes the plans that receive one rank's items. Any thread may post those."""

    has_gpu = False
    _caller: Operands | None = None

    def __init__(self, info: RankInfo, src: int) -> None:
        self._info, self._src = info, src

    def note_caller(self) -> None:
        """New CUDA arrays are for this thread's device and streams, whichever thread makes them."""
        self.has_gpu = self._info.gpu.note_caller()
        if self.has_gpu and self._info.gpu.ordinal is not None:
            caller = Operands(self._info, None)
            caller.expect(None)
            self._caller = caller

    def receive(self, tag: bytes) -> Plan[object]:
        """Resolves to the item, or to the outcome of a receive that has met none."""
        received = yield Call("recv", peer=self._src)
        if type(received) is not Received:
            return received
        if (array := p2p.numpy_array_in(received)) is not None:
            return array
        operands = Operands(self._info, None)
        if self._caller is not None:
            operands.gpu.share_streams(self._caller.gpu)
        if received.signature.startswith("array"):
            return (yield from p2p.unpack_arrays(operands, received, None))
        if received.signature.startswith(_ANNOUNCEMENT):
            key = b"%s/%d" % (tag, int(received.signature.removeprefix(_ANNOUNCEMENT)))
            received = yield Call("recv", peer=self._src, key=key, encrypted=True)
            if type(received) is not Received:
                return received
        return (yield from p2p.unpack_object(operands, received, None))

    def receive_nothing(self) -> Plan[object]:
        """Matches no item, so that a send which meets it fails. Resolves to its outcome."""
        return (yield Call("recv", peer=self._src, signature="nothing, as the channel is not open"))
