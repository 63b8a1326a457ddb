"""The one way to start local processes, the variables of a rank, and words for an exit."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from aiocoll._core.cpus import count_cores
from aiocoll._core.folders import make_socket_folder

# Its input ends when its parent does, even by SIGKILL.
_GUARD = """
trap '' HUP INT QUIT TERM TSTP TTIN TTOU USR1 USR2
echo ready
read -r _
rm -rf -- "$1"
kill -s KILL 0
"""


class GuardedProcesses:
    """A process group that never outlives this process, however that ends.

    Its leader is a shell, the guard, which then kills the group and removes `folder`. That folder
    is private, and can hold sockets.
    """

    def __init__(self) -> None:
        self.folder = make_socket_folder()
        self._processes: list[subprocess.Popen[bytes]] = []
        try:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "aiocoll-guard", self.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=0,
            )
        except OSError:
            os.rmdir(self.folder)
            raise
        self.closed = False
        _open.add(self)
        assert self._guard.stdout is not None
        self._guard.stdout.readline()

    def start(
        self, command: Sequence[str], env: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start a process in the group. The options are those of `subprocess.Popen`."""
        options.setdefault("stdin", subprocess.DEVNULL)
        process = subprocess.Popen(command, env=env, process_group=self._guard.pid, **options)
        self._processes = [*(each for each in self._processes if each.returncode is None), process]
        return process

    def signal(self, number: int) -> None:
        """Signal the processes and their descendants, all at once."""
        if self.closed:  # Once the guard is reaped, its id may be another group's.
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)
        for process in self._processes:
            with suppress(ProcessLookupError):
                if process.returncode is None and os.getpgid(process.pid) != self._guard.pid:
                    process.send_signal(number)

    def close(self) -> None:
        """Leave no process and no file."""
        if self.closed:
            return
        self.signal(signal.SIGKILL)
        self.closed = True
        for process in self._processes:
            process.wait()
        self._guard.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


_open: weakref.WeakSet[GuardedProcesses] = weakref.WeakSet()


def _disown_all() -> None:
    """A fork must neither keep its parent looking alive, nor end its parent's processes."""
    for each in _open:
        assert each._guard.stdin is not None
        each._guard.stdin.close()
        each.closed = True


os.register_at_fork(after_in_child=_disown_all)


def rank_variables(local_rank: int, ranks: int, node: int = 0, nodes: int = 1) -> dict[str, str]:
    """For one of the ``ranks`` that each of the ``nodes`` has."""
    place = {"RANK": str(node * ranks + local_rank), "WORLD_SIZE": str(nodes * ranks)}
    own = {f"AIOCOLL_{name}": value for name, value in place.items()}
    return place | own | {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(ranks)}


def private_meeting(folder: str) -> dict[str, str]:
    """Variables with an address and a token that no other job knows."""
    address = f"ipc://{folder}/{secrets.token_hex(4)}"
    return {"AIOCOLL_ADDRESS": address, "AIOCOLL_TOKEN": secrets.token_hex(32)}


def import_path() -> str:
    """A PYTHONPATH with which a new process can import what this one can."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


def threads_for_each(ranks: int) -> int:
    return max(1, count_cores() // ranks)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
