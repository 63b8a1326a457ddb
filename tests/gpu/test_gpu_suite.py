"""Runs what `make test-gpu` runs on the simulator, so that it works when it meets a GPU."""

import asyncio
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import time
import zipfile
from importlib import metadata
from pathlib import Path

import forking
import gpu_setup
import gpu_training as training
import pytest
import run_on_gpus
import simulator
from components import require
from gpu_benchmark import benchmark, judge
from gpu_cases import Cases
from gpu_results import Results

from aiocoll import _native
from aiocoll.testing import Ranks

SCRIPT = Path(__file__).with_name("run_on_gpus.py")
# The stand-in for torch cannot train, and tests/cuda has the conformance suite.
TRAINING = ("torch_", "ddp", "fsdp2", "pipelining", "compiled", "sharded_weights")
ELSEWHERE = (*TRAINING, "libraries", "features", "load", "benchmark", "conformance")
ON_MORE_RANKS = ("reductions-3", "two_groups-3")
ON_ONE_GPU = ("one_rank-1", "head_to_head-2", "conformance-nccl-objects")


def start_suite(folder, *arguments, python=sys.executable, **options):
    (log := folder / "violations").touch()
    return subprocess.run(
        [python, SCRIPT, "--bytes=4096", f"--results={folder / 'results.json'}", *arguments],
        env={**os.environ, **simulator.environment(log=str(log), **options)},
        capture_output=True,
        text=True,
        timeout=480,
    )


def expect_to_pass(folder, names, *arguments, **options):
    ended = start_suite(folder, *names, *arguments, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert (folder / "violations").read_text() == ""
    cases = json.loads((folder / "results.json").read_text())["cases"]
    assert {name: case["verdict"] for name, case in cases.items()} == dict.fromkeys(names, "passed")


@pytest.mark.timeout(500)
def test_the_checklist(tmp_path):
    every = Cases(tmp_path, 2, 4096).by_name()
    names = [name for name in every if not name.startswith(ELSEWHERE + ON_MORE_RANKS + ON_ONE_GPU)]
    with forking.forked_programs("ml_dtypes", children=True):
        expect_to_pass(tmp_path, names, devices=2, libraries=("cupy", "torch"))


@pytest.mark.timeout(500)
def test_a_python_that_lacks_aiocoll_and_a_dependency(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (site,) = tmp_path.glob("bare/lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in each.name for name in ("aiocoll", "torch", "msgspec")):
            (site / each.name).symlink_to(each)
    options = {"python": tmp_path / "bare/bin/python", "devices": 1, "libraries": ("torch",)}
    wheels = tmp_path / "wheels"
    refused = start_suite(tmp_path, f"--wheels={wheels}", **options)
    assert refused.stderr.startswith("This Python lacks msgspec, and they are not in")

    gathered = gpu_setup.wheels_for(wheels, platform.machine())
    (native := gpu_setup.native_in(gathered)).mkdir(parents=True)
    shutil.copy(_native.__file__, native)
    with zipfile.ZipFile(gathered / "msgspec.whl", "w") as wheel:
        for file in metadata.files("msgspec"):
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    expect_to_pass(tmp_path, ON_ONE_GPU, f"--wheels={wheels}", **options)


def test_a_run_goes_on_where_the_last_stopped(tmp_path, monkeypatch):
    ran, broken = [], {"b"}

    def attempt(name, seconds):
        ran.append(name)
        if name == "killed" and ran.count(name) == 1:
            raise KeyboardInterrupt
        return "FAILED" if name in broken else "passed", None

    def run(names, setup, seconds=math.inf):
        results, first = Results(tmp_path / "results.json", setup, {}), len(ran)
        cases = {name: name for name in names.split()}
        code = run_on_gpus.run_cases(cases, results, 100, time.monotonic() + seconds)
        return code, " ".join(ran[first:])

    monkeypatch.setattr(run_on_gpus, "attempt", attempt)
    assert run("a b killed c", "first", seconds=99) == (run_on_gpus.UNFINISHED, "")
    with pytest.raises(KeyboardInterrupt):
        run("a b killed c", "first")
    assert run("a b killed c", "first") == (1, "c b killed")
    broken.clear()
    assert run("a b killed c d", "mended") == (0, "b d a killed c")
    assert run("a b killed c d", "mended") == (0, "")


def test_no_gpu():
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([sys.executable, SCRIPT], env=env, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, b"")
    assert ended.stderr.startswith(b"No NVIDIA GPU is visible, so nothing was run.")


def on_the_host():
    scenarios = [training.torch_calls, training.ddp, training.fsdp2, training.fsdp2_with_tp]
    return training.run(scenarios, "cpu"), asyncio.run(benchmark([64, 4096], "cpu"))


@pytest.mark.timeout(320)
def test_the_cases_that_need_the_real_torch_run_on_the_host():
    require("gloo")
    with forking.forked_ranks(torch=True):
        found = Ranks.run(on_the_host, 2, timeout=300, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [list(trained["backends"]) for trained, _ in found] == [["cpu"], ["cpu"]]
    rows = judge([times for _, times in found])
    assert [(row["bytes"], row["goal"]) for row in rows] == [(64, "none"), (4096, "none")]


def test_the_benchmark_is_judged_by_its_slowest_rank():
    rows = judge([{2**24: [1.0, 1.0], 2**26: [4.0, 4.0]}, {2**24: [1.04, 0.9], 2**26: [4.4, 4.0]}])
    assert [(row["ratio"], row["goal"]) for row in rows] == [(1.04, "met"), (1.1, "missed")]
