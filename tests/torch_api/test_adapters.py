"""The torch.distributed backend as torch's own machinery sees it, in real processes."""

import pytest
from components import require
from forking import forked_ranks

from aiocoll.testing import Ranks

require("gloo")

import adapter_job as job  # noqa: E402
import torch  # noqa: E402
from adapter_job import NATIVE, N  # noqa: E402


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, env = str(tmp_path_factory.mktemp("store")), {"GLOO_SOCKET_IFNAME": "lo"}
    with forked_ranks(torch=True):
        return Ranks.run(job.everything, N, folder, timeout=200, env=env)


pytestmark = pytest.mark.timeout(240)


def assert_same(seen, expected):
    for each in (seen, expected):
        assert not (isinstance(each, str) and each.startswith("Traceback")), each
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(seen, expected, rtol=0, atol=0)
    elif isinstance(expected, list | tuple):
        assert len(seen) == len(expected), (seen, expected)
        for pair in zip(seen, expected, strict=True):
            assert_same(*pair)
    else:
        assert seen == expected


@pytest.mark.parametrize("group", ["aiocoll", *["mixed"] * NATIVE])
@pytest.mark.parametrize("case", [case.__name__ for case in job.AS_OVER_GLOO])
def test_it_is_as_over_gloo(ranks, case, group):
    for seen in ranks:
        assert_same(seen[group][case], seen["gloo"][case])


def test_gloo_is_left_as_it_was(ranks):
    for seen in ranks:
        for case, result in seen["gloo afterwards"].items():
            assert_same(result, seen["gloo"][case])


@pytest.mark.skipif(not NATIVE, reason="torch reads entry points from 2.14")
def test_torch_finds_it_with_no_import(ranks):
    assert [seen["imported"] for seen in ranks] == [False] * N


def test_its_options_follow_the_timeout_and_its_devices_are_there(ranks):
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for seen in ranks:
        assert_same(seen["settings"], (("aiocoll", 60, [0, 1]), 120, devices))


def test_a_monitored_barrier_names_who_is_late(ranks):
    (first, every), (late,) = (seen["monitored"] for seen in ranks)
    assert first[0] == every[0] == late[0] == "CollectiveTimeout"
    assert "Rank 1 failed to pass monitoredBarrier in 50 ms" in first[1]
    assert "Ranks 1 failed to pass monitoredBarrier in 50 ms" in every[1]
    assert "Rank 1 successfully reached monitoredBarrier" in late[1]


def test_a_factor_survives_the_dispatcher(ranks):
    assert [seen["scaled"] for seen in ranks] == [5] * N


def test_groups_split_and_merge(ranks):
    assert [seen["regrouped"] for seen in ranks] == [(1, 10, None, 10), (0, 10, 1, 10)]


def test_a_mix_of_backends_is_obeyed_or_refused(ranks):
    for seen in (each["mixes"] for each in ranks):
        assert isinstance(seen, dict), seen
        assert_same(seen["cpu:aiocoll"], (["aiocoll"], 10))
        for mix in ("cpu:gloo,cuda:aiocoll", "cpu:aiocoll,cuda:gloo"):
            if NATIVE:
                assert seen[mix] == (["aiocoll", "gloo"], 10)
            else:
                assert f'"{mix}" mixes aiocoll' in seen[mix] and "torch 2.14" in seen[mix]
        if NATIVE:
            assert "only one backend that is not built in" in seen["two plugins"][1]


def start_under_each_version():
    import aiocoll.torch  # noqa: F401

    def start(version):
        torch.__version__, dist = type(torch.__version__)(version), torch.distributed
        dist.init_process_group("aiocoll", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()

    for version in ("2.9.0", "2.14.1+cu130", "2.14.0a0+git1234"):
        start(version)
    for version in ("2.8.0", "2.15.0", "3.0.0"):
        with pytest.raises(RuntimeError, match=rf"2\.9 to 2\.14, but this is torch {version}"):
            start(version)


def test_a_torch_outside_the_supported_range_is_refused(forked_with_torch):
    Ranks.run(start_under_each_version, 1)
