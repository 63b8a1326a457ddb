"""Plays rounds on one backend: calls, a fault, recovery, and now and then a count of resources."""

import contextlib
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from hosts import Hosts

from chaos.judge import judge, names_only, suspects
from chaos.plan import BIG, SIZE, Plan, make_plan
from chaos.processes import PATIENCE, Processes, Worker, ask

HEARTBEAT = 1.0
AUDIT_EVERY = 25
SETTLE = 1.0  # Seconds for which a timer may keep a broken group's arrays alive.
# What the oldest process may gain after the first audit, however many rounds follow.
GROWTH = {"blocks": 3_000, "KiB": 4_096}


def run(backend: str, seeds: range, heartbeat: float = HEARTBEAT, hosts: int = 1) -> Counter:
    """Gives a count of what happened. A failure says its seed, and has every rank's stack."""
    with (
        tempfile.TemporaryDirectory(prefix="chaos-") as folder,
        Hosts(hosts) if hosts > 1 else contextlib.nullcontext() as network,
        contextlib.closing(Processes(Path(folder), backend, heartbeat, network)) as processes,
    ):
        game, plan = Game(processes, heartbeat), make_plan(seeds[0])
        try:
            game.begin()
            for count, seed in enumerate(seeds, 1):
                game.play(plan := make_plan(seed))
                if count % AUDIT_EVERY == 0 or count == len(seeds):
                    game.audit()
            processes.dismiss()
        except Exception as error:
            again = f"--backend {backend} --hosts {hosts} --seed {plan.seed} --rounds 1"
            raise AssertionError(
                f"{processes.stacks(game.ranks)}\n"
                f"Seed {plan.seed} failed on {backend} ({plan}): {error}\n"
                f'To play it again: make chaos ARGS="{again}"'
            ) from error
    return game.tally


class Game:
    def __init__(self, processes: Processes, heartbeat: float) -> None:
        self.processes = processes
        self.heartbeat = heartbeat
        self.ranks: list[Worker] = []
        self.tally: Counter = Counter()
        self._joined = False
        self._memory: dict[str, int] | None = None

    def begin(self) -> None:
        self.ranks = [self.processes.recruit() for _ in range(SIZE)]
        # It is never killed, so that a slow leak has somewhere to add up.
        self._elder = self.ranks[-1]
        self.processes.wait_for_rendezvous()
        self._join()
        self._close()
        time.sleep(0.5)  # Sockets and threads end a moment after their group.
        self._holdings = self._elder.holdings(), self.processes.rendezvous.holdings()

    def play(self, plan: Plan) -> None:
        if self.ranks.index(self._elder) in plan.killed:
            self._close()
            self.ranks.remove(self._elder)
            self.ranks.insert(max(set(range(SIZE)) - set(plan.killed)), self._elder)
        if not self._joined:
            self._join()

        victim = self.ranks[plan.victim]
        for worker in self.ranks:
            worker.tell("play", plan.seed)
        if plan.fault and plan.moment != "idle":
            assert victim.hear() == "now"
            self._strike(plan)
        away = plan.lethal and plan.moment != "idle"
        seen = {
            rank: worker.hear()
            for rank, worker in enumerate(self.ranks)
            if not (away and worker is victim)
        }
        judge(plan, seen)
        if plan.fault and plan.moment == "idle":
            time.sleep(plan.jitter * 0.01)
            self._strike(plan)

        if plan.lethal:
            self._recover(plan, seen)
        self._expect_working()
        self._count(plan, seen)

    def audit(self) -> None:
        """With its group closed, a process holds no more than after its very first close."""
        self._close()
        rank_limits, rendezvous_limits = self._holdings
        limits = dict.fromkeys(self.ranks, rank_limits) | {
            self.processes.rendezvous: rendezvous_limits
        }
        deadline = time.monotonic() + PATIENCE
        for process, limit in limits.items():
            while any((held := process.holdings())[name] > limit[name] for name in limit):
                assert time.monotonic() < deadline, (
                    f"process {process.popen.pid} holds {held}, up from {limit}: "
                    f"{process.descriptors()}"
                )
                time.sleep(0.05)
        if self._memory is None:
            time.sleep(SETTLE)
            (self._memory,) = ask([self._elder], "usage")
        while True:
            (memory,) = ask([self._elder], "usage")
            gained = {name: memory[name] - self._memory[name] for name in GROWTH}
            if all(gained[name] < most for name, most in GROWTH.items()):
                break
            assert time.monotonic() < deadline, f"memory went from {self._memory} to {memory}"
            time.sleep(0.2)
        for name, amount in gained.items():
            self.tally[f"memory gained, {name}"] = amount

    def _strike(self, plan: Plan) -> None:
        victim = self.ranks[plan.victim]
        victim.signal(signal.SIGKILL if plan.killed else signal.SIGSTOP)
        if plan.fault == "pause":
            time.sleep(plan.jitter * self.heartbeat / 8)
            victim.signal(signal.SIGCONT)

    def _recover(self, plan: Plan, seen: dict) -> None:
        before, victim = self.ranks, self.ranks[plan.victim]
        survivors = [worker for worker in before if worker is not victim]
        named = self._expect_lost(survivors, suspects(plan, seen))
        if plan.fault == "kill two":
            self._shrink_under_fire(survivors, before[plan.second], plan.jitter)
        else:
            # If a deadline broke the group first, a victim that woke now would still be a member.
            if plan.fault == "freeze" and plan.jitter < 0.5 and named == {plan.victim}:
                victim.signal(signal.SIGCONT)  # It wakes into the shrink, or else after it.
            self._info(survivors, ask(survivors, "shrink", None))

        if plan.fault == "freeze":
            victim.signal(signal.SIGCONT)
            if plan.moment != "idle":
                seen[plan.victim] = victim.hear()
                judge(plan, seen)
            (woken,) = ask([victim], "probe")
            assert woken.kind == "PeerLostError", f"a rank that was given up got {woken}"
            (woken,) = ask([victim], "try_shrink")
            assert woken.kind != "ok", f"a rank that was given up went on: {woken}"
            ask([victim], "close")
        self._expect_working()

        for rank in plan.killed:
            self.processes.bury(before[rank])
        self._grow([self.processes.recruit() for _ in plan.killed] or [victim])

    def _shrink_under_fire(self, survivors: list[Worker], second: Worker, jitter: float) -> None:
        for worker in survivors:
            worker.tell("shrink", SIZE - 2)
        time.sleep(jitter**2 * 0.02)
        second.signal(signal.SIGKILL)
        rest = [worker for worker in survivors if worker is not second]
        infos = [worker.hear() for worker in rest]
        if len(infos[0][1]) == len(survivors):  # The kill came too late for this shrink.
            self._info(survivors, infos, told=rest)
            self._expect_lost(rest, {survivors.index(second)})
            infos = ask(rest, "shrink", None)
        else:
            self.tally["second deaths inside a shrink"] += 1
        self._info(rest, infos)

    def _grow(self, newcomers: list[Worker]) -> None:
        for worker in newcomers:
            worker.tell("join_running")
        (waiting,) = ask(self.ranks[-1:], "wait_joiners")
        assert 1 <= waiting <= len(newcomers), f"{waiting} wait to join, of {len(newcomers)}"
        infos = ask(self.ranks, "grow", len(newcomers))
        arrivals = sorted(((each.hear(), each) for each in newcomers), key=lambda pair: pair[0][0])
        members = self.ranks + [worker for _, worker in arrivals]
        self._info(members, infos + [info for info, _ in arrivals])

    def _info(self, members: list[Worker], infos: list, told: list[Worker] | None = None) -> None:
        """Check that the ranks' new numbers and ``parent_ranks`` make a group of ``members``."""
        parents = [self.ranks.index(each) if each in self.ranks else None for each in members]
        due = [(members.index(worker), parents) for worker in told or members]
        assert infos == due, f"the ranks have the infos {infos}, not {due}"
        self.ranks = members

    def _expect_lost(self, survivors: list[Worker], ranks: set[int]) -> set[int]:
        outcomes = ask(survivors, "probe")
        assert all(names_only(each, ranks) for each in outcomes), (
            f"not every survivor names {ranks}: {outcomes}"
        )
        return {rank for each in outcomes for rank in each.ranks}

    def _expect_working(self) -> None:
        outcomes = ask(self.ranks, "probe")
        assert all(each.kind == "ok" for each in outcomes), f"the group is unusable: {outcomes}"

    def _join(self) -> None:
        for rank, worker in enumerate(self.ranks):
            worker.tell("join", rank)
        assert [worker.hear()[0] for worker in self.ranks] == list(range(SIZE))
        self._joined = True
        self._expect_working()

    def _close(self) -> None:
        if self._joined:
            ask(self.ranks, "close")
        self._joined = False

    def _count(self, plan: Plan, seen: dict) -> None:
        self.tally["rounds"] += 1
        if plan.fault:
            self.tally[f"{plan.fault}, {plan.moment}"] += 1
            self.tally["rank 0 lost"] += plan.lethal and plan.victim == 0
        for index, call in enumerate(plan.calls):
            outcomes = [each[index] for each in seen.values() if index in each]
            self.tally.update(f"outcome {each.kind}" for each in outcomes)
            if call.count == BIG:
                self.tally["copies cut short"] += any(each.touched for each in outcomes)
