"""Runs what `make test-gpu` runs on the simulator, so that it works when it meets a GPU."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import simulator
from components import require
from gpu_benchmark import benchmark, judge
from gpu_checklist import CASES

from aiocoll import _native
from aiocoll.testing import Ranks

SCRIPT = Path(__file__).with_name("run_on_gpus.py")


def run_suite(folder, *arguments, python=sys.executable, **options):
    log, results = folder / "violations", folder / "results.json"
    log.touch()
    ended = subprocess.run(
        [python, SCRIPT, "--bytes=4096", f"--results={results}", *arguments],
        env={**os.environ, **simulator.environment(log=str(log), **options)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert log.read_text() == ""
    return json.loads(results.read_text())["cases"]


@pytest.mark.timeout(240)
def test_the_checklist(tmp_path):
    names = [f"{function.__name__}-{n}" for function, n in CASES] + ["join_devices", "example"]
    cases = run_suite(tmp_path, *names, devices=2, libraries=("cupy", "torch"))
    assert {name: case["verdict"] for name, case in cases.items()} == dict.fromkeys(names, "passed")


def test_a_python_that_has_the_dependencies_but_not_aiocoll(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (site,) = tmp_path.glob("bare/lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "aiocoll" not in each.name and "torch" not in each.name:
            (site / each.name).symlink_to(each)
    options = {"python": tmp_path / "bare/bin/python", "devices": 1, "libraries": ("torch",)}
    cases = run_suite(
        tmp_path, f"--native={_native.__file__}", "one_rank", "head_to_head", **options
    )
    assert [case["verdict"] for case in cases.values()] == ["passed", "passed"]


def test_no_gpu():
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([sys.executable, SCRIPT], env=env, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, b"")
    assert ended.stderr.startswith(b"No NVIDIA GPU is visible, so nothing was run.")


def test_the_benchmark_runs_on_the_host():
    require("gloo")
    rows = judge(Ranks.run(benchmark, 2, [64, 4096], "cpu", env={"GLOO_SOCKET_IFNAME": "lo"}))
    assert [(row["bytes"], row["goal"]) for row in rows] == [(64, "none"), (4096, "none")]


def test_the_benchmark_is_judged_by_its_slowest_rank():
    rows = judge([{2**24: [1.0, 1.0], 2**26: [4.0, 4.0]}, {2**24: [1.04, 0.9], 2**26: [4.4, 4.0]}])
    assert [(row["ratio"], row["goal"]) for row in rows] == [(1.04, "met"), (1.1, "missed")]
