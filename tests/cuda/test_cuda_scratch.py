"""Where scratch memory comes from, and what running out of it does."""

import sys

import numpy as np
import pytest
import simulator
from pair_rig import PATIENCE, download, in_one_process, pair, together, upload
from waiting import eventually, failure, results

import aiocoll


def scratch_comes_from_the_library_in_use(patch):
    from aiocoll._cuda.device import copy, get_device
    from aiocoll._cuda.libraries import scratch

    device = get_device(0)
    stream = device.new_stream()

    def from_the_driver():
        before = simulator.calls("cuMemAllocAsync")
        for _ in range(2):  # The second may be given the memory of the first.
            view = scratch(64, device, stream)
            copy(device, view.address, view.address + 32, 32, stream)
            del view
        return simulator.calls("cuMemAllocAsync") - before

    assert from_the_driver() == 2
    upload([1], 0, "cupy")
    assert from_the_driver() == 0
    patch.delitem(sys.modules, "cupy")
    upload([1], 0, "torch")
    assert from_the_driver() == 0


def _calls_that_need_scratch(group, library):
    def up(count, dtype="float32"):
        return upload(np.ones(count, dtype), group.rank, library)

    def in_place(call):
        whole = up(64)
        return call(whole, whole[32 * group.rank : 32 * group.rank + 32])

    yield group.allreduce([up(5), up(7, "int32"), up(9), up(3, "int16"), up(3, "int16"), up(2**17)])
    yield group.allreduce([up(5), up(7, "float64"), up(9)], "max")
    yield group.allreduce(up(2**17 + 1, "int32"), "xor")
    yield group.reduce(up(33, "int16"), 1)
    yield group.broadcast([up(5), up(7, "int8")], 0)
    yield group.reduce_scatter(up(64, "int64"), "or")
    yield group.reduce_scatter(up(64), "min")
    yield group.allgather(up(8), out=[up(8), up(8)])
    yield in_place(lambda whole, mine: group.allgather(mine, out=whole, concat=True))
    yield in_place(lambda whole, mine: group.reduce_scatter(whole, out=mine))


def all_scratch_is_taken_before_the_match(patch, like_nccl=True):
    from aiocoll_nccl import NcclBackend

    from aiocoll._cuda import memory

    if not like_nccl:
        fewer = "send", "recv", "allreduce", "allgather", "reduce_scatter"
        for name, value in {"in_place": False, "reductions": ("sum",), "operations": fewer}.items():
            patch.setattr(NcclBackend, name, value)
    late, scratch = [], memory.scratch
    patch.setattr(memory, "scratch", lambda size, *rest: late.append(size) or scratch(size, *rest))
    with pair() as groups:
        if not like_nccl:  # A launch shows what the engine lacks.
            together(groups, lambda g: g.allreduce([upload([1], g.rank), upload([1], g.rank)]))
        calls = map(_calls_that_need_scratch, groups, ["cupy", "torch"])
        before = simulator.calls("cuMemAllocAsync")
        for futures in zip(*calls, strict=True):
            for future in futures:
                future.wait(PATIENCE)
        assert simulator.calls("cuMemAllocAsync") == before
    assert not any(late), late


def also_for_an_engine_that_has_less(patch):
    all_scratch_is_taken_before_the_match(patch, like_nccl=False)


def running_out_fails_one_call_and_not_the_group(patch):
    import torch

    with pair() as groups:
        large = [upload(np.ones(2**14, "int16"), rank, "torch") for rank in range(2)]
        simulator.machine.memory.empty_cache(1)
        simulator.limit_memory(-(2**30), device=1)  # Whatever is freed meanwhile.
        innocent = groups[0].allreduce(large[0])
        with pytest.raises(torch.OutOfMemoryError):
            groups[1].allreduce(large[1])
        with pytest.raises(aiocoll.WithdrawnError, match="OutOfMemoryError"):
            innocent.wait(PATIENCE)

        # Its outputs are made only once the ranks have told each other their sizes.
        innocent, failing = (group.allgatherv(large[group.rank]) for group in groups)
        with pytest.raises(aiocoll.BackendError, match="OutOfMemoryError"):
            failing.wait(PATIENCE)
        with pytest.raises(aiocoll.WithdrawnError, match="OutOfMemoryError"):
            innocent.wait(PATIENCE)

        # Now torch's cache has all that is left, and the driver has nothing.
        simulator.limit_memory(2**21, device=1)
        torch.empty(2**21, dtype=torch.uint8, device="cuda:1")
        for total in together(groups, lambda group: group.allreduce(large[group.rank])):
            assert (download(total) == 2).all()
        simulator.limit_memory(None, device=1)


def a_cancelled_receive_leaves_its_lack_of_memory_to_the_next(patch):
    with pair() as (sender, receiver):
        large, small = upload(np.ones(2**20), 0), upload([2], 0)
        results([sender.send(small, 1), receiver.recv(0)])
        simulator.machine.memory.empty_cache(1)
        simulator.limit_memory(-(2**30), device=1)
        sent, cancelled = sender.send(large, 1), receiver.recv(None)
        assert eventually(cancelled.done)
        assert isinstance(failure(sent), aiocoll.WithdrawnError)
        simulator.limit_memory(None, device=1)
        cancelled._wait_cancelled()
        sent = sender.send(small, 1)
        assert "out of memory" in str(failure(receiver.recv(0))).lower()
        assert download(results([sent, receiver.recv(0)])[1]) == 2


def a_call_counts_although_the_driver_fails_it(patch):
    from aiocoll._cuda.driver import CudaError
    from aiocoll._cuda.libraries import NATIVE

    def current_stream(device, real=NATIVE["cupy"].current_stream):
        if device.ordinal == 1:
            raise MemoryError("no room for a context")
        return real(device)

    def no_event(*_):
        raise CudaError("cuEventCreate failed")

    def allreduce(group):
        return group.allreduce(upload([1], group.rank))

    def message(group):
        return group.recv_object(0) if group.rank else group.send_object(1, 1)

    with pair() as groups:
        while not groups[1]._fast_path.repeats:
            together(groups, allreduce)
        with patch.context() as failing:  # Only the fast path fails, so a plan takes the call.
            failing.setattr("aiocoll._runtime.repeats.Event", no_event)
            assert [download(each) for each in together(groups, allreduce)] == [2, 2]
        with patch.context() as failing:
            failing.setattr(NATIVE["cupy"], "current_stream", current_stream)
            for call in (
                lambda group: group.allgather_object(1),
                lambda group: group.broadcast_object(1),
                message,
                allreduce,
            ):
                innocent = call(groups[0])
                with pytest.raises(MemoryError):
                    call(groups[1])
                with pytest.raises(aiocoll.WithdrawnError, match="no room for a context"):
                    innocent.wait(PATIENCE)
        assert together(groups, lambda group: group.allgather_object(group.rank)) == [[0, 1]] * 2


test_scratch = in_one_process(
    scratch_comes_from_the_library_in_use,
    a_call_counts_although_the_driver_fails_it,
    a_cancelled_receive_leaves_its_lack_of_memory_to_the_next,
    running_out_fails_one_call_and_not_the_group,
    all_scratch_is_taken_before_the_match,
    also_for_an_engine_that_has_less,
)
