"""The types in the signatures of operations."""

from typing import Any, Protocol, TypedDict, TypeVar

T = TypeVar("T")
A = TypeVar("A", covariant=True)
Key = str | int


class ArrayOf(Protocol[A]):
    """A NumPy, torch or CuPy array. ``A`` is its library's array of the same dtype and any shape.

    It is a protocol so that a type checker needs neither torch nor CuPy.
    """

    def squeeze(self) -> A: ...

    # JAX arrays and NumPy scalars lack it, and results are not of their kind.
    def __iadd__(self, other: Any, /) -> Any: ...


class _Timing(TypedDict, total=False):
    timeout: float | None
    stream: Any


class Options(_Timing, total=False):
    """What every collective takes."""

    key: Key | None


class MessageOptions(_Timing, total=False):
    """What every send and receive takes."""

    tag: Key
