"""Whatever form of a call works over Gloo gives the same result over aiocoll."""

import pytest
from components import require
from forking import forked_ranks

import aiocoll
from aiocoll.testing import Ranks

require("gloo")

import call_forms  # noqa: E402
import torch.distributed as dist  # noqa: E402
from distributed_calls import N  # noqa: E402
from test_process_group import assert_same  # noqa: E402

pytestmark = pytest.mark.timeout(450)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, env = str(tmp_path_factory.mktemp("store")), {"GLOO_SOCKET_IFNAME": "lo"}
    with forked_ranks(torch=True):
        return Ranks.run(call_forms.everything, N, folder, timeout=400, env=env)


def assert_raised(error, kind, *parts):
    assert isinstance(error, kind) and isinstance(error, RuntimeError), repr(error)
    assert isinstance(error, dist.DistBackendError) == isinstance(error, aiocoll.CollectiveError)
    for part in parts:
        assert part in str(error)


@pytest.mark.parametrize(
    "form", [each.__name__ for each in call_forms.FORMS + call_forms.BEYOND_GLOO]
)
def test_the_result(ranks, form):
    for seen in ranks:
        assert not isinstance(seen[form], str), seen[form]
        assert not isinstance(seen[form][1], str), f"over Gloo: {seen[form][1]}"
        assert_same(*seen[form])


def test_what_gloo_would_get_wrong_is_refused(ranks):
    for seen in (each["refusals"] for each in ranks):
        assert_raised(seen["sizes"], aiocoll.MismatchError, "rank 1: broadcast(12 bytes", "8 bytes")
        assert_raised(seen["dtypes"], aiocoll.MismatchError, "int32[3]", "float32[3]")
        assert_raised(seen["splits"], aiocoll.MismatchError, "[4 bytes, 4 bytes, 8 bytes]")
        assert_raised(seen["shares"], ValueError, "float64[4]")
        assert_raised(seen["output"], ValueError, "int32[9]", "float32[9]")
        assert_raised(seen["sparse"], ValueError, "only all_reduce takes sparse")
        for end in "room", "sent":
            assert_raised(seen[end], aiocoll.MismatchError, "array 8 bytes", "array 12 bytes")


def test_a_subgroups_errors_give_global_ranks_and_gloos_words(ranks):
    seen = ranks[1]["failures_in_a_subgroup"]
    assert_raised(seen["mismatch"], aiocoll.MismatchError, "global rank 2: broadcast(8 bytes")
    assert seen["mismatch"].calls == {r: f"broadcast({4 * r} bytes, root=2)" for r in (1, 2)}
    assert "global rank 2: allreduce(float32[2]" in seen["future"]
    words = "Timed out waiting 50ms", " timeout ", "global rank 2 had not arrived"
    assert_raised(seen["timeout"], aiocoll.CollectiveTimeout, *words)
    assert_raised(seen["lost"], aiocoll.PeerLostError, "Connection closed by peer", "global rank 2")
    assert seen["timeout"].ranks == seen["lost"].ranks == (2,)
