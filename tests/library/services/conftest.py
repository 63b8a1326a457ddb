import gc

import pytest
from components import require
from hosts import Hosts
from internals.faults import log_over_network
from internals.probes import log_of

from aiocoll.testing import local_groups


@pytest.fixture(
    params=[
        pytest.param(("asyncio", {}, False), id="asyncio"),
        pytest.param(("asyncio", {"use_uvloop": True}, True), id="uvloop-network"),
        pytest.param(("trio", {}, False), id="trio"),
    ]
)
def setting(request):
    return request.param


@pytest.fixture
def anyio_backend(setting):
    return setting[:2]


@pytest.fixture
def groups(setting, caplog, monkeypatch):
    """Three ranks, whose log is in shared memory or goes through a sequencer."""
    if setting[2]:
        log_over_network(monkeypatch)
    with local_groups(3, backend="zmq" if setting[2] else "shm") as groups:
        assert log_of(groups[0]).shared is not setting[2]
        yield groups
    gc.collect(1)
    assert not caplog.get_records("call")


@pytest.fixture(params=["zmq", "gloo", "ucc"])
def across_hosts(request):
    """A function that starts ``target(backend)`` on three ranks of two hosts."""
    backend = request.param
    if backend != "zmq":
        require(backend)
    if backend == "gloo":
        request.getfixturevalue("forked_with_torch")
    with Hosts(2) as hosts:
        yield lambda target: hosts.ranks(target, [0, 1, 1], backend, env=hosts.meeting())
