"""The scratch memory of a CUDA call, sized before its match so that a lack of it fails only it."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Final

from msgspec import Struct

from aiocoll._algorithms.compose import COLLECTIVES, as_bytes, as_real
from aiocoll._algorithms.packing import CHUNK_BYTES, packs
from aiocoll._arrays.binding import Binding
from aiocoll._cuda.libraries import Library
from aiocoll._cuda.memory import aligned
from aiocoll._cuda.view import DeviceView
from aiocoll.backend import Buffer, Call, StreamBackend

FUSED: Final = frozenset({"allreduce", "reduce", "broadcast"})
_BATCH_BYTES = 32 * 2**20  # A list with more in buckets takes several launches.
_KEEPING_NAN = {"fmin": "min", "fmax": "max"}


class Method(Struct, frozen=True):
    """How a collective treats one dtype."""

    op: str
    native: bool
    """False if it is composed from the engine's other calls."""
    flagged: bool = False
    """The engine's op drops a NaN, so a byte for each element tells where any rank has one."""


class Abilities:
    """What an engine can do. Unlike the engine, it holds nothing."""

    def __init__(
        self,
        operations: Collection[str],
        reductions: Collection[str],
        reduces: Callable[[str, str], bool],
        in_place: bool,
    ) -> None:
        self.collectives = COLLECTIVES.intersection(operations)
        self.in_place = in_place
        self._reductions = reductions
        self._reduces = reduces
        self.method = functools.cache(self._method)

    @classmethod
    def of(cls, engine: StreamBackend) -> "Abilities":
        return cls(engine.operations, engine.reductions, engine.reduces, engine.in_place)

    def _method(self, kind: str, dtype: str, op: str) -> Method:
        exact = _KEEPING_NAN.get(op, op)
        if kind not in self.collectives or not op:
            return Method(exact, kind in self.collectives)
        loose = "f" + exact
        has_loose = "float" in dtype and loose in self._reductions and self._reduces(dtype, loose)
        if has_loose and op == loose:
            return Method(loose, True)
        if self._reduces(dtype, exact):
            return Method(exact, True)
        if has_loose and self._reduces("uint8", "max"):
            return Method(loose, True, flagged=True)
        return Method(exact, False)


def _nccl_reduces(dtype: str, op: str) -> bool:
    if "float" in dtype:
        return op not in ("min", "max")
    return "16" not in dtype and op != "xor" and (dtype == "bool" or op not in ("and", "or"))


# Until a group's engine is known. If it needs more, that is allocated after the match.
EXPECTED: Final = Abilities(COLLECTIVES - {"gather", "alltoall"}, _KEEPING_NAN, _nccl_reduces, True)


class Workspace(Struct, eq=False):
    """What a call brings to its launch, besides its buffers."""

    binding: Binding
    """The launch notes the engine's abilities there, for later calls."""
    memory: DeviceView | None = None
    library: Library | None = None
    """The one whose kernels mark and restore NaNs. With none, the host does that."""


class Pack(Struct):
    """Buffers of one dtype that travel as one: a bucket of small ones, or a single one."""

    buffers: list[Buffer]
    method: Method

    @property
    def bucket_bytes(self) -> int:
        return sum(each.nbytes for each in self.buffers) if len(self.buffers) > 1 else 0


def batches(call: Call, abilities: Abilities) -> Iterator[list[Pack]]:
    """Divide a `FUSED` call into launches. A pack that is composed comes alone."""
    batch: list[Pack] = []
    nbytes = 0
    for buffers in packs(map(as_real if call.op else as_bytes, call.inputs or call.outputs)):
        pack = Pack(buffers, abilities.method(call.kind, buffers[0].dtype, call.op))
        if not pack.method.native:
            yield [pack]
            continue
        batch.append(pack)
        if (nbytes := nbytes + pack.bucket_bytes) >= _BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


def needs(call: Call, rank: int, size: int, abilities: Abilities) -> tuple[int, set[str]]:
    """The bytes that a `DeviceComposer` takes for a call, and the dtypes that it flags."""
    kind, buffers = call.kind, call.inputs or call.outputs
    flagged: set[str] = set()
    if size == 1 or kind not in COLLECTIVES or not buffers:
        return 0, flagged
    if len(buffers) == 1 and len(call.outputs) <= 1 and (abilities.in_place or kind in FUSED):
        method = abilities.method(kind, as_real(buffers[0]).dtype, call.op)
        if method.native and not method.flagged:  # The common case, kept short.
            return 0, flagged

    def to_reduce(parts: Sequence[Buffer], method: Method) -> int:
        if method.flagged:
            flagged.add(parts[0].dtype)
            return aligned(sum(each.count for each in parts))
        if method.native or not call.op:
            return 0
        # Two tables and two shares, or a table of every rank's array, and one for a remainder.
        nbytes = sum(each.nbytes for each in parts)
        return min(4 * CHUNK_BYTES, (size + 3) * nbytes) + 5 * aligned(1)

    if kind in FUSED:
        each_batch = (
            sum(aligned(pack.bucket_bytes) + to_reduce(pack.buffers, pack.method) for pack in batch)
            for batch in batches(call, abilities)
        )
        return max(each_batch, default=0), flagged

    source, targets = as_real(buffers[0]), call.outputs
    method = abilities.method(kind, source.dtype, call.op)
    nbytes = to_reduce([source], method)
    if method.flagged:
        nbytes += aligned(source.count // size)
    if kind in abilities.collectives:
        if len(targets) > 1:
            nbytes += aligned(sum(each.nbytes for each in targets))
        elif not abilities.in_place and (small := shared_block(call, rank)) is not None:
            nbytes += aligned(small.nbytes)
    return nbytes, flagged


def shared_block(call: Call, rank: int) -> Buffer | None:
    """The smaller buffer of an allgather or reduce_scatter that is in place."""
    if call.kind not in ("allgather", "reduce_scatter"):
        return None
    if len(call.inputs) != 1 or len(call.outputs) != 1:
        return None
    small, large = call.inputs[0], call.outputs[0]
    if call.kind == "reduce_scatter":
        small, large = large, small
    return small if small.array.is_block_of(large.array, rank) else None
