"""`Paths`: finds out which other hosts this rank is cut off from.

A host goes by the number of its lowest rank. Time is counted in steps, so that none passes while
this process is stopped.
"""

import asyncio
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property

from aiocoll._control import ControlChannel
from aiocoll._control.deadline import ANSWER_SECONDS
from aiocoll._control.transport import network
from aiocoll._log import tcp
from aiocoll._log.tcp import Probes, Route

STEPS = 8  # In a heartbeat timeout.
# A firewall may drop one connection and let probes by. But TCP also retries late after a short cut,
# and on a crowded link, so it takes more to tell: this many steps of answers, and retries in vain.
_ANSWERED_STEPS, _RETRIES = 12, 4
# How many routes are probed at a time. Each takes up to eight descriptors.
_MOST_ROUTES = 32
_FIRST_PAUSE_SECONDS = 0.001
_IP_ADDRESS = re.compile(r"\d+(?:\.\d+){3}|(?<=\[)[\da-f:]+(?=\])")


class _Trial(Probes):
    """A route in doubt, and for how many steps in a row it has given answers, or none."""

    answers = silences = turn = 0


class Paths:
    """One rank's paths to the other hosts. For the reactor."""

    def __init__(self, control: ControlChannel, heartbeat_timeout: float) -> None:
        self.on_cut: Callable[[int], None] = lambda host: None
        """Called at every step for as long as a host is found to be cut off."""
        self.offers: Sequence[bytes] = ()
        """Each rank's `offer`."""
        self.own_allowance = 0.0
        """The longest that queues may hold an answer up, by this rank's connections."""
        self.shared_allowance = 0.0
        """The same by all ranks' connections, whose data fills the same queues."""
        self.watched = heartbeat_timeout != math.inf and len(set(control.hosts)) > 1
        self._control = control
        self.step = heartbeat_timeout / STEPS
        self._watching: asyncio.Task[None] | None = None
        self._steps_left = 0
        self._used: set[Route] = set()
        self._cut: Collection[int] = ()
        self._filtered: set[int] = set()  # Probes reach them, and so cannot tell when they heal.

    @cached_property
    def host_of(self) -> list[int]:
        """For each rank."""
        lowest: dict[bytes, int] = {}
        return [lowest.setdefault(host, rank) for rank, host in enumerate(self._control.hosts)]

    @property
    def own_host(self) -> int:
        return self.host_of[self._control.rank]

    @property
    def allowance(self) -> float:
        return max(self.own_allowance, self.shared_allowance)

    def ranks_on(self, host: int) -> list[int]:
        return [rank for rank, each in enumerate(self.host_of) if each == host]

    def live_ranks(self) -> dict[int, list[int]]:
        """By host, from this rank on, so that not all ranks turn to the same one first."""
        control = self._control
        live: dict[int, list[int]] = {}
        for rank in itertools.chain(range(control.rank, control.size), range(control.rank)):
            if rank not in control.gone:
                live.setdefault(self.host_of[rank], []).append(rank)
        return live

    def offer(self) -> bytes:
        """From one rank of each host, its further addresses: an engine may use any interface."""
        control = self._control
        if not self.watched or control.hosts.index(control.hosts[control.rank]) != control.rank:
            return b""
        return " ".join(set(tcp.own_addresses()) - {control.local_address}).encode()

    def watch(self) -> None:
        """Look for cuts from now until a heartbeat timeout after the last call."""
        self._steps_left = STEPS
        if self.watched and (self._watching is None or self._watching.done()):
            self._watching = asyncio.create_task(self._watch())

    def stop(self, cut: Collection[int]) -> None:
        """``cut`` has the two hosts whose path has broken the group, if that is what has."""
        self._cut = self._cut or cut
        if self._watching is not None:
            self._watching.cancel()

    def host_behind(self, error: Exception) -> int | None:
        """The host at the far end of a connection whose failure an engine reports, if known."""
        ips = _IP_ADDRESS.findall(str(error))
        if isinstance(error, OSError) and error.errno:  # Other engines may have shut all down.
            ips += [each.route.target for each in self._connections().values() if each.failed]
        hosts = {self._owners[ip] for ip in ips if ip in self._owners}
        hosts = hosts or set(self.host_of) - {self.own_host}
        return hosts.pop() if len(hosts) == 1 else None

    async def answer(self, hosts: Collection[int], steps: int) -> bool:
        """Whether all these hosts answer in time, on the control channel's network."""
        routes = [route for route, host in self._control_routes().items() if host in hosts]
        return not await self._silent(routes, lambda _: steps)

    async def unreachable(self, seconds: float) -> set[int]:
        """Probe every host that has a live rank, in about ``seconds`` at most."""
        if not self.watched:
            return set()
        hosts = self._control_routes()
        if self._cut:  # Only then, since a connection may not be the engine's.
            hosts |= {route: self._owners[route.target] for route in self._used}
        known = self._cut if self.own_host in self._cut else ()  # It has long been silent.
        batches = 1 + len(hosts) // _MOST_ROUTES
        steps = min(STEPS, max(seconds / batches, ANSWER_SECONDS) / self.step)
        silent = await self._silent(
            hosts, lambda route: min(steps, STEPS // 4) if hosts[route] in known else steps
        )
        return {hosts[route] for route in silent} | self._filtered

    @cached_property
    def _owners(self) -> dict[str, int]:
        """The other hosts' addresses, less those that several have, as a container bridge's."""
        control = self._control
        claims = {(control.listens_at(rank).host, host) for rank, host in enumerate(self.host_of)}
        for host, offer in enumerate(self.offers):
            claims.update((ip, host) for ip in offer.decode().split())
        counts = Counter(ip for ip, _ in claims)
        return {
            ip: host
            for ip, host in claims
            if counts[ip] == 1 and host != self.own_host and not network.is_loopback(ip)
        }

    def _control_routes(self) -> dict[Route, int]:
        ips = (self._control.listens_at(ranks[0]).host for ranks in self.live_ranks().values())
        return {Route("", ip): self._owners[ip] for ip in ips if ip in self._owners}

    def _connections(self) -> dict[int, tcp.Connection]:
        found = {fd: it for fd, it in tcp.connections().items() if it.route.target in self._owners}
        self._used.update(each.route for each in found.values() if not each.opening)
        return found

    def _probe(self, trials: dict[Route, _Trial]) -> None:
        """Send each route one more probe, or give it up if its host has no live rank."""
        live = self.live_ranks()
        for route, trial in list(trials.items()):
            if (ranks := live.get(self._owners[route.target])) is None:
                trials.pop(route).close()
            else:
                # Each in turn, since one may have died unknown to this rank, and would refuse.
                trial.turn += 1
                address = self._control.listens_at(ranks[trial.turn % len(ranks)])
                trial.send(address.port, listens=address.host == route.target)

    async def _silent(
        self, routes: Iterable[Route], steps: Callable[[Route], float]
    ) -> list[Route]:
        silent, untried = [], iter(routes)
        while batch := {route: _Trial(route) for route in itertools.islice(untried, _MOST_ROUTES)}:
            with ExitStack() as stack:
                for trial in batch.values():
                    stack.enter_context(closing(trial))
                waited, due, pause = 0.0, 0.0, _FIRST_PAUSE_SECONDS
                while batch and self._control.is_open:
                    if waited >= due:  # Sooner at first, since a rank that refuses may have died.
                        self._probe(batch)
                        due = min(8 * waited + pause, waited + self.step)
                    await asyncio.sleep(pause)
                    waited, pause = waited + pause, min(2 * pause, self.step / 4, ANSWER_SECONDS)
                    for route, trial in list(batch.items()):
                        if trial.answered():
                            del batch[route]
                        elif waited >= max(steps(route) * self.step, self.allowance):
                            silent.append(route)
                            del batch[route]
        return silent

    async def _watch(self) -> None:
        trials: dict[Route, _Trial] = {}
        before: dict[int, tcp.Connection] = {}
        turns = itertools.cycle(self._control_routes().items())
        try:
            while self._steps_left:
                self._steps_left -= 1
                now = self._connections()
                self.own_allowance = max((each.allowance for each in now.values()), default=0.0)
                moved = {fd for fd in now if fd in before and before[fd].carried != now[fd].carried}
                stuck = [each for fd, each in now.items() if each.waits and fd not in moved]
                self._judge(trials, {now[fd].route for fd in moved}, stuck)
                self._choose(trials, self._in_doubt(trials, now.values(), stuck, turns))
                self._probe(trials)
                before = now
                await asyncio.sleep(self.step)
        finally:
            self._choose(trials, [])

    def _judge(
        self, trials: dict[Route, _Trial], moving: set[Route], stuck: list[tcp.Connection]
    ) -> None:
        long = _ANSWERED_STEPS * self.step
        dropped = {it.route for it in stuck if it.retries >= _RETRIES and it.silence >= long}
        for route, trial in trials.items():
            host = self._owners[route.target]
            if trial.answered() or route in moving:
                trial.answers, trial.silences = trial.answers + 1, 0
            else:
                trial.answers, trial.silences = 0, trial.silences + 1
            if trial.silences >= max(STEPS, self.allowance / self.step):
                self._used.add(route)
                self.on_cut(host)
            elif trial.answers >= _ANSWERED_STEPS and route in dropped:
                self._filtered.add(host)
                self.on_cut(host)

    def _in_doubt(
        self,
        trials: dict[Route, _Trial],
        connections: Iterable[tcp.Connection],
        stuck: list[tcp.Connection],
        turns: Iterator[tuple[Route, int]],
    ) -> list[Route]:
        """The routes to probe, the most doubtful first.

        If a cut holds up a TCP connection, one of its ends is stuck, and that end's rank looks too.
        So only the hosts to which the kernel shows no connection are probed in turn.
        """
        seen = {self._owners[each.route.target] for each in connections}
        stuck = sorted(stuck, key=lambda each: -each.retries)
        unseen = [route for route, host in itertools.islice(turns, STEPS) if host not in seen]
        silent = [route for route, trial in trials.items() if trial.silences]
        return [*silent, *(each.route for each in stuck), *unseen]

    @staticmethod
    def _choose(trials: dict[Route, _Trial], routes: list[Route]) -> None:
        chosen = list(dict.fromkeys(routes))[:_MOST_ROUTES]
        for route in trials.keys() - set(chosen):
            trials.pop(route).close()
        trials.update({route: _Trial(route) for route in chosen if route not in trials})
