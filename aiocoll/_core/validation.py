"""Checks the small arguments: ranks, names, times and streams."""

import math
import numbers
import operator
import sys
from typing import Any

from aiocoll._core.limits import MAX_NAME_BYTES, MAX_RANKS


def integer(value: object, name: str, expected: str = "an int") -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)  # type: ignore[arg-type]
        except TypeError:
            pass
    raise TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def check_rank(value: object, name: str, world_size: int) -> int:
    rank = value if type(value) is int else integer(value, name)
    if not 0 <= rank < world_size:
        raise ValueError(f"{name}={rank} is out of range: the ranks are 0 to {world_size - 1}")
    return rank


def check_integer(
    value: object, name: str, least: float = -math.inf, most: float = math.inf
) -> int:
    """Return an argument as an int. NumPy's integers count, and a bool does not.

    Args:
        value, name: The argument, and its name for the error.
        least, most: The range that it must lie in.

    Raises:
        TypeError, ValueError: It is no integer, or is out of range.
    """
    number = integer(value, name)
    if not least <= number <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def check_count(value: object, name: str) -> int:
    """A number of ranks."""
    return check_integer(value, name, 1, MAX_RANKS)


def check_seconds(value: object, name: str) -> float:
    """None means for ever."""
    if value is None:
        return math.inf
    if type(value) is float and value >= 0:  # The check for numbers.Real is slow.
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    try:
        seconds = float(value)
    except OverflowError:
        seconds = -math.inf if value < 0 else math.inf
    if not seconds >= 0:
        raise ValueError(f"{name} must be zero or more seconds, not {value}")
    return seconds


def check_timeout(value: object, name: str) -> float:
    """Return a time limit in seconds, which must be above zero. None gives ``math.inf``.

    Args:
        value, name: The argument, and its name for the error.

    Raises:
        TypeError, ValueError: It is no number, or is not above zero.
    """
    if not (seconds := check_seconds(value, name)):
        raise ValueError(f"{name} must be above zero; math.inf turns it off")
    return seconds


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a group's name must be a str, not {type(name).__name__}")
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise ValueError(
            f"a group's name has 1 to {MAX_NAME_BYTES} bytes, not {len(name.encode())}"
        )
    return name


def stream_handle(stream: Any) -> int:
    """The driver's handle for a ``stream`` argument."""
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "cuda_stream"):  # torch and CuPy, from before that protocol
        handle = stream.cuda_stream
    elif hasattr(stream, "stream_id") and "torch" in sys.modules:  # torch.Stream, of any device
        if stream.device.type != "cuda":
            raise TypeError(f"stream must be a CUDA stream, not one on {stream.device}")
        if (handle := getattr(stream, "native_handle", None)) is None:  # Older releases lack it.
            names = "stream_id", "device_index", "device_type"
            fields = {name: getattr(stream, name) for name in names}
            handle = sys.modules["torch"].cuda.Stream(**fields).cuda_stream
    elif hasattr(stream, "wait_event"):
        handle = getattr(stream, "ptr", None)
    else:
        handle = stream
    if isinstance(handle, bool) or not isinstance(handle, int):
        raise TypeError(
            "stream must be a torch or CuPy stream, have __cuda_stream__, or be a handle as an "
            f"int, not {type(stream).__name__}"
        )
    if not 0 <= handle < 2**64:
        raise ValueError(f"stream={handle} is not the handle of a CUDA stream")
    return int(handle)
