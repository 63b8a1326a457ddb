"""Shows how the ranks' calls differ: the difference first, however many arrays they have."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aiocoll._core.errors import name_ranks

_CALLS_SHOWN = 8
_ARRAYS_NAMED = 3
# Up to this length a call is shown whole, and its difference is plain to see.
_SHORT = 100
_MOST_CHARACTERS = 200
_MOST_DEPTH = 64

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKENS = re.compile(rf"{_QUOTED}|\[[\d,*]+\]|(?P<open>[\[{{(])|(?P<close>[\]}})])|(?P<mark>[,:] )")
_CONTAINER = re.compile(r"(?<![\w\]])[\[{]")  # Not the bracket of a shape.


class _Call(NamedTuple):
    """A signature, taken apart at its list or dict."""

    before: str
    arrays: dict[str, str]
    after: str


def describe_mismatch(calls: Iterable[tuple[int, str]], difference: str = "") -> str:
    """What follows the words "the ranks disagree". The ``difference`` may be known already."""
    ranks_by_call: dict[str, list[int]] = {}
    for rank, call in calls:
        ranks_by_call.setdefault(call, []).append(rank)
    shown = dict(list(ranks_by_call.items())[:_CALLS_SHOWN])
    if difference:
        lines = [f": {difference}.", *_by_ranks(shown.items())]
    elif max(map(len, shown)) <= _SHORT:
        lines = [".", *_by_ranks(shown.items())]
    else:
        lines = _long_calls(shown)
    if len(ranks_by_call) > len(shown):
        lines.append(f"  and {len(ranks_by_call) - len(shown)} more, in the error's .calls")
    return "\n".join(lines)


def _long_calls(shown: dict[str, list[int]]) -> list[str]:
    calls, ranks = [_take_apart(call) for call in shown], list(shown.values())
    wholes = [f"{call.before}{'...' if call.arrays else ''}{call.after}" for call in calls]
    paths = list({path: None for call in calls for path in call.arrays})
    differing = [path for path in paths if len({call.arrays.get(path) for call in calls}) > 1]
    if not differing or len({call.before for call in calls}) > 1:
        texts = [
            text if len(text) <= _MOST_CHARACTERS else whole
            for text, whole in zip(shown, wholes, strict=True)
        ]
        return [".", *_by_ranks(zip(texts, ranks, strict=True))]
    first, *others = differing
    found = [call.arrays.get(first, "has none") for call in calls]
    lines = [f" about {_clipped(first)}.", *_by_ranks(zip(found, ranks, strict=True))]
    if others:
        named = ", ".join(map(_clipped, others[:_ARRAYS_NAMED]))
        rest = f" and {len(others) - _ARRAYS_NAMED} more" if len(others) > _ARRAYS_NAMED else ""
        lines.append(f"They also differ in {named}{rest}.")
    if len(set(wholes)) > 1:
        lines += ["The rest of the calls:", *_by_ranks(zip(wholes, ranks, strict=True))]
    return lines


def _by_ranks(texts: Iterable[tuple[str, list[int]]]) -> list[str]:
    """A line for each text. Long ones start shortly before their first difference."""
    merged: dict[str, list[int]] = {}
    for text, ranks in texts:
        merged.setdefault(text, []).extend(ranks)
    start = 0
    if max(map(len, merged)) > _MOST_CHARACTERS:
        pairs = enumerate(zip(min(merged), max(merged), strict=False))
        same = next((at for at, (a, b) in pairs if a != b), min(map(len, merged)))
        start = same - _SHORT // 2 if same > _SHORT else 0
    return [
        f"  {name_ranks(ranks)}: {'...' if start else ''}{_clipped(text[start:])}"
        for text, ranks in merged.items()
    ]


def _clipped(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."


def _take_apart(call: str) -> _Call:
    if (found := _CONTAINER.search(call)) is None:
        return _Call(call, {}, "")
    items, end = _items(call, found.start())
    return _Call(call[: found.end()], dict(_leaves("t", items, 0)), call[end - 1 :])


def _leaves(path: str, items: list[tuple[str, str]], depth: int) -> Iterator[tuple[str, str]]:
    for label, text in items:
        nested = depth < _MOST_DEPTH and text.startswith(("[", "{"))
        inner, end = _items(text, 0) if nested else ([], 0)
        if inner and end == len(text):
            yield from _leaves(f"{path}[{label}]", inner, depth + 1)
        else:
            yield f"{path}[{label}]", text


def _items(text: str, start: int) -> tuple[list[tuple[str, str]], int]:
    """The keys or indices and the values of the container that opens there, and where it ends."""
    items: list[tuple[str, str]] = []
    depth, begin, label = 0, start + 1, ""
    for token in _TOKENS.finditer(text, start):
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if depth == 1 and token[0] == ": " and not label:
            label, begin = text[begin : token.start()], token.end()
        elif depth == 0 or (depth == 1 and token[0] == ", "):
            if value := text[begin : token.start()]:
                items.append((label or str(len(items)), value))
            if depth == 0:
                return items, token.end()
            label, begin = "", token.end()
    return items, len(text) + 1
