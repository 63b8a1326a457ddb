import pytest
from third_party import SOCKET, install

_BROKEN = {
    "wrong-sum": "broken_backends:WrongSum",
    "early": "broken_backends:EarlyCompletion",
    "blocking": "broken_backends:BlockedLoop",
    "idle": "broken_backends:Idle",
    "unconcerned": "broken_backends:Unconcerned",
    "leaky": "broken_backends:Leaky",
    "crashing": "broken_backends:Crashing",
}


@pytest.fixture(scope="module", autouse=True)
def _installed_plugins(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        install(patch, tmp_path_factory.mktemp("site"), socket=SOCKET, **_BROKEN)
        yield
