"""aiocoll beside the rest of a process: other GPUs, the libraries' streams and caches, and exit."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import simulator
from pair_rig import PATIENCE, download, in_one_process, pair, together, upload

from aiocoll._core import exiting
from aiocoll._core.validation import stream_handle


def no_context_starts_on_a_gpu_that_no_rank_uses(patch):
    import cupy
    import torch

    def make():
        cupy.cuda.Device(1).use()
        return cupy.ones((2, 4), "f4"), torch.ones(2, 4, device="cuda:2"), torch.Stream("cuda:2")

    with ThreadPoolExecutor(1) as elsewhere:  # This thread never chooses a device.
        *arrays, stream = elsewhere.submit(make).result()
    stream.wait_stream(torch.cuda.default_stream(2))
    streams = None, stream
    for end in "close", "abort":
        with pair(ordinals=(1, 2)) as groups:
            together(groups, lambda g: g.allgather(arrays[g.rank].T, stream=streams[g.rank]))
            together(groups, lambda g: g.allreduce(arrays[g.rank].T, "max"))
            together(groups, lambda g: g.allgatherv(arrays[g.rank]))
            for group in groups:
                getattr(group, end)()
    patch.setattr(exiting, "PATIENCE_SECONDS", PATIENCE)
    exiting.wait_for_holds()
    assert not simulator.machine.communicators
    assert simulator.contexts() == [1, 2]


def sharing_a_gpu_is_warned_of_unless_staging_was_asked_for(patch):
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    patch.setattr(logging.getLogger("aiocoll"), "handlers", [handler])
    for backend, count in ("shm", 0), ("auto", 1):
        with pair(backend, ordinals=(1, 1)) as groups:
            assert groups[0].backends["cuda"] == "shm"
            assert len(warnings) == count, warnings
    assert "ranks 0 and 1 share a GPU" in warnings[0] and "host memory" in warnings[0]


def a_new_result_may_be_dropped_while_its_stream_uses_it(patch):
    import cupy
    import torch

    cases = [
        ("torch", torch.Stream("cuda:0")),
        ("torch", cupy.cuda.Stream(non_blocking=True)),
        ("cupy", cupy.cuda.Stream(non_blocking=True)),
    ]
    with pair() as groups:
        for library, side in cases:
            for received in False, True:
                mine, theirs = (upload(np.full(8, 7), rank, library) for rank in range(2))
                copy = upload(np.zeros(8, int), 0, library)
                download(copy)
                if received:
                    futures = groups[0].recv(1), groups[1].send(theirs, 0)
                else:
                    futures = groups[0].alltoall(mine), groups[1].alltoall(theirs)
                result = futures[0].on_stream(side).wait(PATIENCE)
                for future in futures:
                    future.wait(PATIENCE)
                on_side = side if library == "cupy" else torch.cuda.ExternalStream(side._handle, 0)
                with simulator.held(side):
                    with on_side:
                        copy[...] = result
                    del result, futures, future
                    upload(np.zeros(8, int), 0, library)  # It would be given the same memory.
                side.synchronize()
                assert download(copy).tolist() == [7] * 8


test_neighbours = in_one_process(
    no_context_starts_on_a_gpu_that_no_rank_uses,
    sharing_a_gpu_is_warned_of_unless_staging_was_asked_for,
    a_new_result_may_be_dropped_while_its_stream_uses_it,
    devices=3,
)


def test_a_torch_stream_of_any_release_gives_its_handle(monkeypatch):
    fields = {"stream_id": 3, "device_index": 1, "device_type": 1}
    cuda = SimpleNamespace(
        Stream=lambda **given: SimpleNamespace(cuda_stream=given == fields and 96)
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    stream = SimpleNamespace(**fields, device=SimpleNamespace(type="cuda"), wait_event=None)
    assert stream_handle(stream) == 96
    stream.native_handle = 64
    assert stream_handle(stream) == 64
    stream.device.type = "cpu"
    with pytest.raises(TypeError, match="must be a CUDA stream"):
        stream_handle(stream)


_EXIT = """
import atexit, ctypes, sys, threading
ended = []
atexit.register(lambda: print("NCCL has ended" if len(ended) == 2 else "NCCL is at work"))

import aiocoll
from aiocoll._api import registry
from aiocoll._core import exiting
from aiocoll_nccl._library import Library

stuck, call, may_end = sys.argv[2] == "stuck", Library.call, threading.Event()

def slowly(self, name, *arguments):
    frees = name in ("ncclCommAbort", "ncclCommDestroy")
    if frees:
        may_end.wait()
    call(self, name, *arguments)
    ended.extend([name] * frees)

Library.call, registry._EXIT_SECONDS = slowly, 0
exiting.PATIENCE_SECONDS = 0.1 if stuck else 60
options = dict(world_size=2, address=sys.argv[1], backend={"cpu": "shm", "cuda": "nccl"})
joins = [aiocoll.join(rank=rank, device=f"cuda:{rank}", **options) for rank in range(2)]
groups = [each.wait() for each in joins]
if not stuck:
    timer = threading.Timer(0.5, may_end.set)
    timer.daemon = True
    timer.start()
libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(b"CUDA unloads")
libc.strdup.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(text)), None)
sys.exit(3)
"""


@pytest.mark.parametrize(
    ("nccl", "printed"),
    [("slow", ["NCCL has ended", "CUDA unloads"]), ("stuck", ["NCCL is at work"])],
)
def test_cuda_never_unloads_under_a_thread_that_is_inside_nccl(tmp_path_factory, nccl, printed):
    address = f"ipc://{tmp_path_factory.mktemp('exit')}/s"
    command = [sys.executable, "-c", _EXIT, address, nccl]
    env = os.environ | simulator.environment()
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout.splitlines()) == (3, printed), ended.stderr
