"""What a seed stands for. Every process works it out for itself."""

import random
from dataclasses import dataclass

SIZE = 4
SPAN = 0.02  # Seconds over which a rank makes its calls.
BIG = 2**20  # Elements of the allreduce that a fault in mid-copy interrupts.

KINDS = ("allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "message")
TWISTS = (None, None, "cancel", "mismatch", "withdraw", "withdraw key", "deadline", "refuse")
# A pause is a SIGSTOP much shorter than the heartbeat, and a freeze outlasts it.
FAULTS = {None: 40, "pause": 16, "kill": 26, "kill two": 7, "freeze": 11}
# Between hosts, these take the place of some. A path leads from the victim's host to another.
CUTS = ("cut host", "cut path", "cut one way", "short cut")
CUT_SHARE = 0.25
MOMENTS = ("idle", "matching", "mid-copy")


@dataclass(frozen=True)
class Call:
    kind: str
    count: int
    key: str | None
    root: int
    twist: str | None
    culprit: int  # Who does the twist; for a message, who receives.
    delay: float  # From the culprit's call to its twist.


@dataclass(frozen=True)
class Plan:
    seed: int
    calls: list[Call]
    timelines: list[list[tuple[float, int]]]  # For each rank, when it makes which call.
    fault: str | None
    moment: str
    victim: int
    second: int  # Who is killed during the shrink, in "kill two". It also picks a cut's other end.
    jitter: float  # From 0 to 1: where in its moment the fault falls.

    @property
    def lethal(self) -> bool:
        return self.fault not in (None, "pause", "short cut")

    @property
    def cuts(self) -> bool:
        """Whether the group is broken by a cut, which every rank lives through."""
        return self.lethal and self.fault in CUTS

    @property
    def killed(self) -> list[int]:
        return {"kill": [self.victim], "kill two": [self.victim, self.second]}.get(self.fault, [])

    def __str__(self) -> str:
        fault = f"{self.fault}, rank {self.victim}, {self.moment}" if self.fault else "no fault"
        return fault + (f", then rank {self.second}" if self.fault == "kill two" else "")


def make_plan(seed: int, hosts: int = 1) -> Plan:
    rng = random.Random(seed)
    (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
    if hosts > 1 and (other := random.Random(f"cut {seed}")).random() < CUT_SHARE:
        fault = other.choice(CUTS)
    moment = rng.choice(MOMENTS)
    victim = rng.choice([0, *range(SIZE)])  # Rank 0 has the most to do, so it is hit most.
    second = rng.choice([rank for rank in range(SIZE) if rank != victim])
    calls = [_make_call(rng, f"{seed}.{index}") for index in range(rng.randint(6, 16))]
    if fault and moment == "mid-copy":
        calls.append(Call("allreduce", BIG, f"{seed}.big", 0, None, 0, 0))

    timelines = []
    unkeyed = [index for index, call in enumerate(calls) if call.key is None]
    for _ in range(SIZE):
        times = [rng.uniform(0, SPAN) for _ in calls]
        for index, when in zip(unkeyed, sorted(times[each] for each in unkeyed), strict=True):
            times[index] = when
        timelines.append(sorted((when, index) for index, when in enumerate(times)))
    return Plan(seed, calls, timelines, fault, moment, victim, second, rng.random())


def _make_call(rng: random.Random, key: str) -> Call:
    kind = rng.choice(KINDS)
    twist = None if kind == "message" else rng.choice(TWISTS)
    keyed = twist == "withdraw key" or kind == "message" or rng.random() < 0.6
    root, culprit = rng.sample(range(SIZE), 2)
    count = SIZE * rng.choice([1, 1, 50, 2_000, 20_000])
    return Call(kind, count, key if keyed else None, root, twist, culprit, rng.uniform(0, SPAN))
