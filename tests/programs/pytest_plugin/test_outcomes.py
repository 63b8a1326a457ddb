"""What the plugin reports. Each inner run holds many cases, since starting ranks is slow."""

import json
import os
import subprocess
import sys

import pytest

RECORDER = """
import json

def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        text = report.longreprtext + report.capstdout + report.capstderr
        with open("reports", "a") as file:
            print(json.dumps([report.nodeid.split("::")[-1], [outcome, text]]), file=file)
"""

POINT = """
import dataclasses, pytest

@dataclasses.dataclass
class Point:
    x: int

@pytest.fixture
def point():
    return Point(3)
"""

CASES = """
import asyncio, os, pathlib, signal, threading, time, unittest
import pytest
import aiocoll
from aiocoll.testing import distributed_fixture

pytestmark = pytest.mark.world_size(2)

def note(label):
    pathlib.Path(f"pid.{label}.{os.getpid()}").touch()

def test_first():
    note("first")

async def test_assertion(group):
    print("said by", group.rank)
    if group.rank == 1:
        assert [1, 2, 3] == [1, 5, 3]
    await group.barrier()

def test_skip(group):
    if group.rank == 1:
        pytest.skip("not today")
    group.barrier().wait()

def test_unittest_skip():
    raise unittest.SkipTest("not today")

async def test_yields():
    yield

def test_failure_beats_skip(group):
    if group.rank == 0:
        pytest.skip("not today")
    raise KeyError("real")

def test_xfail_call():
    pytest.xfail("known")

@pytest.mark.xfail(raises=KeyError)
@pytest.mark.parametrize("kind", [KeyError, OSError])
def test_xfail_mark(kind):
    raise kind("it")

def test_second():
    note("second")

@pytest.fixture
def lock():
    return threading.Lock()

def test_lock(lock): pass

def test_capsys(capsys): pass

@pytest.fixture
def rank(group):
    return group.rank

def test_group_in_a_fixture(rank): pass

@pytest.mark.world_size([0, "2"])
def test_size(): pass

@pytest.mark.world_size(1, 2)
def test_two_sizes(): pass

@pytest.mark.world_size(2, colour=1)
def test_option(): pass

@pytest.mark.world_size(2, join=False)
def test_unjoined(group): pass

class TestCase(unittest.TestCase):
    def test_unittest(self): pass

@distributed_fixture(2)
def broken(group):
    assert group.rank + 40 == 40

def test_fixture(broken): pass

def test_crash(group):
    note("crash")
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    group.barrier().wait()

def test_two_crashes(group):
    if group.rank == 1:
        os._exit(7)
    with pytest.raises(aiocoll.PeerLostError):
        group.barrier().wait()
    time.sleep(0.5)
    os._exit(8)

async def waits_for_ever(group):
    await group.barrier()

def sleeps_for_ever():
    time.sleep(600)

@pytest.mark.world_size(2, timeout=2)
async def test_hang(group):
    note("hang")
    await waits_for_ever(group) if group.rank else sleeps_for_ever()

def test_after(group):
    note("after")
    group.barrier().wait()

@pytest.mark.world_size(1)
@pytest.mark.timeout(5)
def test_outer_timeout():
    sleeps_for_ever()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.fixture(scope="module")
def reports(folder):
    """`pytester` lasts for one test, and this run serves many."""
    (folder / "conftest.py").write_text(RECORDER)
    (folder / "test_cases.py").write_text(CASES)
    (folder / "inner").mkdir()
    (folder / "inner/conftest.py").write_text(POINT)
    (folder / "inner/test_inner.py").write_text(
        "import pytest\n@pytest.mark.world_size(1)\ndef test_conftest(point): assert point.x == 3"
    )
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder, timeout=110, check=False)
    return dict(map(json.loads, (folder / "reports").read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "outcome", "in_order"),
    [
        (
            "assertion",
            "failed",
            [
                "rank 1 of 2 failed: assert [1, 2, 3] == [1, 5, 3]",
                "At index 1 diff: 2 != 5",
                "test_cases.py:",
                "rank 0 failed: aiocoll",
                "PeerLostError",
                "[0] said by 0",
                "[1] said by 1",
            ],
        ),
        ("skip", "skipped", ["test_cases.py", "not today"]),
        ("failure_beats_skip", "failed", ["rank 1 of 2 failed: KeyError: 'real'"]),
        ("xfail_call", "xfailed", []),
        ("xfail_mark[KeyError]", "xfailed", []),
        ("xfail_mark[OSError]", "failed", ["OSError: it"]),
        ("lock", "failed", ["'lock' cannot be sent"]),
        ("capsys", "failed", ["'capsys' cannot be sent"]),
        ("group_in_a_fixture", "failed", ["group.rank exists only in the ranks"]),
        ("size[world0]", "failed", ["world size must be from 1"]),
        ("size[world2]", "failed", ["world size must be", "str"]),
        ("two_sizes", "failed", ["one size or one list"]),
        ("option", "failed", ["no option 'colour'", "op_timeout"]),
        ("unjoined", "failed", ["join=False there is no `group`"]),
        ("unittest", "failed", ["cannot run a unittest.TestCase"]),
        ("fixture", "failed", ["rank 1 of 2 failed", "assert (1 + 40) == 40", "passed: 0"]),
        ("crash", "failed", ["rank 1 of 2 was ended by signal 9", "PeerLostError"]),
        ("hang", "failed", ["after 2 s", "sleeps_for_ever", "rank 1 timed out", "waits_for_ever"]),
        ("after", "passed", []),
        ("conftest", "passed", []),
        ("outer_timeout", "failed", ["rank 0 of 1 timed out", "sleeps_for_ever"]),
    ],
)
def test_report(reports, name, outcome, in_order):
    found, text = reports[f"test_{name}"]
    assert found == outcome, text
    position = 0
    for part in in_order:
        position = text.find(part, position)
        assert position >= 0, f"{part!r} is missing or too early in:\n{text}"


@pytest.mark.usefixtures("reports")
def test_processes_are_reused_and_none_is_left(folder):
    def pids(label):
        return {int(path.suffix[1:]) for path in folder.glob(f"pid.{label}.*")}

    assert len(pids("first")) == 2
    assert pids("first") == pids("second")
    for pid in pids("*"):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_other_projects_pay_nothing_and_keep_their_own_group(pytester):
    pytester.makepyfile(
        theirs="import pytest\n@pytest.fixture\ndef group(): return 'a plugin'",
        test_plugin="""
        import sys
        def test_it(group):
            assert group == "a plugin"
            assert not {"aiocoll", "numpy"} & sys.modules.keys()
        """,
        test_own="""
        import pytest
        @pytest.fixture
        def group(): return "our own"
        def test_it(group): assert group == "our own"
        """,
    )
    pytester.runpytest_subprocess("-p", "theirs", timeout=60).assert_outcomes(passed=2)


def test_xdist_importlib_mode_and_the_backend_option(pytester):
    pytester.makeconftest(POINT)
    pytester.makepyfile("""
        import pytest
        @pytest.mark.world_size([1, 2], backend="shm")
        def test_marker_wins(group, point):
            assert group.allgather_object(point.x).wait() == [3] * group.world_size
        @pytest.mark.world_size(1)
        def test_option(group): pass
        def test_unmarked(group): pass
    """)
    arguments = ["-n2", "--import-mode=importlib", "--aiocoll-backend=absent"]
    result = pytester.runpytest_subprocess(*arguments, timeout=100)
    result.assert_outcomes(passed=2, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*fixture needs @pytest.mark.world_size*", "*rank 0 of 1*absent*"])


def test_importing_the_testing_package_does_not_import_pytest():
    code = "import sys, aiocoll.testing; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_a_test_that_yields_does_not_pass_unrun(reports):
    outcome, text = reports["test_yields"]
    assert outcome == "failed"
    assert "its body did not run" in text


def test_a_skip_in_the_way_of_unittest_is_a_skip(reports):
    assert reports["test_unittest_skip"][0] == "skipped"


def test_the_earlier_of_two_crashes_is_blamed(reports):
    assert reports["test_two_crashes"][1].startswith("rank 1 of 2 exited with code 7")
