"""Ranks in one process that give matched calls straight to a `DeviceComposer`."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from aiocoll._cuda.completing import CompletingEngine
from aiocoll._cuda.composing import DeviceComposer
from aiocoll._cuda.device import Event, copy, get_device
from aiocoll._cuda.staging import StagingEngine
from aiocoll._cuda.view import DeviceView
from aiocoll.backend import Backend, Buffer, Call, Context, Gpu
from aiocoll.testing import local_groups


class Recording(StagingEngine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.launches = []

    def launch(self, calls):
        for call in calls:
            assert call.kind in self.operations
            assert len(call.inputs) <= 1 and len(call.outputs) <= 1
            for buffer in (*call.inputs, *call.outputs):
                assert buffer.count and buffer.device == "cuda"
                assert self.reduces(buffer.dtype, call.op) if call.op else buffer.dtype == "uint8"
        self.launches.append([call.kind for call in calls])
        super().launch(calls)


class Bare(Recording):
    operations = ("send", "recv")


class Partial(Recording):
    """Lacks about what NCCL lacks, and avg."""

    operations = ("send", "recv", "allreduce", "reduce", "broadcast", "allgather", "reduce_scatter")

    @classmethod
    def reduces(cls, dtype, op):
        return dtype in ("float32", "int32") and op == "sum"


class Streamless(Backend):
    """Takes CUDA buffers, and uses them at once on a stream that follows no other."""

    devices = ("cuda",)

    def __init__(self, context, host):
        self._engine = StagingEngine(context_of(context.rank, context.world_size), host)
        self._thread = ThreadPoolExecutor(1)

    def start(self, call):
        run = self._thread.submit(self._engine.launch, [call])
        run.add_done_callback(lambda _: call.finish(*filter(None, [run.exception()])))

    def close(self):
        self._thread.shutdown()


def completing(context, host):
    return CompletingEngine(context, Streamless(context, host))


def context_of(rank, size):
    device = get_device(0)
    gpu = Gpu(ordinal=0, uuid=device.uuid, stream=device.new_stream())
    return Context(rank=rank, world_size=size, hosts=(), address="", exchange=None, gpu=gpu)


class Rank:
    def __init__(self, group, make_engine):
        self.group, self.rank, self.size = group, group.rank, group.world_size
        self.device, self.context = get_device(0), context_of(self.rank, self.size)
        self.stream = self.context.gpu.stream
        self.engine = make_engine(self.context, group._dispatcher.log)
        self.composer = DeviceComposer(self.context, self.engine)

    def put(self, array):
        dtype = np.dtype("u2") if array.dtype.name == "bfloat16" else array.dtype
        view = DeviceView.scratch(array.size, dtype, self.device, self.stream)
        copy(self.device, view.address, array.ctypes.data, array.nbytes, self.stream)
        return Buffer(view, array.dtype.name)

    def blank(self, count, dtype):
        return self.put(np.zeros(count, dtype))

    def get(self, *buffers):
        parts = [np.empty(buffer.nbytes, "u1") for buffer in buffers]
        for part, buffer in zip(parts, buffers, strict=True):
            copy(self.device, part.ctypes.data, buffer.address, part.size, self.stream)
        Event(self.device, self.stream).wait()
        return b"".join(parts)

    def run(self, *arguments, **options):
        call = Call(*arguments, **options)
        if call.kind in ("send", "recv"):
            self.composer.run_messages([call], {})
        else:
            self.composer.run(call)


@contextlib.contextmanager
def rig(size, make_engine=Recording, name="default", **options):
    with local_groups(size, name, **options) as groups:
        ranks = [Rank(group, make_engine) for group in groups]
        yield ranks
        for rank in ranks:
            rank.engine.close(abort=False)


def in_threads(ranks, action):
    """Each rank's result."""

    def act(rank):
        with rank.device.in_background():
            return action(rank)

    with ThreadPoolExecutor(len(ranks)) as threads:
        try:
            return list(threads.map(act, ranks))
        except BaseException:
            for rank in ranks:
                rank.context.interrupted.set()
            raise
