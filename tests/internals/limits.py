"""Times and sizes that no option sets, and that a test cannot wait for or fill."""

import pkgutil
from contextlib import contextmanager
from functools import partial

import pytest

_LIMITS = {
    "blame_seconds": "aiocoll._log.link:_BLAME_SECONDS",
    "chunk_bytes": "aiocoll._algorithms.packing:CHUNK_BYTES",
    "engine_release_seconds": "aiocoll._log.link:_RELEASE_SECONDS",
    "first_opening_seconds": "aiocoll._backends.opening:_FIRST_PATIENCE_SECONDS",
    "flood_period_seconds": "aiocoll._diagnostics.floods:_PERIOD_SECONDS",
    "full_group_seconds": "aiocoll._control.joining:_FULL_PATIENCE",
    "gloo_connect_timeout": "aiocoll_gloo._connecting:_CONNECT_TIMEOUT",
    "key_memory_seconds": "aiocoll._core.limits:KEY_MEMORY_SECONDS",
    "least_opening_seconds": "aiocoll._backends.opening:_LEAST_SECONDS",
    "most_peers_in_metrics": "aiocoll.metrics:_MOST_PEERS",
    "newcomer_return_seconds": "aiocoll._runtime.regrouping:_RETURN_SECONDS",
    "occupant_seconds": "aiocoll._control.joining:_OCCUPANT_PATIENCE",
    "rendezvous_heartbeat_seconds": "aiocoll._control.rendezvous.server:HEARTBEAT_TIMEOUT",
    "retire_seconds": "aiocoll._control.channel:_RETIRE_TIMEOUT",
    "run_settle_seconds": "aiocoll._cli._supervisor:_SETTLE_SECONDS",
    "served_settle_seconds": "aiocoll._api.services.requests:_SETTLE_SECONDS",
    # Of weight sync:
    "claim_forgotten_seconds": "aiocoll.weights._connections:_FORGOTTEN_SECONDS",
    "claim_heartbeat_seconds": "aiocoll.weights._connections:_CLAIM_HEARTBEAT_SECONDS",
    "claim_warning_seconds": "aiocoll.weights._claim:_WARNING_SECONDS",
    "consumer_seconds": "aiocoll.weights._session:_CONSUMER_SECONDS",
    "gathering_seconds": "aiocoll.weights._delivery:_GATHERING",
    "longest_stall_seconds": "aiocoll.weights._delivery:_LONGEST_STALL_SECONDS",
    "queued_bytes": "aiocoll.weights._update:_QUEUED_BYTES",
    "tick_seconds": "aiocoll.weights._delivery:_TICK_SECONDS",
}


def limit(name):
    return pkgutil.resolve_name(_LIMITS[name])


def set_limits(monkeypatch, **values):
    for name, value in values.items():
        limit(name)  # One that has been renamed must fail, and not be set in vain.
        module, constant = _LIMITS[name].split(":")
        monkeypatch.setattr(pkgutil.resolve_name(module), constant, value)


@contextmanager
def small_buckets():
    """Weights travel in buckets of 256 KiB, of which a subscriber queues four."""
    from aiocoll.weights import _bucketing, _publisher, _session

    with pytest.MonkeyPatch.context() as patch:
        for module in _publisher, _session:
            patch.setattr(
                module, "make_bucketing", partial(_bucketing.make_bucketing, bucket_bytes=256 << 10)
            )
        set_limits(patch, queued_bytes=1 << 20)
        yield


def hasten_heartbeats(monkeypatch, factor):
    """Divide the heartbeat timeout of each join. Gives a list of those that were asked for."""
    from aiocoll._api import joining

    asked, settings = [], joining._settings

    def sooner(*arguments):
        asked.append(arguments[-1])
        return settings(*arguments[:-1], arguments[-1] / factor)

    monkeypatch.setattr(joining, "_settings", sooner)
    return asked


def end_flood_period():
    """Warnings that have been repeated are logged singly again."""
    from aiocoll._diagnostics import floods

    floods.report_floods()
