"""The backend over a C stub that writes down its arguments."""

import ctypes
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import aiocoll_nccl
import pytest
from aiocoll_nccl import NcclBackend, _library, _roster

from aiocoll._core import exiting
from aiocoll.backend import Buffer, Call, Context, Gpu

COMM = "0xc0000000000c"
BIG = 2**32 + 3
FOR_EVER = -1


class Stub:
    def __init__(self, path):
        self._library = ctypes.CDLL(str(path))

    def set(self, **numbers):
        for name, value in numbers.items():
            ctypes.c_int.in_dll(self._library, f"stub_{name}").value = value

    def fail(self, function, code):
        (ctypes.c_char * 64).in_dll(self._library, "stub_failing").value = function.encode()
        self.set(error=code)

    def calls(self):
        """Those since it was last asked."""
        log = (ctypes.c_char * 2**20).in_dll(self._library, "stub_log")
        text, log.value = log.value.decode(), b""
        return text.splitlines()


@pytest.fixture(scope="module")
def built(tmp_path_factory, build_nccl):
    return build_nccl(tmp_path_factory.mktemp("stub") / "stub.so")


@pytest.fixture
def stub(built, tmp_path, monkeypatch):
    path = shutil.copy(built, tmp_path)  # A copy has variables of its own.
    monkeypatch.setattr(_library, "load", lambda: _library.Library(str(path)))
    monkeypatch.setattr(_library, "this_context", lambda: lambda: None)  # There is no driver.
    monkeypatch.setattr(exiting, "_holds", set())  # Most backends here are never closed.
    return Stub(path)


def context(**other):
    """Rank 0 of 2. The other rank is like it, on another GPU, except as given."""

    def exchange(data):
        if not data.startswith(b"["):
            return [data, b""]
        fields = dict(zip(_roster._Rank._fields, json.loads(data), strict=True))
        theirs = {**fields, "gpu": "ff", "process": "other", **other}
        return [data, json.dumps(list(theirs.values())).encode()]

    gpu = Gpu(ordinal=0, uuid=b"\0", stream=0x500000000005)
    place = {"rank": 0, "world_size": 2, "hosts": [b""] * 2, "address": "127.0.0.1"}
    return Context(**place, exchange=exchange, gpu=gpu)


@pytest.fixture
def backend(stub):
    opened = NcclBackend(context())
    stub.calls()
    return opened


def memory(address, dtype="uint8", itemsize=1, count=BIG):
    return [Buffer(SimpleNamespace(address=address, size=count, nbytes=count * itemsize), dtype)]


A, B = 0xA0000000000A, 0xB0000000000B
SEND = Call("send", memory(A), peer=1)


def test_opening_passes_the_id_by_value_and_waits(stub):
    stub.set(busy_polls=3)
    NcclBackend(context())
    assert stub.calls() == [
        "ncclGetUniqueId",
        "ncclCommInitRankConfig size=2 rank=0 id=128 magic=1 blocking=0 unset=1",
        "ncclCommGetAsyncError settled",
        "ncclCommCount",
    ]


def test_a_launch_is_one_group_and_returns_once_it_has_settled(stub, backend):
    stub.set(busy_polls=5)
    floats = memory(A, "float32", 4)
    backend.launch(
        [
            Call("allreduce", floats, op="avg"),
            Call("allreduce", memory(A, "bool"), op="sum"),
            Call("allreduce", memory(A, "bool"), op="and"),
            Call("reduce", memory(A, "int64", 8), op="min", peer=0),
            Call("reduce", floats, op="prod", peer=1),
            Call("reduce_scatter", memory(A, "int8", 1, 2 * BIG), memory(B, "int8"), op="max"),
            Call("broadcast", memory(A), peer=0),
            Call("broadcast", (), memory(B), peer=1),
            Call("allgather", memory(A), memory(B, count=2 * BIG)),
            SEND,
            Call("recv", (), memory(B), peer=1),
        ]
    )
    a, b = hex(A), hex(B)
    steps = [
        f"ncclAllReduce {a} {a} {BIG} 7 4",
        f"ncclAllReduce {a} {a} {BIG} 1 2",
        f"ncclAllReduce {a} {a} {BIG} 1 3",
        f"ncclReduce {a} {a} {BIG} 4 3 0",
        f"ncclReduce {a} (nil) {BIG} 7 1 1",
        f"ncclReduceScatter {a} {b} {BIG} 0 2",
        f"ncclBroadcast {a} {a} {BIG} 1 0",
        f"ncclBroadcast {b} {b} {BIG} 1 1",
        f"ncclAllGather {a} {b} {BIG} 1",
        f"ncclSend {a} {BIG} 1 1",
        f"ncclRecv {b} {BIG} 1 1",
    ]
    assert stub.calls() == [
        "ncclGroupStart",
        *(f"{step} {COMM} 0x500000000005" for step in steps),
        "ncclGroupEnd",
        "ncclCommGetAsyncError settled",
    ]


@pytest.mark.parametrize(
    "pair",
    ["float32 min", "bfloat16 max", "int16 sum", "int32 avg", "uint8 or", "bool xor", "bool avg"],
)
def test_what_nccl_gets_wrong_is_not_offered_nor_launched(stub, backend, pair):
    dtype, op = pair.split()
    assert not NcclBackend.reduces(dtype, op)
    with pytest.raises(ValueError, match="NCCL has no allreduce"):
        backend.launch([SEND, Call("allreduce", memory(A, dtype), op=op)])
    assert stub.calls() == []


def test_a_failed_call_still_ends_its_group(stub, backend):
    stub.fail("ncclSend", 4)
    with pytest.raises(RuntimeError, match="ncclSend failed with NCCL error 4: the text: the det"):
        backend.launch([SEND, SEND])
    assert [call.split()[0] for call in stub.calls()] == [
        "ncclGroupStart",
        "ncclSend",
        "ncclGroupEnd",
    ]


def test_an_error_in_the_background_is_raised_and_makes_a_close_an_abort(stub, backend):
    backend.check()
    stub.set(state=6)
    with pytest.raises(RuntimeError, match="NCCL error 6"):
        backend.check()
    backend.close(abort=False)
    backend.close(abort=True)
    assert stub.calls() == [f"ncclCommAbort {COMM}"]


def test_an_interrupted_opening_aborts(stub):
    stub.set(busy_polls=FOR_EVER)
    opening = context()
    threading.Timer(0.05, opening.interrupted.set).start()
    with pytest.raises(InterruptedError, match="connecting"):
        NcclBackend(opening)
    assert stub.calls()[-1] == f"ncclCommAbort {COMM}"


def test_a_launch_that_waits_for_its_peers_can_be_interrupted(stub, backend):
    stub.set(busy_polls=FOR_EVER)
    with ThreadPoolExecutor(1) as pool:
        launch = pool.submit(backend.launch, [SEND])
        backend.context.interrupted.set()
        assert isinstance(launch.exception(60), InterruptedError)
    assert stub.calls().count("ncclGroupStart") == 1


def test_a_clean_close_finalizes_waits_and_destroys(stub, backend):
    stub.set(busy_polls=3)
    backend.context.interrupted.set()
    backend.close(abort=False)
    assert stub.calls() == [
        f"ncclCommFinalize {COMM}",
        "ncclCommGetAsyncError settled",
        f"ncclCommDestroy {COMM}",
    ]


def test_a_close_that_does_not_end_aborts(stub, backend, monkeypatch):
    monkeypatch.setattr(aiocoll_nccl, "_CLOSE_SECONDS", 0.05)
    stub.set(busy_polls=FOR_EVER)
    backend.close(abort=False)
    assert stub.calls() == [f"ncclCommFinalize {COMM}", f"ncclCommAbort {COMM}"]


def test_a_destroy_that_waits_for_other_ranks_is_left_to_itself(stub, backend, monkeypatch):
    monkeypatch.setattr(aiocoll_nccl, "_CLOSE_SECONDS", 0.05)
    stub.set(destroy_ms=1500)
    backend.close(abort=False)
    (left,) = [each for each in threading.enumerate() if each.name == "aiocoll-nccl-close"]
    left.join(10)
    assert stub.calls()[-1] == f"ncclCommDestroy {COMM}"


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"version": 22809}, "rank 0 has NCCL 2.30.3 and rank 1 has 2.28.9. Install the same"),
        ({"gpu": "00"}, "ranks 0 and 1 are on the same GPU.*device="),
        ({"gpu": "00", "may_share": True}, "same GPU"),
        ({"blocking": True}, "rank 1 has NCCL_COMM_BLOCKING=1.*Unset it"),
    ],
)
def test_refusals_come_before_any_call(stub, other, words):
    with pytest.raises(RuntimeError, match=words):
        NcclBackend(context(**other))
    assert stub.calls() == []


def test_processes_may_share_a_gpu_where_nccl_lets_them(stub, monkeypatch):
    NcclBackend(context(gpu="00", host_id="elsewhere"))
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    NcclBackend(context(gpu="00"))
    assert stub.calls().count("ncclGetUniqueId") == 2
    with pytest.raises(RuntimeError, match="same GPU"):
        NcclBackend(context(gpu="00", process=f"{_roster._nonce}-{os.getpid()}"))
    stub.set(version=22809)  # It ignores the variable.
    with pytest.raises(RuntimeError, match="same GPU"):
        NcclBackend(context(gpu="00"))
