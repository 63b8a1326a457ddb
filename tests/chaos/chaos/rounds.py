"""Plays rounds on one backend: calls, a fault, recovery, and now and then a count of resources."""

import contextlib
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hosts import Hosts

from chaos.judge import Outcome, judge, names_only, overran, suspects
from chaos.plan import BIG, CUTS, SIZE, Plan, make_plan
from chaos.processes import PATIENCE, Processes, Worker, ask

HEARTBEAT = 1.0
AUDIT_EVERY = 25
SETTLE = 1.0  # Seconds for which a timer may keep a broken group's arrays alive.
# What the oldest process may gain after the first audit, however many rounds follow.
GROWTH = {"blocks": 3_000, "KiB": 4_096}


def run(
    backend: str, seeds: Sequence[int], heartbeat: float = HEARTBEAT, hosts: int = 1
) -> Counter:
    """Gives a count of what happened. A failure says its seed, and has every rank's stack."""
    with (
        tempfile.TemporaryDirectory(prefix="chaos-") as folder,
        Hosts(hosts) if hosts > 1 else contextlib.nullcontext() as network,
        contextlib.closing(Processes(Path(folder), backend, heartbeat, network)) as processes,
    ):
        game, plan = Game(processes, heartbeat, network), make_plan(seeds[0], hosts)
        try:
            game.begin()
            for count, seed in enumerate(seeds, 1):
                game.play(plan := make_plan(seed, hosts))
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


def others(ranks: list[int]) -> set[int]:
    return set(range(SIZE)).difference(ranks)


def names_the_path(outcome: Outcome, ends: list[int]) -> bool:
    return outcome.ranks == tuple(sorted(ends)) and "network path between" in outcome.text


class Game:
    def __init__(self, processes: Processes, heartbeat: float, network: Hosts | None) -> None:
        self.processes = processes
        self.network = network
        self.hosts = len(network.ips) if network else 1
        self.heartbeat = heartbeat
        self.ranks: list[Worker] = []
        self.tally: Counter = Counter()
        self._joined = False
        self._memory: dict[str, int] | None = None

    def begin(self) -> None:
        self.ranks = [self.processes.recruit(rank * self.hosts // SIZE) for rank in range(SIZE)]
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
            worker.tell("play", plan.seed, self.hosts)
        if plan.fault and plan.moment != "idle":
            assert victim.hear() == "now"
            self._strike(plan)
        away = plan.lethal and not plan.cuts and plan.moment != "idle"
        seen = {
            rank: worker.hear()
            for rank, worker in enumerate(self.ranks)
            if not (away and worker is victim)
        }
        judge(plan, seen)
        if plan.fault and plan.moment == "idle":
            time.sleep(plan.jitter * 0.01)
            self._strike(plan)

        if plan.cuts:
            self._recover_from_cut(plan, seen)
        elif plan.lethal:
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
        if plan.fault in CUTS:
            return self._cut(plan)
        victim = self.ranks[plan.victim]
        victim.signal(signal.SIGKILL if plan.killed else signal.SIGSTOP)
        if plan.fault == "pause":
            time.sleep(plan.jitter * self.heartbeat / 8)
            victim.signal(signal.SIGCONT)

    def _ends(self, plan: Plan) -> tuple[int, int]:
        here, there = self.ranks[plan.victim].host, self.ranks[plan.second].host
        return here, there if there != here else (here + 1) % self.hosts

    def _cut(self, plan: Plan) -> None:
        here, there = self._ends(plan)
        if plan.fault == "cut host":
            self.network.cut(here)
        elif plan.fault == "short cut":
            self.network.interrupt(here, there, plan.jitter * self.heartbeat / 8)
        else:
            self.network.drop(here, there)
            if plan.fault == "cut path":
                self.network.drop(there, here)

    def _recover_from_cut(self, plan: Plan, seen: dict) -> None:
        before = self.ranks
        here, there = ([r for r in range(SIZE) if before[r].host == h] for h in self._ends(plan))
        losses = ask(before, "probe")
        assert all(each.kind == "PeerLostError" for each in losses), f"no loss on all: {losses}"
        named = [names_the_path(each, here + there) for each in losses]
        self.tally["cuts named by both ends"] += all(named)
        # ``choices`` are those whom the shrink may leave out.
        smaller = min(here, there, key=lambda ranks: (len(ranks), -ranks[0]))
        if plan.fault == "cut host" or self.hosts == 2:
            choices = [here]
            # Through a one-way cut, the hub's last word may still reach the far side.
            heard = (
                set(others(here) if 0 in here else here) if plan.fault == "cut one way" else set()
            )
            due = [
                names_only(each, heard | (others(here) if r in here else set(here)))
                for r, each in enumerate(losses)
            ]
        elif 0 in here + there and not all(named):  # No witness came in time, so the hub stays.
            choices = [smaller, there if 0 in here else here]
            due = [names_only(each, {*here, *there}) for each in losses]
        else:
            choices, due = [smaller], named
        assert all(due) or overran(seen), f"a cut of {here} from {there} gave {losses}"

        outcomes = ask(before, "try_shrink")
        kept = [rank for rank, each in enumerate(outcomes) if each.kind == "ok"]
        for rank, each in enumerate(outcomes):
            fine = each.ranks == tuple(kept) if rank in kept else each.kind == "PeerLostError"
            assert fine, f"the ranks disagree on the shrink: {outcomes}"
        if kept:
            assert sorted(others(kept)) in choices, f"of {here} and {there}, it kept {kept}"
            assert 2 * len(kept) > SIZE, f"a minority went on: {outcomes}"
            self.ranks = [before[rank] for rank in kept]
        else:
            kept = sorted(others(choices[-1]))
            assert 2 * len(kept) <= SIZE, f"the majority {kept} did not go on: {outcomes}"
            survivors = [before[rank] for rank in kept]
            self._info(survivors, ask(survivors, "shrink", len(kept)))
            self.tally["cuts that left no majority"] += 1
        self._expect_working()

        dropped = [worker for worker in before if worker not in self.ranks]
        ask(dropped, "close")
        self.network.heal()
        self._grow(dropped)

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
        self._grow([self.processes.recruit(before[r].host) for r in plan.killed] or [victim])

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
