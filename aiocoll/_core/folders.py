"""Temporary folders that can hold a Unix socket."""

import os
import stat
import tempfile
from contextlib import suppress

from aiocoll._core.errors import RendezvousError

# A socket's whole path must fit in about 100 bytes.
_LONGEST_TEMP_DIR = 50


def socket_root() -> str:
    """The temporary directory, unless its path is too long."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= _LONGEST_TEMP_DIR else "/tmp"


def make_socket_folder() -> str:
    """Only this user can enter it. The caller removes it."""
    return tempfile.mkdtemp(prefix="aiocoll-", dir=socket_root())


def user_folder() -> str:
    """A folder that only this user can enter, and that all of the user's processes find."""
    # All of a user's jobs share it and it stays: no rank can know that it is the last to need it.
    folder = os.path.join(socket_root(), f"aiocoll-{os.geteuid()}")
    advice = "Set TMPDIR to another folder, or set AIOCOLL_ADDRESS"
    try:
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        found = os.lstat(folder)
    except OSError as error:
        raise RendezvousError(f"cannot make {folder}: {error.strerror}. {advice}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise RendezvousError(f"{folder} is not a folder that only this user can enter. {advice}")
    return folder
