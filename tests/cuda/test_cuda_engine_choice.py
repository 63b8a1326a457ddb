"""Which engine a group's CUDA arrays get, and when."""

import logging
import os
import sys
import threading
import time

import numpy as np
import pytest
import simulator
from group_rig import assert_usable, cuda_threads, failure, is_running, on, ranks, read
from third_party import keep_only
from waiting import eventually, results

import aiocoll


def choices():
    import cupy
    import torch

    keep_only("shm", "socket", "nccl")
    for devices, ordinals, backend, expected in [
        (["cuda:1", 0], [1, 0], "auto", ("shm", "nccl")),
        ([torch.device("cuda", 1), cupy.cuda.Device(0)], [1, 0], "NCCL", ("shm", "nccl")),
        (["cuda", "cuda"], [0, 0], "auto", ("shm", "shm")),
        ([0, 1], [0, 1], "socket", ("socket", "socket")),
        ([0, 1], [0, 1], {"cuda": "socket"}, ("socket", "socket")),
        ([0, 1], [0, 1], {"cpu": "socket"}, ("socket", "nccl")),
        ([1], [1], "auto", ("shm", "nccl")),
    ]:
        with ranks(devices, backend=backend) as groups:
            assert tuple(groups[0].backends.values()) == expected, (devices, backend)
            assert_usable(groups, ordinals)

    for devices in ([None, "cpu"], [0, None]):
        with ranks(devices) as groups:
            first, second = groups
            got = results([first.send(on(0, [1]), 1), second.recv(0, like=on(1, [0]))])[1]
            assert (read(got), got.device.id) == ([1], 1)
            assert first.backends == {"cpu": "shm", "cuda": "nccl"}
            assert_usable(groups)
            assert first.backends == second.backends == {"cpu": "shm", "cuda": "nccl"}
            assert read(results([first.send(on(0, [2]), 1), second.recv(0)])[1]) == [2]


def test_choices(simulate):
    simulate(choices, libraries=("cupy", "torch"))


def choices_on_public_addresses():
    from aiocoll._backends import privacy
    from aiocoll._control.transport import network

    def chosen(backend):
        with ranks([0, 1], backend=backend) as groups:
            assert_usable(groups)
            return tuple(groups[0].backends.values())

    keep_only("shm", "socket", "nccl", "zmq")
    private, privacy._PRIVATE = privacy._PRIVATE, []
    assert chosen("auto") == ("shm", "nccl")  # Nothing leaves the host.
    network.host_identity = lambda: os.urandom(8)
    assert chosen("auto") == ("zmq", "zmq")
    assert chosen("nccl") == ("zmq", "nccl")
    assert chosen({"cpu": "socket"}) == ("socket", "nccl")  # Staging would hide nothing.
    privacy._PRIVATE = private
    assert chosen("auto") == ("socket", "nccl")


def test_cuda_arrays_are_staged_rather_than_sent_in_the_clear(simulate):
    simulate(choices_on_public_addresses)


def bystander():
    keep_only("shm", "nccl")
    with ranks([None] * 3) as (first, second, _):
        import cupy

        with cupy.cuda.Device(2):
            received = second.recv(0)  # Unwatched, on a rank that has seen no CUDA array.
        results([first.send(on(0, [1]), 1)])
        assert results([received])[0].device.id == 2
        assert len(cuda_threads()) == 4
        assert simulator.calls("ncclCommInitRankConfig") == 2
        assert simulator.contexts() == [0, 2]


def test_a_message_troubles_no_bystander(simulate):
    simulate(bystander, devices=3)


def cuda_modules():
    return [name for name in sys.modules if name.startswith("aiocoll._cuda")]


def host_only():
    with ranks([None, "cpu", None]) as groups:
        first, second, third = groups
        results(group.allreduce(np.ones(4)[::2]).on_stream(0) for group in groups)
        results(group.allgather_object(np.ones(2)) for group in groups)
        results(group.scatter(np.ones(3)) for group in groups)
        results([first.send(np.ones(2), 1), second.recv(0)])
        assert first.stats().pending == 0
        results(half.close() for half in results(group.split(0) for group in groups))
        pending = third.recv(None)
        third.abort()
        assert failure(pending)
        first._dispatcher.give_up()
        assert failure(second.recv(0))
        results(shrunk.close() for shrunk in results([first.shrink(), second.shrink()]))
    assert simulator.calls("cuInit") == simulator.calls("ncclGetVersion") == 0
    assert not cuda_modules() and "cupy" not in sys.modules


def test_host_arrays_load_nothing_for_cuda(simulate):
    simulate(host_only)


def refused(devices, error, words, **options):
    with pytest.raises(error, match=words), ranks(devices, **options):
        pass


def bad_input():
    keep_only("shm", "socket", "nccl")
    unavailable = aiocoll.BackendUnavailableError
    refused([7], unavailable, "no cuda:7.*CUDA_VISIBLE_DEVICES")
    refused(["mps"], unavailable, "'mps'.*'cuda:N'")
    refused(["cuda:x"], ValueError, "numbered from 0")
    refused([-1], ValueError, "numbered from 0")
    refused([1.5], TypeError, "not float")
    refused([0], unavailable, "serve 'cpu' too", backend={"cpu": "shm", "cuda": "socket"})
    refused([0], unavailable, "does not move host memory", backend={"cpu": "nccl"})
    refused([0, 0], aiocoll.BackendError, "GPU", backend="nccl")
    with ranks([None, None], backend="nccl") as groups:
        for future in [group.allreduce(on(0, [1])) for group in groups]:
            error = failure(future)
            assert isinstance(error, aiocoll.BackendError) and "GPU" in str(error)
        assert results(group.allreduce(np.ones(1)) for group in groups) == [2, 2]
    keep_only("nccl")
    refused([0, None], unavailable, "every rank joins with device=")
    assert not simulator.kernels()


def test_bad_input(simulate):
    simulate(bad_input)


def without_a_driver():
    assert aiocoll.backends()["nccl"].reason.startswith("no NVIDIA driver")
    refused(["cuda"], aiocoll.BackendUnavailableError, "no NVIDIA driver.*Install")
    refused([None], aiocoll.BackendUnavailableError, "no NVIDIA driver.*Install", backend="nccl")


def test_no_driver(simulate):
    simulate(without_a_driver, driver=False)


def without_nccl():
    keep_only("shm", "nccl")
    refused([0, 1], aiocoll.CollectiveError, "(?i)nccl.*(install|upgrade)", backend="nccl")
    with ranks(2) as groups:
        assert groups[0].backends == {"cpu": "shm", "cuda": "shm"}
        assert_usable(groups)


@pytest.mark.parametrize("version", [None, 21000])
def test_no_usable_nccl(simulate, version):
    simulate(without_nccl, nccl=version)


def both_kinds():
    keep_only("socket")
    from socket_backend import SocketBackend

    opened = []

    class Both(SocketBackend):
        devices = ("cpu", "cuda")

        def __init__(self, context):
            opened.append(context.gpu and context.gpu.ordinal)
            if context.gpu:
                raise RuntimeError("this build has no CUDA")
            super().__init__(context)

    globals()["Both"] = Both
    keep_only(both=f"{__name__}:Both")
    with ranks(2, backend="both") as groups:
        assert opened[:2] == [None, None] and sorted(opened[2:]) == [0, 1]
        assert groups[0].backends == {"cpu": "both", "cuda": "both"}
        assert_usable(groups)


def test_a_build_without_cuda_stages(simulate):
    simulate(both_kinds)


def cpu_seconds(clocks, seconds):
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(seconds)
    return sum(map(time.clock_gettime, clocks)) - before


def two_groups():
    keep_only("shm", "nccl")
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("aiocoll").addHandler(handler)
    with ranks(2, "a") as first, ranks(2, "b") as second:
        assert_usable(first)
        assert_usable(second)
        assert not warnings
        groups = first * 3 + second * 3
        arrays = [on(group.rank, [1]) for group in groups]
        launched = len(simulator.kernels())
        with simulator.held(device=0), simulator.held(device=1):
            futures = [g.allreduce(array) for g, array in zip(groups, arrays, strict=True)]
            # Launches run ahead of completions.
            assert eventually(lambda: len(simulator.kernels()) == launched + len(groups))
            assert all(map(is_running, futures))
        assert list(map(read, results(futures))) == [[2]] * len(groups)

        clocks = [time.pthread_getcpuclockid(each.ident) for each in cuda_threads()]
        assert len(clocks) == 8 < threading.active_count()
        # A launch thread looks for errors of direct launches five times a second.
        assert eventually(lambda: cpu_seconds(clocks, 0.2) < 0.002)
    return warnings


def test_two_busy_groups_launch_ahead_and_idle_threads_sleep(simulate):
    assert simulate(two_groups) == [[]]
