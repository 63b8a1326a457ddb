"""Two ranks over no-op stubs of the CUDA driver, NCCL and CuPy, which show aiocoll's own cost."""

import contextlib
import json
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from aiocoll_nccl import _library

from aiocoll._cuda import driver

HERE = Path(__file__).parent
_WRITTEN = re.findall(r"(?m)^STUB\((\w+)", (HERE / "driver.c").read_text())
DRIVER_CALLS = sorted({*_WRITTEN, *driver.PROTOTYPES})


def build(folder: Path) -> None:
    """The C files have the functions that do something. The others are made here."""
    counted = [f"STUB({name}, ())" for name in DRIVER_CALLS if name not in _WRITTEN]
    nccl = (HERE / "nccl.c").read_text()
    refused = [f"REFUSED({name})" for name in _library.PROTOTYPES if f" {name}(" not in nccl]
    libraries = {"libcuda.so.1": ("driver", counted), "libnccl.so.2": ("nccl", refused)}
    for name, (source, rest) in libraries.items():
        text = "\n".join([f'#include "{HERE / source}.c"', *rest])
        command = ["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run([*command, "-xc", "-"], input=text.encode(), check=True, timeout=120)


class Pair:
    """Two running processes of rank.py."""

    def __init__(self, processes: list[subprocess.Popen]) -> None:
        self._processes = processes

    def ask(self, *request) -> list:
        for process in self._processes:
            print(json.dumps(request), file=process.stdin, flush=True)
        return self.answers()

    def answers(self) -> list:
        lines = [process.stdout.readline() for process in self._processes]
        if not all(lines):
            raise AssertionError("a rank over the stubs has ended")
        return list(map(json.loads, lines))


@contextlib.contextmanager
def start(folder: Path, installed: Path | None = None) -> Iterator[Pair]:
    """``folder`` has the built stubs. ``installed`` has another aiocoll, to run instead."""
    python = [sys.executable]
    environment = os.environ | {
        "STUB_FOLDER": str(folder),
        "LD_LIBRARY_PATH": str(folder),
        "AIOCOLL_NCCL_LIBRARY": str(folder / "libnccl.so.2"),
    }
    if installed:
        python.append("-S")  # Or the editable install's import hook would come first.
        environment["PYTHONPATH"] = f"{installed}{os.pathsep}{sysconfig.get_path('purelib')}"
    address = f"ipc://{folder}/{installed.name if installed else 'ours'}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "0", "1":
            command = [*python, HERE / "rank.py", rank, address]
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            )
            stack.callback(processes[-1].kill)
        pair = Pair(processes)
        for file, backends in pair.answers():
            assert backends == {"cpu": "shm", "cuda": "nccl"}, backends
            assert not installed or Path(file).is_relative_to(installed), file
        yield pair
        for process in processes:
            process.stdin.close()
        assert [process.wait(60) for process in processes] == [0, 0]
