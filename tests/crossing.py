"""Counts the bytes that large collectives send between two hosts."""

import numpy as np
from hosts import Hosts

import aiocoll
from aiocoll.testing import Ranks

# The least that must cross, in multiples of the largest array: a sum needs both directions.
LEAST = {"allreduce": 2, "broadcast": 1, "allgather": 1, "reduce_scatter": 1}
PATIENCE = 120


def make(group, kind, nbytes):
    """Make one call whose largest array has about that size, and check its result."""
    size = group.world_size
    rows = np.full((size, nbytes // 4 // size), group.rank + 1, "f4")
    if kind == "broadcast":
        result, expected = group.broadcast(rows, size - 1), size
    elif kind == "allgather":
        result, expected = group.allgather(rows[0]), np.arange(1, size + 1)[:, None]
    else:
        result, expected = getattr(group, kind)(rows), size * (size + 1) // 2
    assert (result.wait(PATIENCE) == expected).all()


def counted(label, work, *arguments):
    """In a rank: do the work while `count` looks."""
    Ranks.report(f"before {label}")
    Ranks.hear(label)
    work(*arguments)
    Ranks.report(f"after {label}")
    Ranks.hear(f"counted {label}")


def count(hosts, job, label, ranks=None):
    job.expect(f"before {label}", ranks)
    before = hosts.bytes_carried()
    job.tell(label)
    job.expect(f"after {label}", ranks)
    carried = hosts.bytes_carried() - before
    job.tell(f"counted {label}")
    return carried


def _make_each(backends, nbytes):
    for backend in backends:
        with aiocoll.join(backend, backend=backend) as group:
            assert group.backends["cpu"] == backend
            for kind in LEAST:
                counted(f"{backend} {kind}", make, group, kind, nbytes)


def multiples_of_the_least(placement, backends, nbytes):
    """For each backend and collective. Headers, acknowledgements and heartbeats count."""
    with (
        Hosts(2) as hosts,
        hosts.ranks(
            _make_each, placement, backends, nbytes, env=hosts.meeting(), timeout=300
        ) as job,
    ):
        found = {
            backend: {
                kind: count(hosts, job, f"{backend} {kind}") / (least * nbytes)
                for kind, least in LEAST.items()
            }
            for backend in backends
        }
        job.results()
    return found
