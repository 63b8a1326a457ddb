"""`Topology`: which ranks of a group share a host."""

from collections.abc import Sequence


class Topology:
    """Hosts are numbered in the order of their lowest ranks, which are their *leaders*."""

    def __init__(self, rank: int, hosts: Sequence[bytes]) -> None:
        by_host: dict[bytes, list[int]] = {}
        for each, host in enumerate(hosts):
            by_host.setdefault(host, []).append(each)
        self.rank, self.size = rank, len(hosts)
        self.members = list(by_host.values())
        """The ranks of each host."""
        self.leaders = [ranks[0] for ranks in self.members]
        self.neighbours = by_host[hosts[rank]]
        """The ranks of this host, with this one."""
        self._numbers = {host: number for number, host in enumerate(by_host)}
        self._hosts = hosts

    @property
    def has_two_levels(self) -> bool:
        return 1 < len(self.members) < self.size

    def host_of(self, rank: int) -> int:
        return self._numbers[self._hosts[rank]]

    def is_neighbour(self, rank: int | None) -> bool:
        return rank is not None and self._hosts[rank] == self._hosts[self.rank]
