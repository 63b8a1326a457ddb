"""Forks ranks from processes that have done the imports, which are most of a small job's work.

It serves `Ranks` with a function, and `Conformance`, also on `Hosts`. Scripts, source text, other
launchers, and variables that are read at start-up get a new interpreter as usual. A forked rank is
a child of this process, in its job's process group.

It is not for tests of start-up, of what has been imported, or of resident memory.
"""

import atexit
import ctypes
import functools
import itertools
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from hosts import WITH_HOST_TABLE

from aiocoll._launch.processes import start, worker
from aiocoll.testing import Ranks

_PROGRAMS = {
    f"from {Ranks.__module__} import _main; _main()",
    f"from {worker.__name__} import main; main()",
}
_LIBRARIES = ("asyncio", "cloudpickle", "msgspec", "numpy", "pytest", "zmq")
# Optimizers and DDP import the compiler, which takes as long as torch does.
_WITH_TORCH = ("torch.distributed", "torch._dynamo", "ml_dtypes")
_READ_AT_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "OMP_", "OPENBLAS_")
_SERVER_ENV = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"}
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def forked_ranks(*modules, torch=False):
    """Within the block ranks are forked. They have imported ``modules`` too, and ``torch``."""
    modules += _WITH_TORCH * torch
    popen = functools.partial(_popen, modules) if sys.platform == "linux" else subprocess.Popen
    if torch and sys.platform == "linux":
        _servers(*dict.fromkeys(modules))  # Now, or they would use up a job's timeout.
    with mock.patch.object(
        start, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    ):
        yield


def forked_for_conformance(backend):
    """`forked_ranks`, with what the conformance suite's cases import on that backend."""
    return forked_ranks(torch=True) if backend == "gloo" else forked_ranks("ml_dtypes")


def _popen(modules, command, **options):
    at = command.index(sys.executable) if sys.executable in command else len(command)
    prefix, program = command[:at], command[at + 2 :]
    if (
        program
        and program[0] in _PROGRAMS
        and (not prefix or _only_picks_a_host(prefix))
        and _start_up_settings(options["env"]) == _start_up_settings(_SERVER_ENV)
    ):
        extra = [*modules] + ["ml_dtypes"] * ("SIMULATED_CUDA" in options["env"])
        return _Forked(next(_servers(*dict.fromkeys(extra))), prefix, program, **options)
    return subprocess.Popen(command, **options)


def _only_picks_a_host(prefix):
    """Whether it is one that `Hosts.command` makes, with or without a host table."""
    return prefix[1:3] == ["netns", "exec"] and (not prefix[4:] or prefix[4:-1] == WITH_HOST_TABLE)


def _start_up_settings(env):
    names = env.keys() - {"PYTHONPATH", "PYTHONIOENCODING"}
    return {name: env[name] for name in names if name.startswith(_READ_AT_START)}


@functools.cache
def _servers(*extra):
    """Ranks take them in turn, so as to differ in their addresses and in the hashes of strings."""
    modules = [*_LIBRARIES, *extra]
    sockets = []
    for _ in range(1 if "transformers" in extra else 2 if extra else 4):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            script = Path(__file__).with_name("fork_server.py")
            process = subprocess.Popen(
                [sys.executable, "-uP", script, str(theirs.fileno()), *modules],
                env=_SERVER_ENV,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        atexit.register(_stop, process, ours)
        sockets.append(ours)
    assert all(each.recv(16) for each in sockets), "a fork server did not start"
    return itertools.cycle(sockets)


def _stop(process, requests):
    requests.close()
    process.kill()
    process.wait()


class _Forked(subprocess.Popen):
    def __init__(self, server, prefix, program, *, env, process_group, **streams):
        self._server, self._prefix = server, prefix
        self._request = {"code": program[0], "argv": ["-c", *program[1:]], "env": dict(env)}
        self._request |= {"group": process_group, "folder": os.getcwd()}
        super().__init__([*prefix, sys.executable, "-c", *program], **streams)

    def _execute_child(self, *arguments):
        pipes = arguments[10:16]  # The two ends of stdin, of stdout and of stderr.
        with ExitStack() as stack:
            beside = stack.enter_context(_on_host(self._prefix)) if self._prefix else None
            stack.enter_context(_adopting_orphans())
            request = pickle.dumps({**self._request, "beside": beside})
            reading, writing = os.pipe()
            answer = stack.enter_context(open(reading, "rb"))
            with open(writing, "wb"):
                socket.send_fds(self._server, [request], [writing, pipes[0], pipes[3], pipes[5]])
            pid = answer.read()  # It ends once the rank's first parent has gone.
        assert pid, "the fork server could not start a rank"
        self.pid, self._child_created = int(pid), True
        self._close_pipe_fds(*pipes)


@contextmanager
def _on_host(prefix):
    """The id of a process that is in the namespaces to which ``prefix`` leads."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*prefix, "sh", "-c", "echo; read -r _"], **pipes) as process:
        assert process.stdout.readline(), f"{prefix} failed"
        yield process.pid


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)
