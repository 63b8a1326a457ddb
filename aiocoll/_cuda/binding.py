"""Which GPU a rank uses."""

import sys
from contextlib import suppress
from ctypes import c_int
from numbers import Integral

from aiocoll._core.errors import BackendUnavailableError
from aiocoll._cuda.device import Device, get_device
from aiocoll._cuda.driver import CudaError, fetch


class Binding:
    """Given at the join, or else fixed by the rank's first CUDA array. For any thread."""

    def __init__(self, local_rank: int = 0, device: Device | None = None) -> None:
        self._local_rank = local_rank
        self._hint: int | None = None
        # setdefault decides a race with no lock, which a forked child could find held.
        self._fixed = {} if device is None else {"device": device}

    @property
    def device(self) -> Device | None:
        return self._fixed.get("device")

    def claim(self, device: Device) -> None:
        """Fix the device, or refuse one that differs from it."""
        mine = self._fixed.setdefault("device", device)
        if mine.ordinal != device.ordinal:
            raise ValueError(
                f"the array is on {device}, but this rank uses {mine}. Move it there, or join "
                f"with device='{device}'. For several GPUs in one process, use join_devices()"
            )

    def default(self) -> Device:
        """The device for an array that has nothing else to go by. It may block."""
        return self.device or self._fixed.setdefault("device", get_device(self._guess()))

    def note_caller(self) -> None:
        """The current device belongs to a thread, and `default` is called on another."""
        if not self._fixed:
            self._hint = library_device()

    def _guess(self) -> int:
        if self._hint is None:
            return self._local_rank % max(fetch("cuDeviceGetCount", c_int), 1)
        return self._hint


def library_device() -> int | None:
    """This thread's device in an array library that is using CUDA already."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch or cupy:
        with suppress(Exception):  # It may be half imported, or have no driver.
            if torch and torch.cuda.is_initialized():
                return int(torch.cuda.current_device())
            if cupy:
                return int(cupy.cuda.Device().id)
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
    return True, int(index) if colon else library_device()


def require_gpu(ordinal: int | None) -> None:
    """Refuse a ``device=`` that is not there. It may block."""
    try:
        if ordinal is None:
            fetch("cuDeviceGetCount", c_int)
        else:
            get_device(ordinal)
    except CudaError as error:
        raise BackendUnavailableError(f"no backend moves arrays on a GPU here: {error}") from None
