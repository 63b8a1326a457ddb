"""aiocoll's calls inside torch.compile."""

import os

import compiled_job
import pytest

import aiocoll
from aiocoll.lowlevel import exclude_from_compile
from aiocoll.testing import Ranks

BROKEN_IN_TWO = ["in_place", "planned", "objects", "messages"]
OTHERS = ["in_a_loop", "gradients", "optimizer", "process_group", "properties"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("store"))
    with Ranks(compiled_job.compiled_calls, 2, folder, timeout=200) as running:
        return running.results()


@pytest.mark.parametrize("case", BROKEN_IN_TWO + OTHERS)
def test_a_compiled_function_gives_the_plain_result(ranks, case):
    for seen in ranks:
        assert not isinstance(seen[case], str), seen[case]
        compiled, plain, _ = seen[case]
        assert compiled == plain


@pytest.mark.parametrize("case", BROKEN_IN_TWO)
def test_the_code_on_each_side_of_a_call_is_compiled_once(ranks, case):
    for seen in ranks:
        assert seen[case][2] == [["sin"], ["cos"]]


def test_reading_the_rank_breaks_no_graph(ranks):
    for seen in ranks:
        assert seen["properties"][2] == [["sin", "cos"]]


def test_the_compiler_enters_no_frame_of_aiocoll(ranks):
    folder = os.path.dirname(aiocoll.__file__) + os.sep
    for seen in ranks:
        assert compiled_job.__file__ in seen["files"]
        assert not [name for name in seen["files"] if name.startswith(folder)]


def test_only_an_imported_package_can_be_excluded():
    with pytest.raises(ValueError, match="imported package"):
        exclude_from_compile("no_such_package")
