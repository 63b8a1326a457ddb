"""Checks the small arguments: keys, ranks, names, times and streams."""

import math
import numbers
import operator
import sys
from typing import Any

from aiocoll._core.limits import MAX_NAME_BYTES, MAX_RANKS

# The first byte of an encoded key keeps these apart.
_TEXT, _NUMBER, _INTERNAL = b"s", b"i", b"#"
# The key of a call in a scope is the scope's name, this byte, and the call's own key. The name is
# _SCOPE and an encoded key; or _SERVICE, a name, _END_OF_SERVICE and the number of a call, if any.
# UTF-8 has no use for either end.
END_OF_SCOPE, _END_OF_SERVICE = b"\xff", b"\xfe"
_SCOPE, _SERVICE = b"@", b"@v"
# The own keys of the calls that wait for a scope's end. native/match/record.hpp explains them.
OUTCOME, DRAINED = b"$", b"%"


def encode_key(key: object, name: str = "key") -> bytes:
    if isinstance(key, str):
        encoded = _TEXT + key.encode(errors="surrogatepass")
    else:
        number = integer(key, name, "a str or an int")
        if number.bit_length() > 8 * MAX_NAME_BYTES:  # Python may refuse to print it.
            raise ValueError(f"a {name} has at most {MAX_NAME_BYTES} bytes")
        encoded = _NUMBER + b"%d" % number
    if len(encoded) > MAX_NAME_BYTES + 1:
        raise ValueError(f"a {name} has at most {MAX_NAME_BYTES} bytes, not {len(encoded) - 1}")
    return encoded


def internal_key(number: int) -> bytes:
    """A key that no user can give."""
    return _INTERNAL + b"%d" % number


def scope_name(key: bytes) -> bytes:
    return _SCOPE + key


def service_name(key: bytes) -> bytes:
    """The names of its calls' scopes start with this."""
    return _SERVICE + key + _END_OF_SERVICE


def split_scope(key: bytes) -> tuple[bytes, bytes]:
    """The name of the scope that a call is in, if any, and its own key."""
    name, _, own = key.partition(END_OF_SCOPE) if key.startswith(_SCOPE) else (b"", b"", key)
    return name, own


def describe_scope(name: bytes) -> str:
    if not name.startswith(_SERVICE):
        return f"scope {decode_key(name.removeprefix(_SCOPE))!r}"
    key, _, call = name.removeprefix(_SERVICE).partition(_END_OF_SERVICE)
    service = f"service {decode_key(key)!r}"
    return f"call {call.decode()} of {service}" if call else service


def decode_key(key: bytes) -> str | int | None:
    if key.startswith(_SCOPE):
        name, own = split_scope(key)
        is_users = own.startswith((_TEXT, _NUMBER))
        return f"{describe_scope(name)}, {decode_key(own)!r}" if is_users else describe_scope(name)
    if key.startswith(_TEXT):
        return key[1:].decode(errors="surrogatepass")
    return int(key[1:]) if key else None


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
