"""Forks processes from servers that have done the imports, which are most of a small job's work.

`forked_ranks` serves `Ranks` with a function, `spawn` and `Conformance`. `forked_programs` serves
every Python program as well: a script, source text or ``-m``. Both work on `Hosts`. A program under
another command, or with variables that are read at start-up, gets a new interpreter as usual. A
forked process is a child of this one, in the process group that was asked for.

It is not for tests of start-up, of what has been imported, of buffering, or of resident memory.
"""

import atexit
import ctypes
import functools
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import Popen
from types import SimpleNamespace
from unittest import mock

from hosts import WITH_HOST_TABLE

from aiocoll._launch.processes import start, worker
from aiocoll.testing import Ranks

GPT2 = (
    *("transformers.modeling_layers", "transformers.models.gpt2.modeling_gpt2"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
)
_RANKS = (
    ["-c", f"from {Ranks.__module__} import _main; _main()"],
    ["-uPc", f"from {worker.__name__} import main; main()"],
)
_LIBRARIES = ("click", "cloudpickle", "msgspec", "numpy", "pytest", "unittest.mock", "zmq")
# Optimizers and DDP import the compiler, which takes as long as torch does.
_WITH_TORCH = ("torch.distributed", "torch._dynamo", "ml_dtypes")
_READ_AT_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "OMP_", "OPENBLAS_")
_SERVER_ENV = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"}
_PR_SET_CHILD_SUBREAPER = 36
_adopting = threading.Lock()


@contextmanager
def forked_ranks(*modules, torch=False):
    """Within the block ranks are forked. They have imported ``modules`` too, and ``torch``."""
    popen = _popen(_choosing_servers(modules, torch), programs=False)
    with mock.patch.object(
        start, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    ):
        yield


@contextmanager
def forked_programs(*modules, torch=False, children=False):
    """As `forked_ranks`, for all programs. With ``children``, also for those that they start."""
    popen = _popen(_choosing_servers(modules, torch), programs=True, children=children)
    with (
        mock.patch.object(subprocess, "Popen", popen),
        mock.patch.object(start, "subprocess", subprocess),
    ):
        yield


def forked_for_conformance(backend):
    """`forked_ranks`, with what the conformance suite's cases import on that backend."""
    return forked_ranks(torch=True) if backend == "gloo" else forked_ranks("ml_dtypes")


def fork_programs_from(server):
    """For the rest of this process, which fork_server.py has forked."""
    _await_start([server])
    subprocess.Popen = _popen(lambda env: server, programs=True)


def restore_signals():
    """A ``preexec_fn``. A shell starts background jobs with these ignored; a server undoes that."""
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP:
        signal.signal(number, signal.SIG_DFL)


def _choosing_servers(modules, torch):
    """A function from a process's variables to the server that is to fork it."""
    if torch and sys.platform == "linux":
        _turns(torch, *modules)  # Now, or they would use up a job's timeout.

    def choose(env):
        extra = ["ml_dtypes"] * ("SIMULATED_CUDA" in env and not torch)
        return next(_turns(torch, *dict.fromkeys([*modules, *extra])))

    return choose


def _popen(choose_server, programs, children=False):
    class ForkingPopen(Popen):
        def __init__(self, args, *more, **options):
            self._options = options
            self._command = None if more else _forkable(args, options)
            super().__init__(args, *more, **options)

        def _execute_child(self, *arguments):
            if not self._command or not (programs or self._command[1][:2] in _RANKS):
                return super()._execute_child(*arguments)
            pipes = arguments[10:16]  # The two ends of stdin, of stdout and of stderr.
            ends = pipes[0], pipes[3], pipes[5]
            streams = [own if end == -1 else end for own, end in enumerate(ends)]
            self.pid = _fork(choose_server, *self._command, self._options, streams, children)
            self._child_created = True
            return self._close_pipe_fds(*pipes)

    return ForkingPopen


def _forkable(command, options):
    """What precedes Python in the command, and Python's arguments. None if no server will do."""
    words = [*map(str, command)] if isinstance(command, list | tuple) else []
    if sys.platform != "linux" or sys.executable not in words:
        return None
    at = words.index(sys.executable)
    prefix, arguments = words[:at], words[at + 1 :]
    if arguments[:1] in (["-u"], ["--"]):
        del arguments[0]
    plain = (
        arguments
        and (arguments[0] in ("-c", "-uPc", "-m") or not arguments[0].startswith("-"))
        and (not prefix or _only_picks_a_host(prefix))
        and _start_up_settings(options.get("env") or os.environ) == _start_up_settings(_SERVER_ENV)
        and options.get("preexec_fn") in (None, restore_signals)
        and not options.get("pass_fds")
    )
    return (prefix, arguments) if plain else None


def _only_picks_a_host(prefix):
    """Whether it is one that `Hosts.command` makes, with or without a host table."""
    return prefix[1:3] == ["netns", "exec"] and (not prefix[4:] or prefix[4:-1] == WITH_HOST_TABLE)


def _start_up_settings(env):
    names = env.keys() - {"PYTHONPATH", "PYTHONIOENCODING", "PYTHONUNBUFFERED"}
    found = {name: env[name] for name in names if name.startswith(_READ_AT_START)}
    return {"OMP_NUM_THREADS": "1"} | found


@functools.cache
def _turns(torch, *modules):
    """Ranks take them in turn, so as to differ in their addresses and in the hashes of strings."""
    if not modules:
        return itertools.cycle(_servers(torch))
    sockets = []
    for parent in _servers(torch)[: 1 if torch else 2]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(parent, [pickle.dumps({"modules": modules})], [theirs.fileno()])
        atexit.register(ours.close)
        sockets.append(ours)
    return itertools.cycle(_await_start(sockets))


@functools.cache
def _servers(torch):
    modules = _LIBRARIES + _WITH_TORCH * torch
    sockets = []
    for _ in range(2 if torch else 4):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            script = Path(__file__).with_name("fork_server.py")
            process = Popen(
                [sys.executable, "-uP", script, str(theirs.fileno()), *modules],
                env=_SERVER_ENV,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        atexit.register(_stop, process, ours)
        sockets.append(ours)
    return _await_start(sockets)


def _await_start(servers):
    assert all(each.recv(16) for each in servers), "a fork server did not start"
    return servers


def _stop(process, requests):
    requests.close()
    process.kill()
    process.wait()


def _fork(choose_server, prefix, arguments, options, streams, children):
    env = dict(options.get("env") or os.environ)
    server = choose_server(env)
    request = {"arguments": arguments, "env": env, "children": children}
    request["folder"] = os.path.abspath(options.get("cwd") or ".")
    request["group"] = os.getpgrp() if (group := options.get("process_group")) is None else group
    request["session"] = options.get("start_new_session", False)
    assert request["group"], "a forked process cannot lead a new group"
    with ExitStack() as stack:
        request["beside"] = stack.enter_context(_on_host(prefix)) if prefix else None
        stack.enter_context(_adopting_orphans())
        reading, writing = os.pipe()
        answer = stack.enter_context(open(reading, "rb"))
        with open(writing, "wb"):
            socket.send_fds(server, [pickle.dumps(request)], [writing, *streams])
        pid = answer.read()  # It ends once the process's first parent has gone.
    assert pid, "the fork server could not start a process"
    return int(pid)


@contextmanager
def _on_host(prefix):
    """The id of a process that is in the namespaces to which ``prefix`` leads."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Popen([*prefix, "sh", "-c", "echo; read -r _"], **pipes) as process:
        assert process.stdout.readline(), f"{prefix} failed"
        yield process.pid


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    with _adopting:
        assert prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0
        try:
            yield
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)
