"""Reads values from the environment, remembering where each came from."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from aiocoll._core.errors import RendezvousError

T = TypeVar("T")
Environ = Mapping[str, str]
# A value, and the variable or argument that it came from.
Found = tuple[T, str]


def text(environ: Environ, variable: str) -> str:
    return environ.get(variable, "").strip()


def read(environ: Environ, variable: str, parse: Callable[[str], T]) -> Found[T] | None:
    value = text(environ, variable)
    try:
        return (parse(value), variable) if value else None
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


def require(environ: Environ, variable: str, parse: Callable[[str], T], sign: str) -> Found[T]:
    """Read a variable that a launcher always sets along with the variable ``sign``."""
    if found := read(environ, variable, parse):
        return found
    raise RendezvousError(
        f"{sign} is set but {variable} is not. Pass on all of the launcher's variables, or give "
        "rank=, world_size= and address="
    )


def parse_integer(value: str) -> int:
    try:
        return int(value)
    except ValueError:
        raise ValueError(f"{value!r} is not a whole number") from None
