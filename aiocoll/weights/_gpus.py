"""Copies between host buffers and the CUDA arrays of torch and CuPy, and digests of those arrays.

They run on a stream of their own, so that they neither wait for the model's later kernels nor
hold them up.
"""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll.lowlevel import once, storage_of
from aiocoll.weights._boxes import Box, Ints
from aiocoll.weights._casting import TEMPORARY_ELEMENTS, cast

# A digest reads an array as integers of up to 32 bits. Each takes up to 12 bytes of GPU memory.
_WORD_BYTES, _MOST_WORDS = 4, 1 << 22
_ROW_WORDS = 4096
# They are odd, so a row's sum shows any change of one word. It misses at most one in 2**32 others.
_FACTORS = np.frombuffer(hashlib.shake_128().digest(8 * _ROW_WORDS), np.int64) | 1


class GpuCopier(ABC):
    """Copies to and from one library's arrays on one GPU.

    `mark` is for the user's thread. The rest block, and are for a worker.
    """

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._stream: Any = None
        self._event: Any = None

    @abstractmethod
    def mark(self) -> None:
        """Note the current stream as the user's, and the work that is on it now."""

    def wait(self) -> None:
        """Wait for the work that `mark` noted."""
        self._event.synchronize()

    @abstractmethod
    def empty(self, shape: Ints, dtype: Any) -> Any:
        """A new array, which belongs to the user's stream.

        Its memory may be that of a dropped array, which kernels on that stream have yet to read.
        So uploads follow them.
        """

    @abstractmethod
    def download(self, source: Any, source_dtype: str, target: NDArray[Any], dtype: str) -> None:
        """Copy to the host, as ``dtype``."""

    @abstractmethod
    def upload(self, source: NDArray[Any], dtype: str, target: Any, target_dtype: str) -> None:
        """Copy elements of ``dtype`` from the host, and wait until they are there."""

    def digest(self, source: Any) -> Iterator[NDArray[Any]]:
        """Short host arrays that depend on every bit of ``source``, and on no stride or library.

        The GPU multiplies each row of words by fixed random factors, and sums it modulo 2**64.
        The words after the last whole row come as they are.
        """
        size = min(source.itemsize, _WORD_BYTES)
        for box in Box.of(tuple(source.shape)).cut(_MOST_WORDS * size // source.itemsize):
            yield from self._sum_rows(source[box.slices], f"int{8 * size}")

    @abstractmethod
    def _sum_rows(self, source: Any, word_dtype: str) -> list[NDArray[Any]]:
        """`_row_sums` of its elements in C order, on the host."""


def _row_sums(words: Any, factors: Any) -> tuple[Any, Any]:
    """The sum of each whole row, and the words that are left."""
    rows = len(words) // _ROW_WORDS
    end = rows * _ROW_WORDS
    return (words[:end].reshape(rows, _ROW_WORDS) * factors).sum(1), words[end:]


class TorchCopier(GpuCopier):
    def mark(self) -> None:
        cuda = sys.modules["torch"].cuda
        self._stream = cuda.current_stream(self._ordinal)
        self._event = self._stream.record_event(cuda.Event(blocking=True))

    def empty(self, shape: Ints, dtype: Any) -> Any:
        torch = sys.modules["torch"]
        with self._on(self._stream):
            array = torch.empty(shape, dtype=dtype, device=torch.device("cuda", self._ordinal))
            _torch_stream(self._ordinal).wait_stream(self._stream)
        return array

    def download(self, source: Any, source_dtype: str, target: NDArray[Any], dtype: str) -> None:
        torch = sys.modules["torch"]
        kind = getattr(torch, dtype)
        with self._on(_torch_stream(self._ordinal)):
            # Left to copy_, the cast would run on the host, in torch's thread pool.
            torch.from_numpy(target).view(kind).copy_(source.detach().to(kind))

    def upload(self, source: NDArray[Any], dtype: str, target: Any, target_dtype: str) -> None:
        torch = sys.modules["torch"]
        # torch warns of an array that is read-only.
        values = torch.from_numpy(np.require(source, requirements="W")).view(getattr(torch, dtype))
        with self._on(stream := _torch_stream(self._ordinal)):
            if dtype == target_dtype:
                target.copy_(values)
            else:
                for box in Box.of(source.shape).cut(TEMPORARY_ELEMENTS):
                    target[box.slices].copy_(values[box.slices].to(target.device))
            stream.synchronize()

    def _sum_rows(self, source: Any, word_dtype: str) -> list[NDArray[Any]]:
        torch, device = sys.modules["torch"], source.device
        with self._on(_torch_stream(self._ordinal)):
            # The copy resolves a conjugate view, and has the stride that a narrower view needs.
            flat = torch.empty(source.numel(), dtype=source.dtype, device=device)
            flat.view(source.shape).copy_(source.detach())
            words = flat.view(getattr(torch, word_dtype))
            factors = torch.from_numpy(_FACTORS).to(device)
            return [each.cpu().numpy() for each in _row_sums(words, factors)]

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        cuda = sys.modules["torch"].cuda
        # Leaving a stream sets the device from before, and would start a context on an unused one.
        with cuda.device(self._ordinal), cuda.stream(stream):
            yield


class CupyCopier(GpuCopier):
    """It casts on the host, since CuPy has bfloat16 only in some builds."""

    def mark(self) -> None:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(self._ordinal):
            stream = cuda.get_current_stream()
            self._event = stream.record(cuda.Event(block=True, disable_timing=True))
        # To a worker, the per-thread stream would be its own. The legacy stream follows them all.
        self._stream = cuda.Stream.null if stream == cuda.Stream.ptds else stream

    def empty(self, shape: Ints, dtype: Any) -> Any:
        own = self._enter()
        with self._stream:
            array = sys.modules["cupy"].empty(shape, dtype)
            own.wait_event(self._stream.record())
        return array

    def download(self, source: Any, source_dtype: str, target: NDArray[Any], dtype: str) -> None:
        with self._enter():
            for box in Box.of(target.shape).cut(TEMPORARY_ELEMENTS):
                values = source[box.slices].get().view(storage_of(source_dtype))
                cast(values, source_dtype, target[box.slices], dtype)

    def upload(self, source: NDArray[Any], dtype: str, target: Any, target_dtype: str) -> None:
        cupy = sys.modules["cupy"]
        with self._enter() as stream:
            for box in Box.of(source.shape).cut(TEMPORARY_ELEMENTS):
                values = np.empty(box.shape, storage_of(target_dtype))
                cast(source[box.slices], dtype, values, target_dtype)
                cupy.copyto(target[box.slices], cupy.asarray(values.view(target.dtype)))
            stream.synchronize()

    def _sum_rows(self, source: Any, word_dtype: str) -> list[NDArray[Any]]:
        cupy = sys.modules["cupy"]
        with self._enter():
            words = cupy.ascontiguousarray(source).ravel().view(word_dtype)
            return [each.get() for each in _row_sums(words, cupy.asarray(_FACTORS))]

    def _enter(self) -> Any:
        """Choose the device for good, as going back would start a context on GPU 0."""
        sys.modules["cupy"].cuda.Device(self._ordinal).use()
        return _cupy_stream(self._ordinal)


# One stream for each GPU, since the libraries cache freed temporaries for each stream.
@once
def _torch_stream(ordinal: int) -> Any:
    return sys.modules["torch"].cuda.Stream(ordinal)


@once
def _cupy_stream(ordinal: int) -> Any:
    return sys.modules["cupy"].cuda.Stream(non_blocking=True)
