"""Lists, tuples and dicts, nested to any depth: their leaves, and copies with other leaves."""

import copy
import functools
import itertools
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any

from aiocoll._core.limits import MAX_OBJECT_DEPTH

_LISTS = (list, tuple)

Rebuild = Callable[[Mapping[str, object]], object]
"""Takes the new leaves by their names."""


def is_container(given: Any) -> bool:
    kind: type = type(given)
    return _is_container(kind)


@functools.lru_cache(maxsize=256)  # Asking Mapping is slow.
def _is_container(kind: type) -> bool:
    return issubclass(kind, (*_LISTS, Mapping))


class Leaves:
    """What a container holds, in an order on which ranks agree."""

    def __init__(self, container: object, name: str) -> None:
        self.values: list[object] = []
        self.names: list[str] = []
        """The path to each, such as ``t['a'][0]``."""
        self._gaps = [""]  # The brackets, keys and commas before each leaf, and after the last.
        self._add(container, name, 0)

    def spell(self, parts: list[str]) -> str:
        """The container as text, with ``parts`` in place of the leaves."""
        return "".join(itertools.chain(*zip(self._gaps, [*parts, ""], strict=True)))

    def _add(self, container: Any, name: str, depth: int) -> None:
        if depth >= MAX_OBJECT_DEPTH:
            raise ValueError(f"{name[:80]}... has over {MAX_OBJECT_DEPTH} levels, or a cycle")
        items: list[tuple[Any, object]]
        if is_list := isinstance(container, _LISTS):
            items = list(enumerate(container))
        else:  # Ranks may have filled their dicts in different orders.
            items = sorted(((repr(k), v) for k, v in container.items()), key=lambda kv: kv[0])
            for (key, _), (following, _) in itertools.pairwise(items):
                if key == following:
                    raise ValueError(
                        f"two keys read as {name}[{key}], so ranks cannot pair them. Use names"
                    )
        gaps, comma = self._gaps, ""
        gaps[-1] += "[" if is_list else "{"
        for key, value in items:
            gaps[-1] += comma if is_list else f"{comma}{key}: "
            comma = ", "
            if is_container(value):
                self._add(value, f"{name}[{key}]", depth + 1)
            else:
                self.values.append(value)
                self.names.append(f"{name}[{key}]")
                gaps.append("")
        gaps[-1] += "]" if is_list else "}"


def rebuilder(given: Any, name: str, replaced: Container[str]) -> Rebuild | None:
    """What makes, once, a copy of ``given`` as it is now. None if it has no leaf to replace."""
    if not is_container(given):
        return (lambda new: new[name]) if name in replaced else None
    items = enumerate(given) if isinstance(given, _LISTS) else given.items()
    parts = {k: part for k, v in items if (part := rebuilder(v, f"{name}[{k!r}]", replaced))}
    if not parts:
        return None
    kind, made = type(given), _changeable(given)

    def rebuild(new: Mapping[str, object]) -> object:
        for key, part in parts.items():
            made[key] = part(new)
        if issubclass(kind, tuple):
            return getattr(kind, "_make", tuple)(made)
        if type(made) is not kind:
            with suppress(TypeError):  # A mapping that is not made from a dict becomes one.
                return kind(made)
        return made

    return rebuild


def _changeable(container: Any) -> Any:
    if isinstance(container, list | dict):
        return copy.copy(container)  # With its attributes, such as a state_dict's _metadata.
    return list(container) if isinstance(container, tuple) else dict(container)
