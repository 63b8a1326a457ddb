"""Runs a script's function on forked ranks, in torchrun's environment, over Gloo and aiocoll."""

import gc
import importlib
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Each rank would take seconds to import these. None of them registers the backend.
for module in "aiocoll", "functorch.compile", "networkx", "torch._dynamo":
    importlib.import_module(module)

HOST = "127.0.0.1"
SECONDS = 100
# Longer than a job may take, so that a rank that only this ends counts as hung.
TIMEOUT = timedelta(seconds=10 * SECONDS)

_fork = multiprocessing.get_context("fork")


def assert_same_as_gloo(script, size, *args, tolerance=0):
    """Every rank's ``script(backend, *args)`` gives over aiocoll what it gives over Gloo.

    A sum of two numbers has no order to differ in, so only larger groups need a tolerance.
    """
    expected, seen = (run(script, size, backend, *args) for backend in ("gloo", "aiocoll"))
    torch.testing.assert_close(seen, expected, rtol=tolerance, atol=tolerance)
    return seen


def assert_death_is_named(script, size, *args):
    """The script calls ``die`` on the last rank, and every other rank raises an error naming it."""
    *others, last = outcomes(script, size, "aiocoll", *args)
    assert last == {"exit code": -signal.SIGKILL}
    for outcome in others:
        assert f"rank {size - 1}" in outcome["error"], outcome["traceback"]


def die():
    if dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def run(script, size, backend, *args):
    """What each rank returned. All of its process groups must have been on ``backend``."""
    ranks = outcomes(script, size, backend, *args)
    failures = [
        f"rank {rank} over {backend}: {each.get('traceback', each)}"
        for rank, each in enumerate(ranks)
        if each["exit code"] != 0 or "result" not in each
    ]
    assert not failures, "\n".join(failures)
    assert [each["backends"] for each in ranks] == [{backend}] * size
    return [each["result"] for each in ranks]


def outcomes(script, size, backend, *args):
    """How each rank ended. The ranks share a new working directory."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server((HOST, 0)) as server:
        port = server.getsockname()[1]
        store = _fork.Process(target=_serve_store, args=(server.fileno(), port))
        ranks = [
            _fork.Process(target=_rank, args=(script, (backend, *args), rank, size, port, folder))
            for rank in range(size)
        ]
        deadline = time.monotonic() + SECONDS
        for process in store, *ranks:
            process.start()
        try:
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            codes = ["hung" if each.exitcode is None else each.exitcode for each in ranks]
        finally:
            for process in store, *ranks:
                process.kill()
                process.join()
        files = [Path(folder, f"outcome-{rank}") for rank in range(size)]
        return [
            {"exit code": code, **(torch.load(file, weights_only=False) if file.exists() else {})}
            for code, file in zip(codes, files, strict=True)
        ]


def _serve_store(descriptor, port):
    _store = dist.TCPStore(HOST, port, is_master=True, master_listen_fd=descriptor)
    time.sleep(2 * SECONDS)


def _rank(script, args, rank, size, port, folder):
    gc.freeze()  # A collection would copy the pages of all that the parent has imported.
    os.chdir(folder)
    os.environ.update(
        dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        GROUP_RANK="0",
        MASTER_ADDR=HOST,
        MASTER_PORT=str(port),
        TORCHELASTIC_RUN_ID="test",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    if args[0] == "aiocoll" and torch.__version__ < "2.14":  # Later ones find it themselves.
        import aiocoll.torch  # noqa: F401
    torch.manual_seed(0)
    try:
        outcome = {"result": script(*args)}
        groups = dist.distributed_c10d._world.pg_map
        outcome["backends"] = {each._get_backend(torch.device("cpu")).name() for each in groups}
        dist.destroy_process_group()
    except Exception as error:
        outcome = {"error": str(error), "traceback": traceback.format_exc()}
    torch.save(outcome, f"outcome-{rank}")
