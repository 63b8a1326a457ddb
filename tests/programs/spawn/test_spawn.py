import asyncio
import linecache
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import anyio
import numpy as np
import pytest
from waiting import eventually

import aiocoll

# The functions are local, so they travel by value, as a notebook's do.


def alive(pid):
    stat = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return stat.stdout.strip()[:1] not in ("", "Z")


def script(tmp_path, text):
    (tmp_path / "main.py").write_text(textwrap.dedent(text))
    return [sys.executable, str(tmp_path / "main.py")]


def test_results_come_in_rank_order_and_output_is_shown(capsys):
    offset = 5

    async def total(scale, *, shift):
        group = aiocoll.get_group("mine")
        print("from", group.rank, end="")
        summed = await group.allreduce(np.array([scale * group.rank + shift + offset]))
        return group.rank, int(summed[0]), os.getpid()

    async def main():
        return await aiocoll.spawn(total, 3, args=(10,), kwargs={"shift": 1}, name="mine")

    results = asyncio.run(main())
    assert [each[:2] for each in results] == [(0, 48), (1, 48), (2, 48)]
    assert not any(alive(each[2]) for each in results)
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{r}] from {r}" for r in range(3)]


def test_a_plain_function_joins_for_itself_while_the_callers_loop_runs():
    def ranks():
        assert not aiocoll.is_initialized()
        with aiocoll.join() as group:
            return group.allgather_object(os.environ["AIOCOLL_TOKEN"]).wait()

    async def cell():
        return aiocoll.spawn(ranks, 2, join=False).wait()

    first, second = asyncio.run(cell())
    assert first == second == [first[0]] * 2
    assert len(first[0]) == 64


def test_the_cause_is_reported_though_its_peer_fails_first():
    class Oops(Exception):
        pass

    def fail():
        group = aiocoll.get_group()
        if group.rank == 1:
            group.abort()
            time.sleep(0.3)
            raise Oops("the cause")
        group.barrier().wait()

    with pytest.raises(aiocoll.SpawnError, match=r"(?s)rank 1 raised.*raise Oops") as caught:
        aiocoll.spawn(fail, 2).wait()
    assert (caught.value.rank, caught.value.exit_code) == (1, None)
    assert isinstance(caught.value.__cause__, Oops)
    assert "PeerLostError" not in str(caught.value)


def test_a_traceback_shows_code_that_is_in_no_file(monkeypatch):
    source = "def cell():\n    return 1 / len([])\n"
    entry = (len(source), None, source.splitlines(keepends=True), "cell-1")
    monkeypatch.setitem(linecache.cache, "cell-1", entry)  # as IPython keeps its cells
    notebook = {"__name__": "__main__"}
    exec(compile(source, "cell-1", "exec"), notebook)
    with pytest.raises(aiocoll.SpawnError) as caught:
        aiocoll.spawn(notebook["cell"], 1).wait()
    assert '"cell-1", line 2, in cell\n    return 1 / len([])' in caught.value.traceback


def test_a_death_is_named():
    def die():
        group = aiocoll.get_group()
        group.barrier().wait()
        if group.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        group.barrier().wait()

    with pytest.raises(aiocoll.SpawnError, match="rank 1 was ended by signal 9") as caught:
        aiocoll.spawn(die, 2).wait()
    assert (caught.value.rank, caught.value.exit_code) == (1, -9)


def test_a_timeout_shows_where_each_rank_was():
    async def hang():
        if os.environ["RANK"] == "1":
            await asyncio.sleep(600)

    with pytest.raises(aiocoll.CollectiveTimeout, match=r"asyncio.sleep\(600\)") as caught:
        aiocoll.spawn(hang, 2, timeout=2, join=False).wait()
    assert caught.value.ranks == (1,)


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_cancelling_ends_the_processes(library, tmp_path):
    def hang():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    async def main():
        job = aiocoll.spawn(hang, 1)

        async def wait():
            await job

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait)
            while not any(tmp_path.iterdir()):
                await anyio.sleep(0.02)
            tasks.cancel_scope.cancel()
        assert not alive(next(tmp_path.iterdir()).name)
        with pytest.raises(aiocoll.SpawnError, match="aborted"):
            await job

    anyio.run(main, backend=library)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_script(number, tmp_path):
    text = """
        import os, signal, subprocess, time, aiocoll
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hang():
            helper = subprocess.Popen(["sleep", "600"])
            print(os.environ["AIOCOLL_ADDRESS"], os.getpid(), helper.pid)
            time.sleep(600)
        aiocoll.spawn(hang, 1).wait()
    """
    with subprocess.Popen(script(tmp_path, text), stdout=subprocess.PIPE, text=True) as parent:
        try:
            _, address, *pids = parent.stdout.readline().split()
            assert [alive(pid) for pid in pids] == [True, True]
            parent.send_signal(number)
            assert parent.wait(60) == -number
        finally:
            parent.kill()
    assert eventually(lambda: not any(map(alive, pids)))
    assert not Path(address.removeprefix("ipc://")).parent.exists()


def test_a_module_that_spawns_on_import_does_not_multiply(tmp_path):
    (tmp_path / "eager.py").write_text("import aiocoll\ndef f(): ...\naiocoll.spawn(f, 1).wait()")
    ran = subprocess.run(script(tmp_path, "import eager"), capture_output=True, timeout=60)
    assert b"calls spawn when it is imported" in ran.stderr


def test_the_machinery_is_imported_late_and_a_forgotten_wait_is_told(tmp_path):
    text = """
        import sys, time, aiocoll
        heavy = {"cloudpickle", "multiprocessing"}
        assert not heavy & set(sys.modules)
        aiocoll.spawn(time.sleep, 1, args=(600,))
    """
    ran = subprocess.run(script(tmp_path, text), capture_output=True, timeout=60, check=True)
    assert b"call its wait()" in ran.stderr


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"fn": 3}, TypeError, "fn must be callable"),
        ({"fn": threading.Lock().acquire}, TypeError, "The function.*cannot be sent.*lock"),
        ({"n": 0}, ValueError, "from 1 to"),
        ({"n": 2.0}, TypeError, "n must be an int"),
        ({"args": "ab"}, TypeError, "tuple or a list"),
        ({"args": [threading.Lock()]}, TypeError, "An argument cannot be sent.*lock"),
        ({"kwargs": [1]}, TypeError, "dict"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"rank": 0}, TypeError, "chooses rank"),
        ({"colour": 0}, TypeError, "colour is no option"),
        ({"join": False, "check": False}, TypeError, "join=False"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(changes, error, words):
    with pytest.raises(error, match=words):
        aiocoll.spawn(**{"fn": print, "n": 2} | changes)


def test_what_cannot_come_back_is_named(forked_ranks):
    def fail():
        raise ValueError("held", threading.Lock())

    with pytest.raises(aiocoll.SpawnError, match="The result cannot be sent"):
        aiocoll.spawn(lambda: threading.Lock(), 1, join=False).wait()
    with pytest.raises(aiocoll.SpawnError, match="rank 0 raised") as caught:
        aiocoll.spawn(fail, 1, join=False).wait()
    assert caught.value.__cause__ is None and "ValueError: ('held'" in caught.value.traceback


def test_a_default_socket_timeout_does_not_cut_large_arguments_and_results_short():
    before, data = socket.getdefaulttimeout(), bytes(2**23)
    socket.setdefaulttimeout(30)
    try:
        assert aiocoll.spawn(bytes, 1, args=(data,), join=False, timeout=10).wait() == [data]
    finally:
        socket.setdefaulttimeout(before)
