"""The processes of a run: its ranks, spares to replace them, and the rendezvous."""

import contextlib
import itertools
import os
import secrets
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from pathlib import Path

from components import UCC_LIBRARY
from hosts import Hosts
from third_party import SOCKET, declare

PATIENCE = 30  # Seconds of silence that count as a hang.
SPARES = 2

_PORT = 29500


class Process:
    def __init__(self, arguments: list, log: Path, prefix: list[str], **options) -> None:
        self.log = log
        with open(log, "wb") as out:
            self.popen = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                **options,
            )

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def descriptors(self) -> str:
        return " ".join(map(os.readlink, Path(f"/proc/{self.popen.pid}/fd").iterdir()))

    def holdings(self) -> dict[str, int]:
        proc = Path(f"/proc/{self.popen.pid}")
        children = 0
        for thread in (threads := list((proc / "task").iterdir())):
            with contextlib.suppress(OSError):  # The thread may have just ended.
                children += len((thread / "children").read_text().split())
        maps = (proc / "maps").read_text()
        return {
            "descriptors": len(os.listdir(proc / "fd")),
            "threads": len(threads),
            "children": children,
            "shared mappings": maps.count("/memfd:") + maps.count("/dev/shm/"),
        }


class Worker(Process):
    def __init__(self, host: int, arguments: list, log: Path, prefix: list[str], **options) -> None:
        self.host = host
        self._pipe, theirs = Pipe()
        self._command = None
        with theirs:
            command = ["-m", "chaos.rank", theirs.fileno(), *arguments]
            super().__init__(command, log, prefix, pass_fds=[theirs.fileno()], **options)

    def tell(self, *command) -> None:
        self._command = command
        self._pipe.send(command)

    def hear(self):
        who = f"process {self.popen.pid}, in {self._command},"
        assert self._pipe.poll(PATIENCE), f"{who} hangs"
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"{who} ended with {self.popen.wait(PATIENCE)}") from None

    def kill(self) -> None:
        super().kill()
        self._pipe.close()


def ask(workers: list[Worker], *command) -> list:
    for worker in workers:
        worker.tell(*command)
    return [worker.hear() for worker in workers]


class Processes:
    """With ``hosts``, each process is started on one of them, and has a token."""

    def __init__(self, folder: Path, backend: str, heartbeat: float, hosts: Hosts | None) -> None:
        self.folder = folder
        self.home = folder / "home"  # Where the processes would leave files.
        self.home.mkdir()
        paths = [*declare(folder, socket=SOCKET), Path(__file__).parents[1]]
        env = {name: value for name, value in os.environ.items() if not name.startswith("AIOCOLL_")}
        env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
        env["MALLOC_ARENA_MAX"] = "1"  # malloc_trim leaves the free end of any other resident.
        if UCC_LIBRARY.exists():
            env["AIOCOLL_UCC_LIBRARY"] = os.environ.get("AIOCOLL_UCC_LIBRARY", str(UCC_LIBRARY))
        self._address, prefixes = f"ipc://{self.home}/rendezvous", [[]]
        if hosts is not None:
            env["AIOCOLL_TOKEN"] = secrets.token_hex(16)
            self._address = f"{hosts.ips[0]}:{_PORT}"
            prefixes = [hosts.command(host) for host in range(len(hosts.ips))]
        self._prefixes = prefixes
        self._options = {"env": env | {"TMPDIR": str(self.home)}, "cwd": self.home}
        self._logs = (folder / f"{number}.log" for number in itertools.count())
        self._arguments = [self._address, backend, heartbeat]
        self.workers: list[Worker] = []
        self._spares: list[Worker] = []
        # A process of its own, so that newcomers can find the group whichever rank has died.
        command = ["-m", "aiocoll", "rendezvous", self._address]
        self.rendezvous = Process(command, next(self._logs), prefixes[0], **self._options)

    def wait_for_rendezvous(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while self._address not in self.rendezvous.output():
            assert time.monotonic() < deadline, "the rendezvous did not start"
            time.sleep(0.01)

    def recruit(self, host: int) -> Worker:
        """Spares start ahead of need, since Python takes longer to start than a round does."""
        ahead = max(SPARES // len(self._prefixes), 1)
        while len(here := [each for each in self._spares if each.host == host]) <= ahead:
            log, prefix = next(self._logs), self._prefixes[host]
            self._spares.append(Worker(host, self._arguments, log, prefix, **self._options))
            self.workers.append(self._spares[-1])
        self._spares.remove(here[0])
        return here[0]

    def bury(self, worker: Worker) -> None:
        worker.kill()
        assert worker.popen.returncode == -signal.SIGKILL, "the victim had ended by itself"
        assert "Traceback" not in worker.output(), "the victim had logged an exception"
        self.workers.remove(worker)

    def dismiss(self) -> None:
        for worker in self.workers:
            worker.tell()
        self.rendezvous.signal(signal.SIGTERM)
        for process in [*self.workers, self.rendezvous]:
            assert process.popen.wait(PATIENCE) == 0, f"process {process.popen.pid} failed at exit"
            assert "Traceback" not in process.output(), "a process logged an exception"
        left = list(self.home.iterdir())
        assert not left, f"files were left: {left}"

    def stacks(self, ranks: list[Worker]) -> str:
        active = [worker for worker in self.workers if worker not in self._spares]
        for worker in active:
            worker.signal(signal.SIGCONT)
            worker.signal(signal.SIGUSR1)
        time.sleep(1)
        names = {worker: f"rank {rank}" for rank, worker in enumerate(ranks)}
        names[self.rendezvous] = "rendezvous"
        return "\n".join(
            f"--- {names.get(each, 'no rank')}, process {each.popen.pid}, "
            f"exit code {each.popen.poll()}\n{each.output()[-8000:]}"
            for each in [*active, self.rendezvous]
        )

    def close(self) -> None:
        for process in [*self.workers, self.rendezvous]:
            process.kill()
