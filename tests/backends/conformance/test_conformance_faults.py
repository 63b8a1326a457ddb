import re

import pytest
from commands import invoke
from forking import forked_for_conformance


@pytest.fixture(autouse=True)
def _forked():
    with forked_for_conformance("socket"):
        yield


@pytest.mark.parametrize(
    ("backend", "feature", "innocent", "report"),
    [
        ("wrong-sum", "reductions", "dtypes", r"dtype int16, op sum.*\n.*expected -?\d+, got"),
        # The socket may split an element, so that only its high bytes are those of the later -1.
        ("early", "completion", "messages", "expected 1, got -(1|255|65535|16777215) "),
        ("blocking", "free-loop", "mismatch", "only the loop can wake:\n.*it hung"),
        ("unconcerned", "unreachable-peer", "mismatch", r"connections are cut:\n.*expected 3, got"),
        ("leaky", "leaks", "mismatch", "descriptors left by 3 groups: expected 0, got 3"),
        ("crashing", "operations", "dtypes", r"its process ended[\s\S]*last words"),
    ],
)
def test_a_fault_fails_its_feature_and_the_rest_run(backend, feature, innocent, report):
    timeout = "8" if backend == "blocking" else "30"
    only = ["--only", feature, "--only", innocent]
    result = invoke("check", backend, *only, "--timeout", timeout)
    verdicts = dict(re.findall(r"^([\w-]+) +(passed|FAILED)", result.output, re.MULTILINE))
    assert verdicts == {feature: "FAILED", innocent: "passed"}, result.output
    assert re.search(report, result.output), result.output
    assert result.exit_code == 1


def test_a_backend_that_moves_nothing_does_not_open():
    result = invoke("check", "idle", "--only", "unreachable-peer")
    assert "reported success, with wrong data" in result.output and result.exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "there is no backend 'nothing'"),
        (["shm", "--only", "speed"], "There is no feature 'speed'"),
        (["shm", "--launcher", "mpirun"], "the launcher needs {n}"),
        (["shm", "--launcher", "false {n}"], "only 0 of 3 processes started"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    result = invoke("check", *arguments)
    assert result.exit_code and message in result.output
