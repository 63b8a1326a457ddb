import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from internals.limits import set_limits
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics import exposition, parser
from prometheus_client.parser import text_string_to_metric_families
from waiting import eventually, failure, results

import aiocoll
from aiocoll import metrics
from aiocoll.testing import local_groups


@pytest.fixture
def registry():
    registry = CollectorRegistry()
    registry.register(metrics.Collector())
    return registry


def scrape(registry, group):
    """That group's samples, through both text formats. The strict one refuses duplicates."""
    list(parser.text_string_to_metric_families(exposition.generate_latest(registry).decode()))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [each for family in families for each in family.samples]
    assert len({(each.name, *each.labels.items()) for each in samples}) == len(samples)
    return [each for each in samples if each.labels["group"] == group]


def test_every_metric_counts_fast_and_planned_calls(make_groups, registry):
    name = 'a"} 1\n\\é'
    first, second = groups = make_groups(2, name=name)
    early = first.allreduce(np.ones(2))
    time.sleep(0.11)
    results([second.allreduce(np.ones(2)), early])
    results(group.allreduce(np.ones(4)[::2]) for group in groups)
    assert failure(first.barrier(key=1, timeout=0))
    waiting = first.recv(1), first.recv(1, out=np.ones(0), tag=1)

    def value(metric, **labels):
        wanted = {"group": name, "rank": "0", **labels}
        found = (each for each in scrape(registry, name) if each.name == f"aiocoll_{metric}")
        return next((each.value for each in found if each.labels == wanted), None)

    peer = {"peer": "1", "peer_label": first.labels[1]}
    assert value("rank_info", label=first.labels[0], backend=first.backends["cpu"]) == 1
    assert value("operations_total", operation="allreduce") == 2
    assert value("failures_total", error="CollectiveTimeout") == 1
    assert (value("bytes_total"), value("pending_operations"), value("world_size")) == (32, 2, 2)
    assert value("peer_wait_seconds_total", **peer) > 0
    duration = "operation_duration_seconds"
    assert value(f"{duration}_count", operation="allreduce") == 2
    assert value(f"{duration}_count", operation="barrier") == 1
    assert value(f"{duration}_sum", operation="allreduce") > 0.11
    assert value(f"{duration}_bucket", operation="allreduce", le="0.1") < 2
    assert value(f"{duration}_bucket", operation="allreduce", le="100.0") == 2
    assert value("lost_ranks") == 0

    second.abort()
    assert all(map(failure, waiting)) and eventually(lambda: value("lost_ranks") == 1)
    assert (value("lost_peer_info", **peer), value("pending_operations")) == (1, 0)


def test_scraping_goes_on_while_groups_are_split_and_replaced(registry):
    stop, errors = threading.Event(), []

    def keep_scraping():
        try:
            while not stop.wait(0.002):
                scrape(registry, "m")
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=keep_scraping)).start()
    try:
        with local_groups(3, "m") as groups:
            twins = [*results(g.split(0) for g in groups), *results(g.split(0) for g in groups)]
            results(group.barrier() for group in twins)
            counts = [s.value for s in scrape(registry, "m/0") if s.name.endswith("ations_total")]
            assert counts == [2, 2, 2]
            groups[0].abort()
            smaller = results(group.shrink() for group in groups[1:])
            sizes = [s.value for s in scrape(registry, "m") if s.name == "aiocoll_world_size"]
            assert sizes == [2, 2]
            results(group.close() for group in [*twins, *smaller])
    finally:
        stop.set()
        thread.join()
    assert not errors and not scrape(registry, "m")


def test_only_the_slowest_peers_get_a_series(registry, monkeypatch):
    set_limits(monkeypatch, most_peers_in_metrics=1)
    with local_groups(3, "p") as groups:
        results([groups[0].barrier(), groups[2].barrier(), groups[1].barrier()])
        waits = [each.labels for each in scrape(registry, "p") if "peer_wait" in each.name]
    assert [each["peer"] for each in waits if each["rank"] == "0"] == ["1"]


def test_the_missing_extra_is_named():
    code = f"import sys; sys.modules['prometheus_client'] = None; import {aiocoll.__name__}.metrics"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "pip install 'aiocoll[prometheus]'" in done.stderr
