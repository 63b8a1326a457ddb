"""Three ranks on two hosts, over each backend that crosses hosts."""

import pytest
from components import require
from hosts import Hosts


@pytest.fixture(params=["zmq", "gloo", "ucc"])
def across_hosts(request):
    """A function that starts ``target(backend)`` on the ranks."""
    backend = request.param
    if backend != "zmq":
        require(backend)
    if backend == "gloo":
        request.getfixturevalue("forked_with_torch")
    with Hosts(2) as hosts:
        yield lambda target: hosts.ranks(target, [0, 1, 1], backend, env=hosts.meeting())
