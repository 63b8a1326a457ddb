"""How the key of a collective, or the tag of a message, is spelled in the log."""

from aiocoll._core.limits import MAX_NAME_BYTES
from aiocoll._core.validation import integer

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
