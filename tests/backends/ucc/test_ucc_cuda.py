"""When UCC is offered CUDA memory, and what libucc is told about it. No GPU is needed."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from aiocoll_ucc import UccBackend
from simulator.jobs import simulate
from ucc_ranks import opening

from aiocoll._cuda.view import DeviceView, layout_at
from aiocoll.backend import Buffer, Call, Gpu


def on_device(address, count):
    return Buffer(
        DeviceView(layout_at(address, (count,), None, np.dtype("f4")), None, None), "float32"
    )


def test_cuda_is_declared_only_where_its_modules_are_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOCOLL_UCC_LIBRARY", str(tmp_path / "libucc.so.1"))
    (tmp_path / "ucc").mkdir()
    for name in "libucc.so.1", "ucc/libucc_mc_cuda.so", "ucc/libucc_ec_cuda.so":
        assert UccBackend.devices == ("cpu",)
        (tmp_path / name).touch()
    assert UccBackend.devices == ("cpu", "cuda")


def test_no_rank_opens_for_a_gpu_if_the_modules_do_not_load():
    from aiocoll_ucc import _library

    if _library.load().takes_cuda():
        pytest.skip("UCC's CUDA modules load here")
    for backend in opening(2, Gpu(ordinal=0, uuid=b"", stream=0)):
        with pytest.raises(RuntimeError, match="CUDA modules of UCC or UCX do not load on rank 0"):
            backend.result()


def what_libucc_is_given():
    import simulator
    from aiocoll_ucc import _abi, _library

    library, seen = _library.load(), []
    real, done = library.c, _abi.ffi.new("ucc_coll_req_t *")

    def init(args, request, team):
        memory = [(i.buffer, i.count, i.mem_type) for i in (args.src.info, args.dst.info)]
        seen.append((memory, list(simulator.machine.thread.contexts)))
        request[0] = done
        return 0

    library.takes_cuda = lambda: True
    library.c = SimpleNamespace(
        **{name: getattr(real, name) for name in dir(real) if _has(real, name)}
    )
    library.c.ucc_collective_init = init
    library.c.ucc_collective_post = library.c.ucc_collective_finalize = lambda request: 0
    backends = [each.result() for each in opening(2, Gpu(ordinal=1, uuid=b"", stream=0))]
    finished = threading.Event()
    buffers = [on_device(2**40, 2)], [on_device(2**41, 4)]
    backends[0].start(Call("allgather", *buffers, finish=finished.set))
    assert finished.wait(20)
    for backend in backends:
        backend.close()
    return seen


def _has(library, name):
    return name.startswith("ucc_") and hasattr(library, name)


def test_libucc_gets_the_memory_type_with_the_devices_context_current():
    ((data, barrier),) = simulate(what_libucc_is_given)
    assert data == ([(2**40, 2, 1), (2**41, 4, 1)], [1])
    assert barrier == ([(0, 0, 0)] * 2, [1])
