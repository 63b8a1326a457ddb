"""Only what private.txt lists may use aiocoll's private names. CONTRIBUTING.md has the rule.

It searches text, so as to find them also in the source that a test gives its ranks, and in patches.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DEFINED = re.compile(r"(?m)(?:^|def |class |self\.)(_[A-Za-z]\w*)")
MODULES = re.compile(r"aiocoll[\w.]*[.:](_[A-Za-z]\w*)")
IMPORTED = re.compile(r"from aiocoll[\w.]* import (\([^)]*\)|.*)")
ATTRIBUTES = re.compile(r"""(?:\.(?<!self\.)|, ")(_[A-Za-z]\w*)""")
# Tests use these of Python, of torch or of their own classes, and aiocoll has them too.
NOT_OURS = {
    *("_C", "_device_types", "_exit", "_get_sequence_number_for_group", "_join", "_peers"),
    *("_replace", "_schema", "_secret", "_timeout", "_version", "_world"),
}


def private_names(source, ours):
    imported = re.findall(r"\b_[A-Za-z]\w*", " ".join(IMPORTED.findall(source)))
    if attributes := ours.intersection(ATTRIBUTES.findall(source)):
        attributes -= set(DEFINED.findall(source))
    return {*MODULES.findall(source), *imported, *attributes}


def test_the_list_is_exact():
    product = (path for top in ("aiocoll", "plugins") for path in (ROOT / top).rglob("*.py"))
    ours = {name for path in product for name in DEFINED.findall(path.read_text())} - NOT_OURS
    used = {
        str(path.relative_to(ROOT)): names
        for path in (ROOT / "tests").rglob("*.py")
        if path != Path(__file__) and (names := private_names(path.read_text(), ours))
    }
    listed = tuple(re.findall(r"(?m)^tests/\S+", (ROOT / "tests/private.txt").read_text()))
    unlisted = {path: names for path, names in used.items() if not path.startswith(listed)}
    assert not unlisted, "Use the public API, or a helper of tests/internals."
    needless = [each for each in listed if not any(path.startswith(each) for path in used)]
    assert not needless, "Take these out of tests/private.txt."


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from aiocoll._core import reactor", {"_core"}),
        ("from aiocoll.weights import (\n    Shard,\n    _session,\n)", {"_session"}),
        ("import aiocoll_ucc._team", {"_team"}),
        ('monkeypatch.setattr("aiocoll._log.link.LIMIT", 0)', {"_log"}),
        ('monkeypatch.setattr(group, "_runtime", None)', {"_runtime"}),
        ("groups[0]._runtime.evicted()", {"_runtime"}),
        ("self._runtime = aiocoll.__version__, state._metadata", set()),
    ],
)
def test_each_way_of_using_one_is_found(source, found):
    assert private_names(source, {"_runtime"}) == found
