"""The subscriber's side: from buckets to arrays that are laid out as ``like`` is."""

import functools
import math
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocoll.lowlevel import storage_of
from aiocoll.weights._boxes import Ints
from aiocoll.weights._bucketing import Bucket, Bucketing, Item, aligned
from aiocoll.weights._casting import cast
from aiocoll.weights._gpus import GpuCopier
from aiocoll.weights._layout import Layout, encode
from aiocoll.weights._states import Value, describe, values_of, wrapper_of


class _Form(NamedTuple):
    """How to make one value of an update."""

    shape: Ints
    """That of this rank's own array."""
    dtype: str
    library_dtype: Any
    gpu: GpuCopier | None
    wrap: Callable[[Any], Any] | None

    @classmethod
    def of(cls, value: Value, dtype: str) -> "_Form":
        given, array, gpu = value
        return cls(tuple(array.shape), dtype, array.dtype, gpu, wrapper_of(given))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * storage_of(self.dtype).itemsize

    def value(self, array: Any) -> Any:
        """What the user gets for a GPU array, or a host array as `storage_of` holds its dtype."""
        if not self.gpu:
            if not isinstance(self.library_dtype, np.dtype):
                array = sys.modules["torch"].from_numpy(array)
            if array.dtype != self.library_dtype:
                array = array.view(self.library_dtype)
        return self.wrap(array) if self.wrap else array


class _Arrangement:
    """One rank's part of a bucketing, and where its host arrays lie in one flat allocation.

    They lie in the order in which they arrive, so that most buckets are a slice of it.
    """

    def __init__(self, forms: dict[str, _Form], bucketing: Bucketing, rank: int) -> None:
        self.bucketing, self.rank = bucketing, rank
        self.forms = {
            item: forms[item.names[0]] for item in bucketing.items if item.names[0] in forms
        }
        buckets = [bucket for bucket in bucketing.buckets if rank in bucket.destinations]
        self.pieces = Counter(piece.item for bucket in buckets for piece in bucket.pieces)
        self.starts: dict[Item, int] = {}
        self.nbytes = 0
        for item in self.pieces:
            if not (form := self.forms[item]).gpu:
                self.starts[item] = self.nbytes
                self.nbytes += aligned(form.nbytes)
        self.places = {bucket.index: self._place(bucket) for bucket in buckets}

    def _place(self, bucket: Bucket) -> int | None:
        """Where the bucket's bytes, with the padding between its pieces, can lie as they are."""
        places = set()
        for number, piece in enumerate(bucket.pieces, 1):
            form = self.forms[piece.item]
            position = piece.target.position_in(form.shape)
            if form.gpu or form.dtype != piece.item.dtype or position is None:
                return None
            start = position * storage_of(form.dtype).itemsize
            padded = number < len(bucket.pieces) and piece.nbytes != aligned(piece.nbytes)
            ends_array = start + piece.nbytes == form.nbytes and start == aligned(start)
            if padded and not ends_array:
                return None
            places.add(self.starts[piece.item] + start - piece.start)
        return places.pop() if len(places) == 1 else None


class Template:
    """How ``like`` is laid out. Make one for each subscriber.

    Make it on the caller's thread: that is quick, and an update's CUDA arrays belong to the streams
    that are current there. A meta tensor stands for one on the host, or in a DTensor for one on its
    mesh's kind of device.

    Raises:
        TypeError: ``like`` is no mapping.
    """

    def __init__(self, like: Mapping[str, Any]) -> None:
        self._values = values_of(like, "like")
        self._forms: dict[str, _Form] = {}
        self._arranged: _Arrangement | None = None
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=1)

    @functools.cached_property
    def layout(self) -> Layout:
        """This rank's layout. Read it first on a worker thread, which lets go of ``like``'s arrays.

        Raises:
            TypeError, ValueError: A value cannot be received. The message names it.
        """
        entries = describe(self._values, "the subscriber's like", needs_data=False)
        self._forms = {
            name: _Form.of(value, entries[name].dtype) for name, value in self._values.items()
        }
        self._values = {}
        return encode(entries.values())

    @functools.cached_property
    def on_gpu(self) -> bool:
        """Whether an `Assembly` may wait for a GPU. Read `layout` first."""
        return any(form.gpu for form in self._forms.values())

    def _arrange(self, bucketing: Bucketing, rank: int) -> _Arrangement:
        last = self._arranged
        if last is None or last.bucketing is not bucketing or last.rank != rank:
            last = self._arranged = _Arrangement(self._forms, bucketing, rank)
        return last

    def _allocate(self, nbytes: int) -> NDArray[np.uint8]:
        """Aligned memory: a dropped update's if possible, as new pages cost more than a copy."""
        memory, padded = None, nbytes + aligned(1)
        with suppress(IndexError):
            memory = self._spare.pop()
        if memory is None or len(memory) != padded:
            memory = np.empty(padded, np.uint8)
        start = aligned(memory.ctypes.data) - memory.ctypes.data
        # Its base is no array, so NumPy makes each view refer to the loan, and not to the memory.
        loan = np.frombuffer(memory.data, np.uint8, nbytes, start)
        weakref.finalize(loan, self._spare.append, memory).atexit = False
        return loan


class Assembly:
    """One update while it arrives at one rank of a replica. To abandon it, drop it.

    Make it, and call `unpack` and `finish`, on a worker thread, one call at a time. An update's
    memory serves a later one only when nothing refers to its arrays or to a `place` any more, so
    the caller has no buffers to swap.

    Args:
        stream: Keep no tensor once `unpack` has returned it, and make each only when it is needed.
    """

    def __init__(
        self, template: Template, bucketing: Bucketing, rank: int, *, stream: bool = False
    ) -> None:
        self._names = template._forms.keys()
        self._arranged = arranged = template._arrange(bucketing, rank)
        self._missing = arranged.pieces.copy()
        self._waiting = deque(arranged.forms)
        self._arrays: dict[Item, Any] = {}
        self._state: dict[str, Any] = {}
        self._flat = None if stream else template._allocate(arranged.nbytes)
        if not stream:
            # Each new GPU array makes the next upload wait for the user's stream, so do that once.
            for item, form in arranged.forms.items():
                if form.gpu:
                    self._array(item)

    def place(self, bucket: Bucket) -> NDArray[np.uint8] | None:
        """The update's own memory, if the bucket can be received straight into it.

        It is quick, and for any thread. Those bytes stay as they came, so they can be passed on.
        """
        if self._flat is None or (start := self._arranged.places[bucket.index]) is None:
            return None
        return self._flat[start : start + bucket.nbytes]

    def unpack(self, bucket: Bucket, data: NDArray[np.uint8]) -> list[tuple[str, Any]]:
        """Take in a bucket, and return the tensors that are now complete, with their names.

        Call it once for each bucket that has this rank among its destinations, in bucket
        order. ``data`` starts with the bucket's bytes, and is free again on return. It may be the
        very array that `place` gave: then nothing is copied.
        """
        if (place := self.place(bucket)) is None:
            for piece in bucket.pieces:
                form, source = self._arranged.forms[piece.item], piece.within(data)
                target = self._array(piece.item)[piece.target.slices]
                copy = form.gpu.upload if form.gpu else cast
                copy(source, piece.item.dtype, target, form.dtype)
        elif not np.may_share_memory(place, data):
            np.copyto(place, data[: bucket.nbytes])
        self._missing.subtract(piece.item for piece in bucket.pieces)
        return self._complete()

    def finish(self) -> list[tuple[str, Any]]:
        """After the last bucket, the tensors that `unpack` has not returned, such as empty ones."""
        complete = self._complete()
        if self._waiting:
            raise RuntimeError(f"the update lacks a part of {self._waiting[0].names[0]!r}")
        return complete

    def state(self) -> dict[str, Any]:
        """After `finish`, the whole update in ``like``'s order. Not with ``stream``."""
        return {name: self._state[name] for name in self._names}

    def _array(self, item: Item) -> Any:
        if item not in self._arrays:
            form, start = self._arranged.forms[item], self._arranged.starts.get(item)
            if form.gpu:
                array = form.gpu.empty(form.shape, form.library_dtype)
            elif self._flat is None or start is None:
                array = np.empty(form.shape, storage_of(form.dtype))
            else:
                array = self._flat[start : start + form.nbytes].view(storage_of(form.dtype))
                array = array.reshape(form.shape)
            self._arrays[item] = array
        return self._arrays[item]

    def _complete(self) -> list[tuple[str, Any]]:
        """The next tensors in the replica's order. A tied name comes straight after its first."""
        complete: list[tuple[str, Any]] = []
        while self._waiting and not self._missing[self._waiting[0]]:
            item = self._waiting.popleft()
            value = self._arranged.forms[item].value(self._array(item))
            del self._arrays[item]
            complete += [(name, value) for name in item.names]
        if self._flat is not None:
            self._state.update(complete)
        return complete
