"""The torch.distributed backend, in real processes."""

import pytest
from components import require
from forking import forked_ranks
from hosts import Hosts

from aiocoll.testing import Ranks

require("gloo")

import distributed_job as job  # noqa: E402
import torch  # noqa: E402
from distributed_calls import BEYOND_GLOO, SHARED_WITH_GLOO, N  # noqa: E402


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, env = str(tmp_path_factory.mktemp("store")), {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        forked_ranks(torch=True),
        Ranks(job.everything, N, folder, timeout=150, env=env) as running,
    ):
        # The last rank exits abruptly, so it reports what the others return.
        results = [*running.results(range(N - 1)), *running.expect("result", [N - 1])]
        assert running.wait() == [0] * N
        return [{**seen, "stderr": running.stderr(rank)} for rank, seen in enumerate(results)]


def assert_same(seen, expected, tolerance=0):
    assert not (isinstance(seen, str) and seen.startswith("Traceback")), seen
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(seen, expected, rtol=0, atol=tolerance)
    elif isinstance(expected, list | tuple):
        for pair in zip(seen, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert seen == expected


def assert_failed(failure, kind, *parts):
    assert failure[0] == kind, failure
    for part in parts:
        assert part in failure[1]


@pytest.mark.parametrize("case", [case.__name__ for case in SHARED_WITH_GLOO])
def test_a_call_gives_what_it_gives_over_gloo(ranks, case):
    for seen in ranks:
        assert_same(*seen[case])


@pytest.mark.parametrize("case", [case.__name__ for case in BEYOND_GLOO])
def test_a_call_that_gloo_lacks(ranks, case):
    for seen in ranks:
        assert not isinstance(seen[case], str), seen[case]
        assert_same(*seen[case])


@pytest.mark.parametrize("wrapper", ["ddp", "ddp_join", "fsdp"])
def test_training_reaches_the_expected_weights(ranks, wrapper):
    for seen in ranks:
        assert not isinstance(seen[wrapper], str), seen[wrapper]
        assert_same(*seen[wrapper], tolerance=1e-12)


def test_a_mismatch_shows_both_calls_however_it_is_awaited(ranks):
    for seen in ranks:
        calls = "float32[2]", "float32[3]"
        assert_failed(seen["mismatches"]["blocking"], "MismatchError", *calls)
        assert_failed(seen["mismatches"]["wait"], "MismatchError", *calls)
        assert_failed(seen["mismatches"]["future"], "RuntimeError", "MismatchError", *calls)
        assert_failed(seen["mismatches"]["barrier"], "MismatchError", *calls)
        assert seen["mismatches"]["next barrier"] is None
    assert_failed(ranks[0]["mismatches"]["ddp"], "RuntimeError", "barrier()", "allreduce(float64")


def test_a_rank_lost_in_the_backward_pass_is_named(ranks):
    for seen in ranks[:2]:
        assert "rank 2" in seen["lost"][1]
        assert_failed(seen["lost barrier"], "PeerLostError", "rank 2")
        assert_failed(seen["lost work"], "PeerLostError", "rank 2")


def test_a_timeout_names_who_is_missing(ranks):
    seen = ranks[0]["timeouts"]
    assert_failed(seen["async"], "CollectiveTimeout", "ranks 1, 2")
    assert_failed(seen["recv"], "CollectiveTimeout", "recv from rank 2 with tag 7")
    assert_failed(seen["blocking"], "CollectiveTimeout", "timed out: rank 2 had not arrived")
    assert_failed(ranks[1]["timeouts"]["blocking"], "CollectiveTimeout", "deadline of rank 0")
    assert_failed(seen["wait"], "CollectiveTimeout", "It goes on")
    assert_failed(ranks[0]["alone"], "RendezvousError", "no word from ranks 1, 2")


def test_bad_arguments_are_explained(ranks):
    size, splits, bitwise = ranks[0]["bad_arguments"]
    assert_failed(size, "ValueError", "8 bytes", "36 bytes")
    assert_failed(splits, "ValueError", "[1, 1]", "3 ranks")
    assert_failed(bitwise, "ValueError", "'and'", "float32")


def test_it_can_be_destroyed_and_made_again_on_the_same_store(ranks):
    for seen in ranks:
        assert seen["last"] == 4 * N
        assert seen["destroyed"][0] == "GroupClosedError"
        assert seen["again"] == ("aiocoll", N)


def test_the_users_own_group_is_left_alone(ranks):
    assert [seen["users"] for seen in ranks] == [(True, [0, 1, 2])] * N


def test_the_exit_is_clean(ranks):
    for seen in ranks:
        assert "Traceback" not in seen["stderr"]
        assert "nobody read" not in seen["stderr"]


@pytest.mark.usefixtures("forked_with_torch")
def test_ranks_on_two_hosts_meet_through_a_tcp_store():
    with Hosts(2) as hosts, hosts.ranks(job.across_hosts, [0, 1], hosts.ips[0], timeout=120) as run:
        assert run.results() == [[3, 3], [3, 3]]
