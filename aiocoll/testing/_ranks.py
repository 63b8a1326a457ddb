"""A job whose ranks are fresh processes, which a test controls from outside."""

import asyncio
import inspect
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self
from urllib.parse import quote

from aiocoll._core.validation import check_count
from aiocoll._launch.processes.pickling import pack
from aiocoll._launch.processes.start import GuardedProcesses, import_path

_Target = Callable[..., object] | Path | str
_Variables = Mapping[str, str]

# A rank's own folder. It does not depend on AIOCOLL_RANK, which `env` may replace.
_FOLDER = "_AIOCOLL_TESTING_FOLDER"
_POLL_SECONDS = 0.005


class Ranks:
    """Start ``target(*args)`` in ``n`` new processes, where a bare `aiocoll.join` finds the rest.

    A wait that cannot be satisfied raises `AssertionError` with each rank's output. Leaving the
    block kills the remaining ranks and their descendants, and so does the death of this process.

    Args:
        target: A plain or async function, a script's `Path`, or source text.
        n: How many ranks.
        args: The function's arguments. A script gets them as text, on its command line.
        timeout: Seconds from the start, by which every wait ends.
        env: Variables to add: a mapping, or a function from a rank to one.
        wrap: ``wrap(rank, command)`` gives the command to run in place of ``command``. It must
            ``exec`` that, for signals to reach the rank.

    Example::

        def survive():
            group = aiocoll.join().wait()
            Ranks.report("ready")
            ...

        with Ranks(survive, 3) as job:
            job.expect("ready")
            job.kill(1)
            results = job.results([0, 2])
    """

    address: str
    """Where the ranks meet, unless ``env`` names another ``AIOCOLL_ADDRESS``."""
    processes: Sequence[subprocess.Popen[bytes]]
    """Each rank's process."""

    def __init__(
        self,
        target: _Target,
        n: int,
        *args: object,
        timeout: float = 60,
        env: _Variables | Callable[[int], _Variables] | None = None,
        wrap: Callable[[int, list[str]], Sequence[str]] | None = None,
    ) -> None:
        n = check_count(n, "n")
        self._guarded = GuardedProcesses()
        self._folder = Path(self._guarded.folder)
        self._deadline = time.monotonic() + timeout
        self._returns = callable(target)
        self.address = f"file://{self._folder}/address"
        self.processes = started = list[subprocess.Popen[bytes]]()
        common = {"AIOCOLL_WORLD_SIZE": str(n), "AIOCOLL_ADDRESS": self.address}
        try:
            command = [sys.executable, *self._arguments(target, args)]
            for rank in range(n):
                (folder := self._folder / str(rank)).mkdir()
                own = {"AIOCOLL_RANK": str(rank), "OMP_NUM_THREADS": "1", _FOLDER: str(folder)}
                extra = env(rank) if callable(env) else env or {}
                variables = {**os.environ, **common, **own, **extra}
                paths = filter(None, [variables.get("PYTHONPATH"), import_path()])
                variables["PYTHONPATH"] = os.pathsep.join(paths)
                words = wrap(rank, command.copy()) if wrap else command
                with open(folder / "out", "wb") as out, open(folder / "err", "wb") as err:
                    started.append(self._guarded.start(words, variables, stdout=out, stderr=err))
        except BaseException:
            self.close()
            raise

    @classmethod
    def run(cls, target: _Target, n: int, *args: object, **options: Any) -> list[Any]:
        """Run a job to its end, and return its `results`.

        Args:
            target, n, args: As for `Ranks`.
            options: Its ``timeout``, ``env`` and ``wrap``.
        """
        with cls(target, n, *args, **options) as job:
            return job.results()

    @staticmethod
    def report(label: str, value: object = None) -> None:
        """In a rank: answer the test's ``expect(label)``.

        Args:
            label: Names the report.
            value: What `expect` lists for this rank. It is pickled.
        """
        _publish(_own_folder("report") / _message(label), pack(value, "The value"))

    @staticmethod
    def hear(label: str) -> Any:
        """In a rank: block until the test calls ``tell(label)``, and return its value.

        Args:
            label: As given to `tell`.
        """
        path = _own_folder("hear").parent / _message(label)
        while not path.exists():
            if not path.parent.exists():
                sys.exit("the test has ended")
            time.sleep(_POLL_SECONDS)
        return pickle.loads(path.read_bytes())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the remaining ranks, and delete their output."""
        self._guarded.close()

    def kill(self, rank: int) -> None:
        """End a rank with SIGKILL.

        Args:
            rank: The one to end.
        """
        self.signal(rank, signal.SIGKILL)

    def stop(self, rank: int) -> None:
        """Freeze a rank with SIGSTOP.

        Args:
            rank: The one to freeze, until `resume`.
        """
        self.signal(rank, signal.SIGSTOP)

    def resume(self, rank: int) -> None:
        """Let a frozen rank go on.

        Args:
            rank: One that `stop` has frozen.
        """
        self.signal(rank, signal.SIGCONT)

    def signal(self, rank: int, number: int) -> None:
        """Send a signal to a rank, unless it has exited.

        Args:
            rank: The one that gets it.
            number: Such as ``signal.SIGINT``.
        """
        self.processes[self._checked(rank)].send_signal(number)

    def tell(self, label: str, value: object = None) -> None:
        """Release the ranks that wait in ``hear(label)``, now or later.

        Args:
            label: Names the message.
            value: What `hear` returns. It is pickled.
        """
        _publish(self._folder / _message(label), pack(value, "The value"))

    def expect(self, label: str, ranks: Iterable[int] | None = None) -> list[Any]:
        """Wait until the ranks have called ``report(label)``, and list the values.

        Args:
            label: As given to `report`.
            ranks: Which to wait for. By default all.

        Raises:
            AssertionError: One ended without reporting, or the job's ``timeout`` passed.
        """
        return [self._read(rank, _message(label), repr(label)) for rank in self._chosen(ranks)]

    def wait(self, ranks: Iterable[int] | None = None) -> list[int]:
        """Wait until the ranks have exited; list their exit codes, ``-N`` for signal ``N``.

        Args:
            ranks: Which to wait for. By default all.

        Raises:
            AssertionError: The job's ``timeout`` passed.
        """
        chosen = self._chosen(ranks)
        for rank in chosen:
            while self.processes[rank].poll() is None:
                self._pause(f"rank {rank} to exit")
        return [self.processes[rank].returncode for rank in chosen]

    def results(self, ranks: Iterable[int] | None = None) -> list[Any]:
        """Require a clean exit; list what the function returned, or what the script printed.

        Args:
            ranks: Which to wait for. By default all.

        Raises:
            AssertionError: One of them failed, or the job's ``timeout`` passed.
        """
        chosen = self._chosen(ranks)
        if any(self.wait(chosen)):
            self._fail("a rank failed")
        if self._returns:
            return [self._read(rank, "result", "a result") for rank in chosen]
        return [self.stdout(rank) for rank in chosen]

    def stdout(self, rank: int) -> str:
        """What a rank has written to its standard output so far.

        Args:
            rank: Whose output to read.
        """
        return self._file(rank, "out").read_text(errors="replace")

    def stderr(self, rank: int) -> str:
        """What a rank has written to its standard error so far.

        Args:
            rank: Whose output to read.
        """
        return self._file(rank, "err").read_text(errors="replace")

    def _arguments(self, target: _Target, args: tuple[object, ...]) -> list[str]:
        if isinstance(target, Path):
            return [str(target), *map(str, args)]
        if isinstance(target, str):
            return ["-c", textwrap.dedent(target), *map(str, args)]
        if not callable(target):
            raise TypeError(f"target must be a function, a Path or source text, not {target!r}")
        _publish(self._folder / "call", pack((target, args), "The function or an argument"))
        return ["-c", f"from {__name__} import _main; _main()"]

    def _checked(self, rank: int) -> int:
        if rank not in range(len(self.processes)):
            raise ValueError(f"the job has ranks 0 to {len(self.processes) - 1}, not {rank!r}")
        return rank

    def _chosen(self, ranks: Iterable[int] | None) -> list[int]:
        return list(range(len(self.processes)) if ranks is None else map(self._checked, ranks))

    def _file(self, rank: int, name: str) -> Path:
        return self._folder / str(self._checked(rank)) / name

    def _read(self, rank: int, name: str, what: str) -> Any:
        path = self._file(rank, name)
        while not path.exists():
            if self.processes[rank].poll() is not None and not path.exists():
                self._fail(f"rank {rank} ended without reporting {what}")
            self._pause(f"rank {rank} to report {what}")
        return pickle.loads(path.read_bytes())

    def _pause(self, what: str) -> None:
        if time.monotonic() > self._deadline:
            self._fail(f"timed out waiting for {what}")
        time.sleep(_POLL_SECONDS)

    def _fail(self, why: str) -> NoReturn:
        outputs = (
            f"--- rank {rank}, exit code {process.poll()}\n{self.stdout(rank)}{self.stderr(rank)}"
            for rank, process in enumerate(self.processes)
        )
        raise AssertionError("\n".join([why, *outputs]))


def _own_folder(method: str) -> Path:
    if _FOLDER not in os.environ:
        raise RuntimeError(f"Ranks.{method}() works only in a process that Ranks has started")
    return Path(os.environ[_FOLDER])


def _message(label: str) -> str:
    return f"message.{quote(str(label), safe='')}"


def _publish(path: Path, data: bytes) -> None:
    draft = path.with_name(f"draft.{path.name}")
    draft.write_bytes(data)
    draft.replace(path)


def _main() -> None:
    # A shell starts background jobs with SIGINT ignored, and Python would keep that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder = Path(os.environ[_FOLDER])
    function, args = pickle.loads((folder.parent / "call").read_bytes())
    result = function(*args)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    _publish(folder / "result", pack(result, "The result"))
