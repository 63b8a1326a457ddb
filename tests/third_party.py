"""Installs backends as a third party's package would, such as the one in examples/."""

import sys
from pathlib import Path

from aiocoll._backends import discovery

EXAMPLES = Path(__file__).parents[1] / "examples"
SOCKET = "socket_backend:SocketBackend"


def declare(site, **backends):
    """Make ``site`` declare these entry points. Gives the folders to put on the import path."""
    (info := site / "third_party-1.dist-info").mkdir(parents=True, exist_ok=True)
    entries = (f"{name} = {target}\n" for name, target in backends.items())
    (info / "entry_points.txt").write_text("".join(["[aiocoll.backends]\n", *entries]))
    return [str(site), str(EXAMPLES)]


def install(monkeypatch, site, **backends):
    """`declare` them, for this process and the ranks that it starts."""
    for folder in declare(site, **backends):
        monkeypatch.syspath_prepend(folder)


def keep_only(*names, **extra):
    """Leave this process with only these backends, of which "socket" is the example's."""
    sys.path.append(str(EXAMPLES))
    known = {**discovery._scan(tuple(sys.path)), "socket": {SOCKET: "test"}}
    chosen = {name: known[name] for name in names}
    chosen.update((name, {target: "test"}) for name, target in extra.items())
    discovery._entry_points = lambda rescan=False: chosen
