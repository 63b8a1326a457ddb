from pathlib import Path

import pytest

_ENTRY_POINTS = """\
[aiocoll.backends]
socket = socket_backend:SocketBackend
strict = matching_engines:Strict
native = matching_engines:Native
"""


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """Installs the test engines as a third party would, and gives their instances by rank.

    Small calls reach them too.
    """
    monkeypatch.setenv("AIOCOLL_BYPASS", "0")
    folder = tmp_path / "engines-1.0.dist-info"
    folder.mkdir()
    (folder / "entry_points.txt").write_text(_ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    from matching_engines import Strict

    yield Strict.opened
    Strict.opened.clear()
