"""Makes each matched CUDA call out of what a `StreamBackend` has, by the host's own plans."""

from aiocoll._algorithms.compose import COLLECTIVES, Composer, as_bytes, as_real
from aiocoll._algorithms.packing import paced
from aiocoll._algorithms.plan import calls_of
from aiocoll._cuda.memory import DeviceMemory
from aiocoll.backend import Call, Context, StreamBackend


class DeviceComposer(Composer):
    """Turns calls into an engine's launches. Its methods return once all are on the stream."""

    def __init__(self, context: Context, engine: StreamBackend) -> None:
        rank, size = context.rank, context.world_size
        native = COLLECTIVES.intersection(engine.operations if size > 1 else ())
        super().__init__(rank, size, engine, native, DeviceMemory(context, engine.check))
        self.engine = engine

    def run(self, call: Call) -> None:
        """A collective, or one side of a message, whose ``peer`` is the other.

        What the engine can do of a fused list is one launch.
        """
        kind, op, peer, buffers = call.kind, call.op, call.peer, call.inputs or call.outputs
        if kind in ("send", "recv") or (kind == "broadcast" and kind in self._native):
            parts = [[as_bytes(each)] for each in paced(buffers) if each.count]
            sides = [(part, []) if call.inputs else ([], part) for part in parts]
            return self._launch([Call(kind, *each, peer=peer) for each in sides])
        if kind in ("allreduce", "reduce") and kind in self._native:
            calls, rest = [], []
            for buffer in paced(map(as_real, buffers)):
                if not self._reduces(buffer.dtype, op):
                    rest.append(buffer)
                elif buffer.count:
                    calls.append(Call(kind, [buffer], op=op, peer=peer))
            self._launch(calls)
            call = Call(kind, rest, op=op, peer=peer)
        # No rank knows how another's blocks lie, so each that has several joins them in scratch.
        for step in self.collective(call, scattered=False):
            self._launch(calls_of(step))

    def run_to_self(self, send: Call, recv: Call) -> None:
        self._memory.copy(recv.outputs[0].array, send.inputs[0].array)

    def _launch(self, calls: list[Call]) -> None:
        if calls:
            self.engine.launch(calls)
