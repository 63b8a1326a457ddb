"""One of the suite's processes: ``python -m`` this, with the backend, device and folder."""

import asyncio
import faulthandler
import inspect
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from aiocoll._backends import discovery
from aiocoll._core.errors import CollectiveError
from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.features import FEATURES
from aiocoll.testing._conformance.gpu_arrays import find_gpu_arrays
from aiocoll.testing._conformance.rank_info import OPENING, RankInfo


def _listen(suite: Connection, orders: SimpleQueue[Any]) -> None:
    try:
        while True:
            orders.put(suite.recv())
    except (EOFError, OSError):
        os._exit(1)  # The suite has gone, and a feature may be waiting for ever.


def main(backend: str, device: str, folder: Path) -> None:
    faulthandler.enable()
    os.environ["AIOCOLL_BYPASS"] = "0"  # Or small calls would never reach the backend.
    # A rank that the suite froze must not outlive it: the system hangs up on such a process.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    suite = Client(str(folder / "suite"))
    orders: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(suite, orders), daemon=True).start()
    try:
        # Asked here, since the answer may depend on the launcher.
        discovery.make_offer(backend, True, None if device == "cuda" else discovery.AUTO)
        arrays = find_gpu_arrays() if device == "cuda" else Arrays()
    except CollectiveError as error:
        suite.send((os.getpid(), str(error), False))
        orders.get()
        return
    suite.send((os.getpid(), None, discovery.load(backend).survives_killed_ranks))

    by_size: dict[int, RankInfo] = {}
    while order := orders.get():
        name, pids = order
        if len(pids) not in by_size:
            rank = pids.index(os.getpid())
            if not by_size:  # The first group has every process.
                arrays.settle(rank)
            by_size[len(pids)] = RankInfo(
                backend, arrays, folder, rank, pids, lambda text: suite.send(("expecting", text))
            )
        try:
            me = by_size[len(pids)]
            me.expecting(OPENING)
            _ = me.group
            outcome = FEATURES[name].run(me)
            if inspect.iscoroutine(outcome):
                asyncio.run(outcome)
        except (AssertionError, CollectiveError) as error:
            kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            suite.send(("failed", f"{kind}{error}"))
        except Exception:
            suite.send(("failed", traceback.format_exc().strip()))
        else:
            suite.send(("passed", ""))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
