"""Records, registered types and Python numbers, in the log and on an engine between hosts."""

import dataclasses
import secrets

import numpy as np
import pytest
from hosts import Hosts

import aiocoll

pytestmark = pytest.mark.usefixtures("forked_ranks")


@dataclasses.dataclass
class Table:
    rows: object


def exchange_values():
    aiocoll.register_type(Table)
    with aiocoll.join() as group:
        for count in 2, 100_000:
            tables = np.zeros((3, count), [("name", "U2"), ("at", "M8[s]"), ("flag", "u1")])
            tables["name"], tables["at"] = [["a"], ["b"], ["cd"]], np.arange(count)
            mine = tables[group.rank]
            assert np.array_equal(group.allgather(mine).wait(), tables)
            assert np.array_equal(group.broadcast(mine.copy(), 2).wait(), tables[2])
            assert np.array_equal(
                [t.rows for t in group.allgather_object(Table(mine)).wait()], tables
            )
            sent = group.send(mine, (group.rank + 1) % 3)
            assert np.array_equal(group.recv((group.rank - 1) % 3).wait(), tables[group.rank - 1])
            sent.wait()
            total = group.allreduce({"sums": [np.ones(count)], "seen": 2**63}).wait()
            assert set(total["sums"][0]) == {3}
        return total["seen"]


def test_values_cross_hosts():
    with Hosts(2) as hosts:
        env = {"AIOCOLL_ADDRESS": f"{hosts.ips[0]}:29500", "AIOCOLL_BACKEND": "zmq"}
        env["AIOCOLL_TOKEN"] = secrets.token_hex(16)
        with hosts.ranks(exchange_values, [0, 1, 0], env=env, timeout=100) as job:
            assert job.results() == [3 * 2**63] * 3
