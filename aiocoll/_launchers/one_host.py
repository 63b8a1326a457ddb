"""Where the ranks of a job on one host meet, with no address given."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from aiocoll._control.address import Address
from aiocoll._folders import user_folder


def job_socket(*identity: object) -> Address:
    """A path for this job alone. The rendezvous removes its socket when it stops."""
    name = hashlib.blake2b(repr(identity).encode(), digest_size=12).hexdigest()
    return Address("ipc", path=os.path.join(user_folder(), name))


def launching_process(variable: str) -> tuple[int, bytes]:
    """The id and start time of the ancestor that set ``variable``, past any wrapper scripts."""
    pid, started = os.getppid(), b""
    with suppress(OSError):
        while True:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            parent, started = int(fields[1]), fields[19]
            inherited = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
            if f"\0{variable}=".encode() not in inherited:
                break
            pid = parent
    return pid, started
