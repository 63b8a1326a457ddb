"""The publisher's side: from a state's arrays to buckets."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll.lowlevel import storage_of
from aiocoll.weights._boxes import Box
from aiocoll.weights._bucketing import Bucket, Piece
from aiocoll.weights._casting import TEMPORARY_ELEMENTS, cast
from aiocoll.weights._layout import Entry, Layout, encode
from aiocoll.weights._states import describe, host_view, values_of


class Snapshot:
    """The arrays of one `publish`, which are not copied, and the CUDA streams current at it.

    Make it in the call, on the caller's thread: that is quick. Its methods are for a worker thread.

    Raises:
        TypeError: ``state`` is no mapping.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._values = values_of(state, "the state")
        self._entries: dict[str, Entry] = {}

    @functools.cached_property
    def on_gpu(self) -> bool:
        """Whether `pack` may wait for a GPU."""
        return any(gpu for _, _, gpu in self._values.values())

    def describe(self) -> Layout:
        """This rank's layout. Call it before `pack`. It is cheap enough for each publish.

        Raises:
            TypeError, ValueError: A value cannot be published. The message names it.
        """
        self._entries = describe(self._values, "the publisher's state", needs_data=True)
        return encode(self._entries.values())

    def pack(self, bucket: Bucket, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The ``bucket.nbytes`` bytes to send, on the host, for a bucket whose source is this rank.

        They are the start of ``buffer``, or else a view of the state's own memory, which may be
        read-only. Several threads may pack at once.
        """
        if len(bucket.pieces) == 1 and (view := self._bytes_of(bucket.pieces[0])) is not None:
            return view
        end = 0
        for piece in bucket.pieces:
            # What the buffer held before may be meant for another replica.
            buffer[end : piece.start] = 0
            end = piece.start + piece.nbytes
            self._copy(piece.item.source, piece.source, piece.within(buffer), piece.item.dtype)
        return buffer[: bucket.nbytes]

    def read(self, name: str, box: Box) -> NDArray[Any]:
        """A box of this rank's own array, contiguous and on the host."""
        (_, array, gpu), dtype = self._values[name], self._entries[name].dtype
        if not gpu:
            return np.ascontiguousarray(host_view(array, dtype, box))
        self._copy(name, box, values := np.empty(box.shape, storage_of(dtype)), dtype)
        return values

    def digest(self, name: str, box: Box) -> Iterator[NDArray[Any]]:
        """Host arrays that depend on every bit of a box. On the host they are its own elements."""
        _, array, gpu = self._values[name]
        if not gpu:
            return (self.read(name, part) for part in box.cut(TEMPORARY_ELEMENTS))
        gpu.wait()
        return gpu.digest(array[box.slices])

    def _copy(self, name: str, box: Box, target: NDArray[Any], target_dtype: str) -> None:
        (_, array, gpu), dtype = self._values[name], self._entries[name].dtype
        if gpu:
            gpu.wait()
            gpu.download(array[box.slices], dtype, target, target_dtype)
        else:
            cast(host_view(array, dtype, box), dtype, target, target_dtype)

    def _bytes_of(self, piece: Piece) -> NDArray[np.uint8] | None:
        """The piece's own memory, if it can be sent as it lies."""
        _, array, gpu = self._values[piece.item.source]
        if gpu or self._entries[piece.item.source].dtype != piece.item.dtype:
            return None
        view = host_view(array, piece.item.dtype, piece.source)
        return view.reshape(-1).view(np.uint8) if view.flags.c_contiguous else None
