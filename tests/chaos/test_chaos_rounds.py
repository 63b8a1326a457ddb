"""A short part of ``make chaos``, and proof that its judge can say no."""

import dataclasses
import sys

import pytest
from chaos import processes, rounds
from chaos.judge import Outcome, judge
from chaos.plan import FAULTS, MOMENTS, Call, make_plan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SEEDS = {"shm": range(16), "socket": range(62, 78)}


@pytest.mark.parametrize(("backend", "hosts"), [("shm", 1), ("socket", 1), ("socket", 2)])
def test_seeded_rounds(backend, hosts):
    assert rounds.run(backend, SEEDS[backend], hosts=hosts)["rounds"] == len(SEEDS[backend])


@pytest.mark.parametrize("backend", SEEDS)
def test_the_seeds_cover_every_fault_and_moment(backend):
    plans = list(map(make_plan, SEEDS[backend]))
    assert {plan.fault for plan in plans} == set(FAULTS)
    assert {plan.moment for plan in plans if plan.lethal} == set(MOMENTS)
    assert {plan.victim == 0 for plan in plans if plan.lethal} == {True, False}


def test_a_hang_shows_the_seed_and_every_stack(monkeypatch):
    def probe_alone(game, plan):
        game._join()
        monkeypatch.setattr(processes, "PATIENCE", 0.5)
        game.ranks[0].tell("probe")
        game.ranks[0].hear()

    monkeypatch.setattr(rounds.Game, "play", probe_alone)
    with pytest.raises(AssertionError, match=r"Seed 7 failed on shm .* hangs") as caught:
        rounds.run("shm", range(7, 8))
    assert str(caught.value).count("Current thread") == rounds.SIZE


OK, WITHDRAWN = Outcome("ok"), Outcome("WithdrawnError", (0,))


@pytest.mark.parametrize(
    ("fault", "twist", "outcomes"),
    [
        (None, None, [OK, Outcome("WRONG RESULT")]),
        (None, "mismatch", [OK, OK]),
        (None, "cancel", [WITHDRAWN, WITHDRAWN]),
        (None, "withdraw", [WITHDRAWN, OK]),
        (None, "withdraw", [WITHDRAWN, WITHDRAWN._replace(touched=True)]),
        (None, "deadline", [Outcome("CollectiveTimeout", (1,)), OK]),
        ("pause", None, [OK, Outcome("PeerLostError", (3,))]),
        ("kill", None, [OK, Outcome("PeerLostError", (2,))]),
    ],
)
def test_the_judge_refuses(fault, twist, outcomes):
    call = Call("allreduce", 4, None, root=1, twist=twist, culprit=0, delay=0)
    plan = dataclasses.replace(make_plan(0), calls=[call], fault=fault, moment="matching", victim=3)
    with pytest.raises(AssertionError, match="call 0"):
        judge(plan, {rank: {0: outcome} for rank, outcome in enumerate(outcomes)})
