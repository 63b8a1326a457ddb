"""Where one operation's arrays are, and the steps that differ between the host and a GPU."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from aiocoll import _native
from aiocoll._arrays.adapter import Array, Description, adapt, library_of, new_array, present
from aiocoll._arrays.fusion import require_apart
from aiocoll._arrays.libraries import ON_CUDA, import_quietly, imported, makers
from aiocoll._core.future import (
    PEEK,
    Future,
    Handoff,
    Promise,
    StreamUse,
    all_settled,
    first_settled,
)
from aiocoll._core.threads import run_alone, run_soon
from aiocoll._ops.steps import NOTHING, Plan, RankInfo, Refused, Staged
from aiocoll.backend import Call

if TYPE_CHECKING:
    from aiocoll._cuda.arrays import GpuArrays

_MAX_DTYPE_BYTES = 7000  # It has to fit in a signature.


class Fresh(Struct):
    """A result made of new arrays, each to be given in its library: one array, or a list."""

    arrays: Sequence[Array]
    libraries: Sequence[str]
    single: bool = False

    def shaped(self, presented: list[Any]) -> object:
        return presented[0] if self.single else presented


class EarlyResult(Promise[Handoff]):
    """Resolves when an operation's work is on the stream. It tells when somebody waits for that."""

    _wanted = False
    _on_wanted: Callable[[], object] | None = None

    def when_wanted(self, callback: Callable[[], object] | None) -> None:
        """It may be called more than once."""
        self._on_wanted = callback
        if self._wanted and callback is not None:
            callback()

    def _drive(self, mode: int) -> None:
        self._wanted |= mode != PEEK
        if mode != PEEK and (callback := self._on_wanted) is not None:
            callback()


class _Free(Promise[None]):
    """Resolves when an operation no longer uses its memory."""

    handoff: Promise[Handoff] | None = None
    scope: Any = None


class Operands:
    """One operation's arrays. Its plan adapts, stages and claims them before it first yields."""

    on_cuda: bool | None = None
    suffix = ""
    """For a signature. It leaves out which GPU, as ranks differ in that."""
    handoff: EarlyResult | None = None
    """For `Future.on_stream`."""
    scope: Any = None
    """The `ThreadScope` that the operation is in, if any."""
    other_scopes: Sequence[Any] = ()
    """Those of the unfinished calls that it would race with."""
    _gpu: "GpuArrays | None" = None
    _first = ""
    _claim: object = None
    _pins: object = None
    _free: _Free | None = None
    _earlier: Future[None] | None = None
    _unpacked: Sequence[tuple[Array, Array]] | None = None

    def __init__(self, info: RankInfo, stream: object) -> None:
        self.info = info
        self._stream = stream
        self._unclaimed: list[Array] = []
        self.made: list[StreamUse] = []
        """For `Future.on_stream`: one for each new CUDA array of the result."""

    @property
    def gpu(self) -> "GpuArrays":
        if self._gpu is None:
            self._gpu = _gpu_arrays()(self.info.gpu, self._stream, self.made)
        return self._gpu

    def adapt(self, given: object, name: str) -> Array:
        """View an array, which must be in the same kind of memory as those before it."""
        array = self.adapt_freely(given, name)
        if len(array.dtype) > _MAX_DTYPE_BYTES:
            raise ValueError(
                f"the dtype of {name} takes over {_MAX_DTYPE_BYTES} bytes to spell. Send it with "
                "send_object, broadcast_object or allgather_object"
            )
        if (on_cuda := array.library in ON_CUDA) is not self.on_cuda:
            if self.on_cuda is not None:
                there, here = (name, self._first) if on_cuda else (self._first, name)
                raise ValueError(
                    f"{there} is on a GPU and {here} is on the host, but the arrays of one call "
                    "must be in the same kind of memory. Move one of them"
                )
            self.on_cuda = on_cuda
            self._first = name
            if on_cuda:
                self._use_gpu()
                self.handoff = EarlyResult()
            elif self._stream is not None:
                raise ValueError(
                    f"stream= is for CUDA arrays, and {name} is on the host. Leave it out"
                )
        return array

    def adapt_freely(self, given: object, name: str) -> Array:
        """View one of an object's arrays, which may be anywhere."""
        library = "numpy" if type(given) is np.ndarray else library_of(given)
        if library in ON_CUDA:
            array = self.gpu.adapt(given, name, library)
        else:
            array = adapt(given, name, library)
        self._unclaimed.append(array)
        return array

    def claim(self, inputs: Staged = NOTHING, *, sending: bool = False) -> Plan[None]:
        """Wait for the unfinished calls that write this one's memory, or read what it writes.

        On a GPU, this also fixes the point in the caller's streams that the operation follows.
        """
        earlier = self._take_claim(sending=sending)
        if self.on_cuda and self._unpacked is None:
            pairs = inputs.to_pack() if inputs.stand_ins else ()
            self._unpacked = self.gpu.pack(pairs, defer=bool(earlier))
            if earlier and not pairs:  # The group's stream keeps their order, once they are on it.
                yield all_settled([_queued(each) for each in earlier])
                return
        if earlier and self._earlier is not None:
            yield self._earlier

    def _take_claim(self, *, sending: bool = False) -> Sequence[Future[Any]]:
        """Claim the arrays that have been adapted. Returns what they race with."""
        arrays, self._unclaimed = self._unclaimed, []
        if not arrays:
            return ()
        if not self.on_cuda:
            tensors = [a.tensor for a in arrays if hasattr(a.tensor, "_cdata") and not a.on_cuda]
            if tensors:
                self._pins = _native.pin([tensor.untyped_storage() for tensor in tensors])
        self._free = _Free()
        self._free.handoff, self._free.scope = self.handoff, self.scope
        spans = [(each.layout, each.written) for each in arrays]
        self._claim, earlier = self.info.native.claim(self._free, spans, sending)
        if earlier:
            self._earlier = all_settled(earlier)
            scopes = {getattr(each, "scope", None) for each in earlier}
            self.other_scopes = list(scopes - {None, self.scope})
        return earlier

    def release(self) -> None:
        """The operation has ended. Later ones that waited for it may also have to wait for more."""
        self._pins = None
        if self.handoff is not None:
            self.handoff.when_wanted(None)
        if self._gpu is not None and self._gpu.packing:  # A copy that it queued may not have run.
            with suppress(RuntimeError):  # Python is exiting.
                run_alone(self._gpu.settle, "aiocoll-packing")
        if self._earlier is not None and not self._earlier.done():
            return self._earlier.add_done_callback(lambda _: run_soon(self.release))
        self._claim = None
        if self._free is not None:
            self._free._succeed(None)

    def output(self, out: object, source: Array, shape: tuple[int, ...]) -> tuple[Array, object]:
        """Where the result goes: ``out``, or a new array of the source's kind. Also the result."""
        dtype = source.dtype
        if out is None and self.on_cuda:
            array = self.gpu.new(dtype, shape, source.library)
            return array, Fresh([array], [source.library], single=True)
        if out is None:
            array = new_array(dtype, shape)
            return array, present(array, source.library)
        array = self.adapt(out, "out")
        if array.dtype != dtype or array.shape != shape:
            raise ValueError(f"out is {array}, but the result is {Description(dtype, shape, '')}")
        array.prepare_write("out")
        return array, out

    def per_rank(self, given: object, name: str, *, writable: bool = False) -> list[Array]:
        size = self.info.size
        if not isinstance(given, list | tuple):
            raise TypeError(f"{name} must be a list of {size} arrays, not {type(given).__name__}")
        if len(given) != size:
            raise ValueError(
                f"{name} must hold one array for each of {size} ranks, not {len(given)}"
            )
        names = [f"{name}[{rank}]" for rank in range(size)]
        arrays = list(map(self.adapt, given, names))
        if writable:
            for array, each in zip(arrays, names, strict=True):
                array.prepare_write(each)
            require_apart(arrays, names)
        return arrays

    def expect(self, like: object) -> str | None:
        """Prepare for arrays of a kind that only the sender knows. Returns that of ``like``."""
        library = None if like is None else library_of(like)
        if library in ON_CUDA:
            self.gpu.expect(like)
            return library
        if library is not None:
            adapt(like, "like", library)
        if self._stream is not None or self.info.gpu.ordinal is not None:
            self.gpu.expect()
        return library

    def stage(self, arrays: Sequence[Array], apart_from: Sequence[Array] = ()) -> Staged:
        return Staged(arrays, apart_from, self.gpu.stand_in if self.on_cuda else Array.blank)

    def blanks(
        self, wanted: Sequence[Description], libraries: Sequence[str], key: bytes
    ) -> Plan[Fresh]:
        """Outputs whose shapes have only now become known, in the memory that they come from.

        If the GPU has no room, this refuses the call with that ``key``, which is to fill them.
        """
        if not wanted[0].on_cuda:
            return Fresh([new_array(each.dtype, each.shape) for each in wanted], libraries)
        self._use_gpu()
        self._unpacked = self._unpacked or ()
        kinds = [(w.dtype, w.shape, lib) for w, lib in zip(wanted, libraries, strict=True)]

        def allocate() -> list[Array]:
            try:
                return self.gpu.allocate(kinds)
            except Exception as error:
                raise Refused(key, error) from None

        return Fresh((yield allocate), libraries)

    def run(
        self,
        call: Call,
        inputs: Staged,
        outputs: Staged,
        result: object,
        first: Plan[None] | None = None,
    ) -> Plan[Any]:
        """Load the inputs, make the call that moves the data, store the outputs, and resolve.

        In a reduction in place, ``outputs`` is ``inputs``. ``first`` runs just before the call, in
        an operation that makes its own result afterwards.
        """
        call.inputs, call.outputs = inputs.buffers, () if outputs is inputs else outputs.buffers
        if self.on_cuda:
            yield from self._run_on_gpu(call, inputs, outputs, result, first)
        else:
            yield from self.claim(sending=call.kind == "send")
            yield from inputs.load()
            yield from first or ()
            yield call
            yield from outputs.store()
        if type(result) is Fresh:
            return result.shaped((yield from self.deliver(result.arrays, result.libraries)))
        return result

    def deliver(self, arrays: Sequence[Array], libraries: Sequence[str]) -> Plan[list[Any]]:
        """Hand plain arrays to the user, moving those that are in the wrong memory."""
        if all(array.native is not None for array in arrays):
            return [array.native for array in arrays]
        libraries = [
            "numpy" if array.data.dtype.kind == "V" else library  # No other has such dtypes.
            for array, library in zip(arrays, libraries, strict=True)
        ]
        if "torch" in libraries and imported("torch") is None:
            yield partial(import_quietly, "torch")  # That takes seconds.
        if any(array.on_cuda for array in arrays) or any(map(makers, libraries)):
            return (yield partial(self.gpu.convert, arrays, libraries))  # type: ignore[no-any-return]
        return list(map(present, arrays, libraries))

    def to_host(self, arrays: list[Array]) -> Plan[list[Array]]:
        """The arrays of an object, with copies in place of those that are on a GPU."""
        there = [array for array in arrays if array.on_cuda]
        if not there:
            yield from self.claim()
            return arrays
        packed = {array: array if array.plain else self.gpu.stand_in(array) for array in there}
        earlier = self._take_claim()
        pairs = [(b, a) for a, b in packed.items() if b is not a]
        pairs = self.gpu.pack(pairs, defer=bool(earlier))
        if earlier:
            yield all_settled(earlier)
        copies = {array: new_array(array.dtype, array.shape) for array in there}
        yield partial(self.gpu.assign, pairs + [(copies[a], packed[a]) for a in there])
        return [copies.get(array, array) for array in arrays]

    def _use_gpu(self) -> None:
        self.on_cuda, self.suffix = True, " on cuda"

    def _run_on_gpu(
        self, call: Call, inputs: Staged, outputs: Staged, result: Any, first: Plan[None] | None
    ) -> Plan[None]:
        gpu, to_store = self.gpu, list(outputs.stand_ins)
        kernels = gpu.reserve(call, self.info.rank, self.info.size)
        yield from self.claim(inputs)
        if kernels:
            yield partial(gpu.load_kernels, kernels)
        if self._unpacked:
            yield partial(gpu.pack_slowly, self._unpacked)
        yield from first or ()
        # `Future.on_stream` may return early only if the result needs no step after the call.
        handoff = None if to_store or first else self.handoff
        if isinstance(result, Fresh):
            if any(array.native is None for array in result.arrays):
                handoff = None
            result = result.shaped([array.native for array in result.arrays])
        if call.kind in ("send", "recv") and self.info.size > 2 and self.handoff is not None:
            # Once matched, it would hold up every later launch, also those for other peers.
            ready = gpu.when_ready()
            self.handoff.when_wanted(partial(ready._succeed, None))
            yield ready
        outcome = yield gpu.call(call, handoff, result)
        gpu.packing.clear()
        if getattr(outcome, "data", None) is not None:
            # The message was meant for a receive that has been cancelled.
            landing = outputs.buffers[0].array.view("uint8")
            to_store.insert(0, (Array(landing, "uint8"), Array(outcome.data, "uint8")))
        if to_store:
            yield partial(gpu.assign, to_store)


@cache
def _gpu_arrays() -> "type[GpuArrays]":
    from aiocoll._cuda.arrays import GpuArrays  # Host arrays never load it.

    return GpuArrays


def _queued(free: Future[Any]) -> Future[Any]:
    """Resolves once an earlier operation has ended, or all its work is on the group's stream."""
    handoff = free.handoff if isinstance(free, _Free) else free._handoff
    return first_settled([free, handoff]) if handoff else free
