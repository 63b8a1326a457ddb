"""``"auto"`` sends nothing in the clear unless every rank's address is private."""

import logging
import os
from logging.handlers import BufferingHandler

import numpy as np
import pytest
from aiocoll_zmq import ZmqBackend
from hosts import Hosts
from third_party import keep_only

import aiocoll

pytestmark = pytest.mark.usefixtures("forked_ranks")

PUBLIC = ["198.51.100.1", "198.51.100.2"]
COUNT = 20_000  # Too many elements to travel with the match.


@pytest.fixture
def hosts():
    with Hosts(2) as hosts:
        for host, ip in enumerate(PUBLIC):
            hosts.add_address(host, f"{ip}/24")
        yield hosts


def choices(private):
    keep_only("shm", "socket", "zmq")
    logging.getLogger("aiocoll").addHandler(log := BufferingHandler(1000))
    rank, found = int(os.environ["AIOCOLL_RANK"]), {}

    def note(case, joining):
        group = joining.wait()
        assert (group.allreduce(np.ones(COUNT)).wait() == group.world_size).all()
        found[case] = group.backends["cpu"], [record.getMessage() for record in log.buffer]
        log.flush()
        return group

    note("private", aiocoll.join("private", address=f"{private}:29500")).close().wait()
    public = {"address": f"{PUBLIC[0]}:29500"}
    note("named", aiocoll.join("named", backend="socket", **public)).close().wait()
    whole = note("public", aiocoll.join("public", **public))
    note("within a host", whole.split(rank // 2)).close().wait()
    note("between hosts", whole.split(0)).close().wait()
    note("shrunk", whole.shrink()).close().wait()

    # The host that is added has the only public address.
    mixed = {"address": "0.0.0.0:29501" if rank == 0 else f"{private}:29501"}
    if rank == 2:
        grown = note("grown", aiocoll.join_running("mixed", address=f"{PUBLIC[0]}:29501"))
    else:
        grown = note("grown", aiocoll.join("mixed", world_size=2, **mixed).wait().grow(1))
    grown.close().wait()

    def refuse(*_):
        raise OSError("no cable")

    ZmqBackend.__init__ = refuse
    with pytest.raises(aiocoll.BackendError) as failure:
        aiocoll.join("failing", address=f"{PUBLIC[0]}:29502").wait()
    return found, str(failure.value)


def test_auto_encrypts_where_an_address_is_public(hosts):
    with hosts.ranks(choices, [0, 0, 1], hosts.ips[0], env={"AIOCOLL_TOKEN": "t" * 32}) as job:
        results = job.results()
    for found, failure in results:
        assert found["private"] == found["named"] == ("socket", [])
        assert found["within a host"] == ("shm", [])
        for case in "public", "between hosts", "shrunk", "grown":
            name, (warning,) = found[case]
            assert name == "zmq"
            assert "passes over backend 'socket': it sends in the clear, and 198.51.100." in warning
        assert "no cable" in failure and "socket: it sends in the clear" in failure
