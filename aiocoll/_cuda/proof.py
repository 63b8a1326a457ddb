"""Runs the proof that data crosses on an engine for CUDA arrays."""

from aiocoll._backends.proof import Proof
from aiocoll._cuda.device import Event, copy
from aiocoll._cuda.stream_context import StreamContext
from aiocoll._cuda.view import DeviceView
from aiocoll._cuda.waiting import wait_for
from aiocoll.backend import Buffer, Call, Context, StreamBackend


class GpuProof(Proof):
    """A proof in device memory. An engine that was given up may use that until it is closed."""

    def __init__(self, gpu: StreamContext, engine: StreamBackend, context: Context) -> None:
        super().__init__(engine, context)
        self._gpu = gpu
        self._stream_engine = engine
        self._interrupted = context.interrupted
        self._copies: list[tuple[Buffer, Buffer]] = []

    def stop(self) -> None:
        self._interrupted.set()

    def _transfer(self, calls: list[Call]) -> None:
        device, stream, engine = self._gpu.device, self._gpu.stream, self._stream_engine
        with device.in_background():
            engine.launch([self._on_device(call) for call in calls])
            # A copy to unpinned memory would wait for the stream, and could not be interrupted.
            wait_for(Event(device, stream), self._interrupted, engine.check)
            engine.check()
            for host, there in self._copies:
                copy(device, host.address, there.address, host.nbytes, stream)
            Event(device, stream).wait()
            self._copies.clear()

    def _on_device(self, call: Call) -> Call:
        inputs, outputs = map(self._upload, call.inputs), map(self._upload, call.outputs)
        return Call(call.kind, list(inputs), list(outputs), call.op, call.peer)

    def _upload(self, host: Buffer) -> Buffer:
        device, stream = self._gpu.device, self._gpu.stream
        there = Buffer(DeviceView.scratch(host.count, host.array.dtype, device, stream), host.dtype)
        self._copies.append((host, there))
        copy(device, there.address, host.address, host.nbytes, stream)
        return there
