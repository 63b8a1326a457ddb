"""The stubs under the table of aiocoll's own cost on CUDA arrays."""

import sys

import pytest
from benchmarks import stubs
from benchmarks.rows.gpu_stubs import CALLS, one_round


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL runs on Linux only")
def test_a_group_opens_over_them_and_each_figure_is_found(tmp_path_factory):
    stubs.build(folder := tmp_path_factory.mktemp("stubs"))
    with stubs.start(folder) as pair:
        figures = one_round(pair, 5, 1)
    assert figures[CALLS] >= figures["cuEventRecord"] >= 1
    assert all(delay > 0 for case, delay in figures.items() if case.startswith("launch"))
