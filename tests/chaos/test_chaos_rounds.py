"""A short part of ``make chaos``, and proof that its judge can say no."""

import dataclasses
import sys

import pytest
from chaos import processes, rounds
from chaos.judge import Outcome, judge
from chaos.plan import CUTS, FAULTS, MOMENTS, Call, make_plan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SEEDS = {"shm": range(16), "socket": range(62, 78)}
BETWEEN_HOSTS = {("zmq", 2): [62, 64, 65, 66, 68, 69, 70, 74], ("socket", 3): [18, 24]}


@pytest.mark.parametrize("backend", SEEDS)
def test_seeded_rounds(backend):
    assert rounds.run(backend, SEEDS[backend])["rounds"] == len(SEEDS[backend])


@pytest.mark.parametrize(("backend", "hosts"), BETWEEN_HOSTS)
def test_seeded_rounds_between_hosts(backend, hosts):
    seeds = BETWEEN_HOSTS[backend, hosts]
    assert rounds.run(backend, seeds, hosts=hosts)["rounds"] == len(seeds)


def test_the_seeds_between_hosts_cover_every_fault():
    plans = [make_plan(seed, hosts) for (_, hosts), each in BETWEEN_HOSTS.items() for seed in each]
    assert {plan.fault for plan in plans} == {*FAULTS, *CUTS}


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
