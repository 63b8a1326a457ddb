import pytest
from third_party import SOCKET, install

_ENGINES = {"strict": "matching_engines:Strict", "native": "matching_engines:Native"}


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """Installs the test engines as a third party would, and gives their instances by rank.

    Small calls reach them too.
    """
    monkeypatch.setenv("AIOCOLL_BYPASS", "0")
    install(monkeypatch, tmp_path, socket=SOCKET, **_ENGINES)
    from matching_engines import Strict

    yield Strict.opened
    Strict.opened.clear()
