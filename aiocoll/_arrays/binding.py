"""Which GPU a rank uses, as far as that is known without the driver."""

import sys
from numbers import Integral
from typing import Any

from aiocoll._core.errors import BackendUnavailableError


class Binding:
    """A rank's GPU: given at the join, or else fixed by its first CUDA array. For any thread."""

    def __init__(self, local_rank: int = 0, ordinal: int | None = None) -> None:
        self.local_rank = local_rank
        self.hint: int | None = None
        """The current GPU of the last caller that may be sent a CUDA array."""
        self.abilities: Any = None
        """The `Abilities` of the group's CUDA engine, once a launch has shown them."""
        # setdefault decides a race with no lock, which a forked child could find held.
        self._fixed = {} if ordinal is None else {"ordinal": ordinal}

    @property
    def ordinal(self) -> int | None:
        return self._fixed.get("ordinal")

    def fix(self, ordinal: int) -> int:
        """Take this GPU unless the rank has one. Returns the rank's."""
        return self._fixed.setdefault("ordinal", ordinal)

    def note_caller(self) -> bool:
        """The current device belongs to a thread, and the rank's may be chosen on another.

        Returns whether the rank or the caller has a GPU.
        """
        if self._fixed:
            return True
        self.hint = hint = _library_device()
        return hint is not None


def _library_device() -> int | None:
    """This thread's device in an array library that is using CUDA already."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    try:
        if torch and torch.cuda.is_initialized():
            return int(torch.cuda.current_device())
        return int(cupy.cuda.Device().id) if cupy else None
    except Exception:  # It may be half imported, or have no driver.
        return None


def parse_device(device: object) -> tuple[bool, int | None]:
    """Whether ``device=`` names a GPU, and which one, if that is known yet."""
    if device is None:
        return False, None
    if type(device).__module__.partition(".")[0] == "cupy" and hasattr(device, "id"):
        device = device.id
    elif not isinstance(device, str | Integral) and not hasattr(device, "type"):
        raise TypeError(
            f"device must be a name such as 'cuda:0', a number or a library's device, "
            f"not {type(device).__name__}"
        )
    text = f"cuda:{device}" if isinstance(device, Integral) else str(device).strip().lower()
    kind, colon, index = text.partition(":")
    if kind == "cpu":
        return False, None
    if kind != "cuda":
        raise BackendUnavailableError(
            f"no backend moves arrays on device {device!r}. Give 'cpu', 'cuda' or 'cuda:N'"
        )
    if colon and not index.isdecimal():
        raise ValueError(f"device is {device!r}, but GPUs are numbered from 0, as in 'cuda:0'")
    return True, int(index) if colon else _library_device()
