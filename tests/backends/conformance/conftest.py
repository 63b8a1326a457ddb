from pathlib import Path

import pytest

_PLUGINS = """[aiocoll.backends]
socket = socket_backend:SocketBackend
wrong-sum = broken_backends:WrongSum
early = broken_backends:EarlyCompletion
blocking = broken_backends:BlockedLoop
idle = broken_backends:Idle
unconcerned = broken_backends:Unconcerned
leaky = broken_backends:Leaky
crashing = broken_backends:Crashing
"""


@pytest.fixture(scope="module", autouse=True)
def _installed_plugins(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "checked-1.dist-info").mkdir()
    (site / "checked-1.dist-info/entry_points.txt").write_text(_PLUGINS)
    with pytest.MonkeyPatch.context() as patch:
        for folder in site, Path(__file__).parent, Path(__file__).parents[3] / "examples":
            patch.syspath_prepend(folder)
        yield
