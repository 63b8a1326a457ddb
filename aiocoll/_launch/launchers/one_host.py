"""Where the ranks of a job on one host meet, with no address given."""

import hashlib
import os

from aiocoll._control.transport.address import Address
from aiocoll._core.folders import user_folder


def job_socket(*identity: object) -> Address:
    """A path for this job alone. The rendezvous removes its socket when it stops."""
    name = hashlib.blake2b(repr(identity).encode(), digest_size=12).hexdigest()
    return Address("ipc", path=os.path.join(user_folder(), name))
