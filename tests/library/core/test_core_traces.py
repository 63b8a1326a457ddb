"""dump_trace(), the files of earlier versions, and traces under SIGTERM."""

import asyncio
import ctypes
import faulthandler
import itertools
import json
import os
import signal
import sys
import threading
import time

import anyio
import numpy as np
import pytest
from commands import invoke
from internals.faults import before
from internals.probes import stays_on_fast_path
from waiting import PATIENCE, eventually, failure, results

import aiocoll
from aiocoll.testing import Ranks, local_groups


def events_of(path):
    return json.loads(path.read_text())["traceEvents"]


def begun(path):
    return [event for event in events_of(path) if event["ph"] == "b"]


def test_a_dump_has_every_kind_of_call_with_no_setting(pair, tmp_path):
    first, second = pair
    start = time.time()
    early = first.allreduce(np.ones(2), key='"a"\n')
    time.sleep(0.05)
    results([second.allreduce(np.ones(2), key='"a"\n'), early])
    results(group.broadcast(np.ones(2**18), 1) for group in pair)
    results(group.allgather_object(None) for group in pair)
    assert all(map(failure, [group.allreduce(np.ones(group.rank)) for group in pair]))
    assert failure(first.recv_object(1, timeout=0))
    waiting = first.recv(1, out=np.ones(1), tag=3), first.allgatherv(np.ones(1))

    path = first.dump_trace(tmp_path / "new" / "dump.json").wait(PATIENCE)
    assert path == tmp_path / "new" / "dump.json" and os.listdir(path.parent) == [path.name]
    calls = begun(path)
    assert [(event["name"], event["args"]["outcome"]) for event in calls] == [
        ("allreduce", "ok"),
        ("broadcast", "ok"),
        ("allgather_object", "ok"),
        ("allreduce", "MismatchError"),
        ("recv_object", "CollectiveTimeout"),
        ("recv", "pending"),
        ("allgatherv", "pending"),
    ]
    assert calls[0]["args"]["key"] == '"a"\n'
    assert calls[1]["args"] == {"call": "broadcast(float64[262144], root=1)", "outcome": "ok"}
    assert calls[3]["args"]["call"] == "allreduce(float64[0], sum)"
    assert (calls[5]["args"]["peer"], calls[5]["args"]["peer_label"]) == (1, first.labels[1])
    title, began, ended, *_ = events_of(path)
    assert first.labels[0] in title["args"]["name"]
    assert start - 1 < began["ts"] / 1e6 < ended["ts"] / 1e6 - 0.049 < time.time()
    for future in waiting:
        future.withdraw()


@pytest.mark.parametrize("step", [1, 2], ids=["fast path", "plan"])
def test_a_dump_has_a_call_whose_failure_is_being_reported(pair, tmp_path, monkeypatch, step):
    dumps = {}

    def dump(dispatcher, *_):
        dumps[dispatcher.rank] = pair[dispatcher.rank].dump_trace(tmp_path)

    before(monkeypatch, "explaining a failure", dump)
    unequal = [group.allreduce(np.ones(4 + 2 * group.rank)[::step]) for group in pair]
    assert all(map(failure, unequal))
    for path in results(dumps[rank] for rank in range(2)):
        assert [event["args"]["outcome"] for event in begun(path)] == ["pending"]
    assert eventually(lambda: [group.stats().pending for group in pair] == [0, 0])


def test_a_dump_has_a_call_that_ends_meanwhile_exactly_once(pair, tmp_path):
    def end_at(moment):
        events = itertools.count()

        def profile(frame, *_):
            if frame.f_code.co_name == "recent" and next(events) == moment:
                results([pair[1].allreduce(np.ones(4)[::2]), mine])

        mine = pair[0].allreduce(np.ones(4)[::2])
        sys.setprofile(profile)
        try:
            dump = pair[0].dump_trace(tmp_path)
        finally:
            sys.setprofile(None)
        count = len(begun(dump.wait(PATIENCE)))
        return count if next(events) > moment else None

    counts = list(iter(map(end_at, itertools.count()).__next__, None))
    assert len(counts) > 4 and counts == list(range(1, len(counts) + 1))


@pytest.mark.anyio
async def test_ranks_dump_into_one_folder_even_after_closing(tmp_path):
    async with local_groups(2) as groups:
        with anyio.move_on_after(0):
            await groups[0].recv_object(1)
        results(group.barrier() for group in groups)
    paths = [await group.dump_trace(f"{tmp_path}/all/") for group in groups]
    assert sorted((tmp_path / "all").iterdir()) == paths
    outcomes = {event["name"]: event["args"]["outcome"] for event in begun(paths[0])}
    assert outcomes == {"recv_object": "WithdrawnError", "barrier": "ok"}
    merging = invoke("trace", f"{tmp_path}/all", "-o", f"{tmp_path}/out.json")
    assert "Merged 2 traces" in merging.output


@pytest.mark.anyio
async def test_the_calls_of_scopes_and_services_can_be_dumped(tmp_path):
    async def total(scope):
        return await scope.allreduce(np.ones(1))

    async with aiocoll.join() as group:
        async with group.scope("request 7") as scope:
            await scope.barrier(key=1)
        async with group.serve(total) as service:
            await service.call()
        calls = begun(await group.dump_trace(tmp_path))
    assert "request 7" in str(calls[0]["args"]["key"])
    assert "allreduce" in [event["name"] for event in calls]


def test_a_bad_path_is_refused_and_a_pipe_stays_one(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with aiocoll.join() as group:
        with pytest.raises(TypeError, match="path must be"):
            group.dump_trace(None)
        with pytest.raises(ValueError, match="empty"):
            group.dump_trace("")
        assert isinstance(failure(group.dump_trace(pipe / "x")), OSError)
        dump = group.dump_trace(pipe)
        assert len(events_of(pipe)) == 1 and dump.wait(PATIENCE).is_fifo()


def test_tracing_keeps_calls_on_the_fast_path(monkeypatch, tmp_path):
    monkeypatch.setenv("AIOCOLL_TRACE", str(tmp_path))
    with aiocoll.join() as group:
        assert stays_on_fast_path(group.allreduce(np.ones(1)))
    assert [event["args"]["outcome"] for event in begun(*tmp_path.iterdir())] == ["ok"]


# As the first version wrote it.
VERSION_1 = """{"traceEvents": [{"ph": "M", "name": "process_name", "args": {"name":
"default (1f0c9a2e), rank 1"}, "pid": 1, "tid": 0}, {"ph": "b", "ts": 1767225600000000.2, "args":
{"call": "array float32[2] from numpy", "key": 7, "peer": 0, "outcome": "ok"}, "cat": "aiocoll",
"name": "send", "id2": {"local": "0x0"}, "pid": 1, "tid": 0}, {"ph": "e", "ts": 1767225600000031.5,
"cat": "aiocoll", "name": "send", "id2": {"local": "0x0"}, "pid": 1, "tid": 0}]}"""


def test_a_file_of_version_1_is_merged_whole_and_new_ones_have_its_fields(tmp_path):
    (tmp_path / "a-1f0c9a2e-rank1.trace.json").write_text(VERSION_1)
    with local_groups(2) as (first, second):
        results([second.send(np.ones(2, "f4"), 0, tag=7), first.recv(1, tag=7)])
        second.dump_trace(tmp_path).wait(PATIENCE)
    merged = tmp_path / "merged.json"
    assert invoke("trace", str(tmp_path), "-o", str(merged)).exit_code == 0
    old, new = events_of(merged)[:3], events_of(merged)[3:]
    assert old == json.loads(VERSION_1)["traceEvents"]
    assert list(map(set, new)) == list(map(set, old))
    assert old[1]["args"].items() <= new[1]["args"].items()


def _join_and_hang():
    group = aiocoll.join().wait()
    group.barrier().wait()
    group.recv(0, out=np.ones(1))


def _sleep():
    Ranks.report("ready")
    time.sleep(100)


def _in_c_code_off_the_main_thread():
    (thread := threading.Thread(target=_join_and_hang)).start()
    thread.join()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    Ranks.report("ready")
    while True:
        ctypes.CDLL(None).sleep(100)


def _with_an_earlier_handler():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    _join_and_hang()
    _sleep()


def _installed():
    """The address of SIGTERM's handler in C."""
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action)
    return action[:8]


def _with_a_later_handler_of_asyncio():
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, os._exit, 8)
        while _installed() != native:
            await asyncio.sleep(0.01)
        Ranks.report("ready")
        await asyncio.sleep(100)

    _join_and_hang()
    native = _installed()
    asyncio.run(main())


def _with_a_handler_that_is_set_again():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(9))
    _join_and_hang()
    native = _installed()
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # As asyncio does each time.
    assert eventually(lambda: _installed() == native)
    _sleep()


def _with_a_later_handler_that_chains():
    _join_and_hang()
    faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY), False, chain=True)
    _sleep()


def _killing_itself():
    _join_and_hang()
    Ranks.report("ready")
    signal.raise_signal(signal.SIGTERM)
    os._exit(0)


def _killing_itself_with_the_gil():
    _join_and_hang()
    Ranks.report("ready")
    ctypes.PyDLL(None)["raise"](signal.SIGTERM)
    os._exit(0)


def _keeping_the_gil():
    _join_and_hang()
    Ranks.report("ready")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    ctypes.PyDLL(None).sleep(100)


ENDINGS = [
    (_in_c_code_off_the_main_thread, -signal.SIGTERM),
    (_with_an_earlier_handler, 7),
    (_with_a_later_handler_of_asyncio, 8),
    (_with_a_handler_that_is_set_again, 9),
    (_with_a_later_handler_that_chains, -signal.SIGTERM),
    (_killing_itself, -signal.SIGTERM),
    (_killing_itself_with_the_gil, -signal.SIGTERM),
    (_keeping_the_gil, -signal.SIGTERM),
]


def _end_by_rank(folder):
    rank = int(os.environ["AIOCOLL_RANK"])
    for name in "AIOCOLL_RANK", "AIOCOLL_WORLD_SIZE", "AIOCOLL_ADDRESS":
        del os.environ[name]
    os.environ["AIOCOLL_TRACE"] = f"{folder}/{rank}"
    ENDINGS[rank][0]()


def test_sigterm_leaves_a_trace_and_ends_the_process_as_it_would_have(forked_ranks, tmp_path):
    with Ranks(_end_by_rank, len(ENDINGS), tmp_path) as job:
        job.expect("ready")
        for rank, (program, _) in enumerate(ENDINGS):
            if program not in (_killing_itself, _killing_itself_with_the_gil):
                job.signal(rank, signal.SIGTERM)
        assert [each.wait(PATIENCE) for each in job.processes] == [code for _, code in ENDINGS]
    for rank in range(len(ENDINGS) - 1):  # Nothing can be written without the GIL.
        (path,) = (tmp_path / str(rank)).iterdir()
        assert [event["args"]["outcome"] for event in begun(path)] == ["ok", "pending"]


def _wait_for_a_rank_that_dies():
    group = aiocoll.join().wait()
    group.barrier().wait()
    if group.rank == 0:
        group.allreduce(np.ones(1)).add_done_callback(aiocoll.Future.exception)
    _sleep()


def test_a_rank_that_loses_a_peer_writes_its_trace_at_once(forked_ranks, tmp_path):
    with Ranks(_wait_for_a_rank_that_dies, 2, env={"AIOCOLL_TRACE": str(tmp_path)}) as job:
        job.expect("ready")
        job.kill(1)
        assert eventually(lambda: any(tmp_path.glob("*rank0.trace.json")))
        barrier, allreduce = begun(*tmp_path.glob("*.json"))
    assert barrier["args"]["outcome"] == "ok"
    assert allreduce["args"]["outcome"] in ("pending", "PeerLostError")
