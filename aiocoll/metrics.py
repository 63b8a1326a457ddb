"""Prometheus metrics for the groups that are open in this process."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator

try:
    from prometheus_client import Metric, registry
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "aiocoll.metrics needs prometheus_client: pip install 'aiocoll[prometheus]'",
        name=error.name,
    ) from error

from aiocoll._api.group import Group, open_groups
from aiocoll._diagnostics.history import latencies

__all__ = ["Collector"]

_MOST_PEERS = 32
_FAMILIES = {
    "rank": ("info", "A rank that this process holds, with its label and its backend."),
    "world_size": ("gauge", "Ranks in the group."),
    "operations": ("counter", "Operations started."),
    "failures": ("counter", "Operations that failed."),
    "bytes": ("counter", "For each operation, the larger of its input and its output."),
    "operation_duration_seconds": ("histogram", "Time from an operation's call to its end."),
    "pending_operations": ("gauge", "Operations that have not ended."),
    "peer_wait_seconds": ("counter", "Time by which a peer arrived at operations after this rank."),
    "lost_ranks": ("gauge", "Ranks that have closed, died or been cut off."),
    "lost_peer": ("info", "A rank that has closed, died or been cut off."),
}
# Open groups can share a name and a rank. Their samples add up, but for these the newest's counts.
_NOT_ADDED = {"rank", "world_size", "lost_ranks", "lost_peer"}

# The family, what its name ends with, the labels beside `group` and `rank`, and the value.
_Sample = tuple[str, str, dict[str, str], float]


class Collector(registry.Collector):
    """A ``prometheus_client`` collector for every group that is open in this process.

    It gives counts, bytes, latency histograms, pending operations, the time spent waiting for each
    peer, and lost ranks, as metrics whose names start with ``aiocoll_``. Any thread may scrape it,
    and no other rank takes part. A group that `shrink`, `grow` or `replace` makes counts from zero.

    Example::

        prometheus_client.REGISTRY.register(aiocoll.metrics.Collector())
        prometheus_client.start_http_server(9100)
    """

    def describe(self) -> list[Metric]:
        """The metrics without their samples, by which a registry checks their names."""
        return [Metric(f"aiocoll_{name}", text, kind) for name, (kind, text) in _FAMILIES.items()]

    def collect(self) -> list[Metric]:
        """The metrics as they are now."""
        series: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        for group in list(open_groups):
            if not group.closed:
                own = ("group", group.name), ("rank", str(group.rank))
                for family, suffix, labels, value in _samples(group):
                    key = family, suffix, (*own, *labels.items())
                    series[key] = value if family in _NOT_ADDED else series[key] + value
        metrics = dict(zip(_FAMILIES, self.describe(), strict=True))
        for (family, suffix, pairs), value in series.items():
            metrics[family].add_sample(metrics[family].name + suffix, dict(pairs), value)
        return list(metrics.values())


def _samples(group: Group) -> Iterator[_Sample]:
    stats, labels, lost = group.stats(), group.labels, group.lost_ranks

    def peer(rank: int) -> dict[str, str]:
        return {"peer": str(rank), "peer_label": labels[rank]}

    yield "rank", "_info", {"label": labels[group.rank], "backend": group.backends["cpu"]}, 1
    yield "world_size", "", {}, group.world_size
    for name, count in stats.operations.items():
        yield "operations", "_total", {"operation": name}, count
    for name, count in stats.failures.items():
        yield "failures", "_total", {"error": name}, count
    yield "bytes", "_total", {}, stats.bytes
    for name, (counts, seconds) in latencies(group._dispatcher.native).items():
        family, total = "operation_duration_seconds", 0
        for bound, count in counts.items():
            total += count
            at_most = "+Inf" if bound == math.inf else str(bound)
            yield family, "_bucket", {"operation": name, "le": at_most}, total
        yield family, "_count", {"operation": name}, total
        yield family, "_sum", {"operation": name}, seconds
    yield "pending_operations", "", {}, stats.pending
    for rank in sorted(heapq.nlargest(_MOST_PEERS, stats.waited, key=stats.waited.__getitem__)):
        yield "peer_wait_seconds", "_total", peer(rank), stats.waited[rank]
    yield "lost_ranks", "", {}, len(lost)
    for rank in lost[:_MOST_PEERS]:
        yield "lost_peer", "_info", peer(rank), 1
