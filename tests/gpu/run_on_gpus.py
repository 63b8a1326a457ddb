"""``make test-gpu``: everything that needs real hardware. It installs and downloads nothing."""

import argparse
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import SkipTest

sys.path.insert(0, str(Path(__file__).parents[1]))

import gpu_setup

_TOTAL_SECONDS = 460
_CASE_SECONDS = 60
_CONFORMANCE_SECONDS = 240
_CONFORMANCE_RANKS = 3


def count_gpus():
    count = ctypes.c_int()
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def _ranks():
    """aiocoll may be importable only after `gpu_setup.use_checkout`."""
    from aiocoll.testing import Ranks

    return Ranks


class Cases:
    """Each case takes the seconds that it may run, and raises or returns what is worth keeping."""

    def __init__(self, folder, gpus, nbytes):
        self._folder, self._gpus, self._nbytes = folder, gpus, nbytes

    def __iter__(self):
        from gpu_checklist import CASES

        for function, n in CASES:
            yield f"{function.__name__}-{n}", _CASE_SECONDS, partial(self.checklist, function, n)
        yield "join_devices", _CASE_SECONDS, self.join_devices
        yield "example", _CASE_SECONDS, self.example
        yield "benchmark", _CASE_SECONDS, self.benchmark
        yield "conformance-nccl", _CONFORMANCE_SECONDS, partial(self.conformance, "nccl")
        yield "conformance-staged", _CONFORMANCE_SECONDS, partial(self.conformance, "shm")

    def _variables(self, n):
        return gpu_setup.sharing(self._folder) if n > self._gpus else {}

    def checklist(self, function, n, seconds):
        from gpu_checklist import VICTIM

        with _ranks()(function, n, self._nbytes, timeout=seconds, env=self._variables(n)) as job:
            if not function.__name__.startswith("killed"):
                return job.results()[0]
            job.results(range(VICTIM))
            assert job.wait([VICTIM]) == [-signal.SIGKILL], job.stderr(VICTIM)

    def join_devices(self, seconds):
        from device_scenarios import run_all

        devices = [[f"cuda:{(2 * p + i) % self._gpus}" for i in range(2)] for p in range(2)]
        backends, _ = _ranks().run(run_all, 2, devices, timeout=seconds)[0]
        assert (backends["cuda"] == "nccl") == (self._gpus >= 4), backends
        return {"devices": devices, "backends": backends}

    def example(self, seconds):
        width = 2 ** ((self._nbytes // 4).bit_length() // 2)
        script = gpu_setup.ROOT / "examples" / "overlap_streams.py"
        lines = _ranks().run(script, 2, f"--width={width}", timeout=seconds)[0].splitlines()
        lines = [line for line in lines if "overlap:" in line]
        assert [line.split()[-1] for line in lines] == ["42", "42"], lines
        return lines

    def benchmark(self, seconds):
        from gpu_arrays import libraries
        from gpu_benchmark import benchmark, judge

        if "torch" not in libraries("cuda"):
            raise SkipTest("there is no CUDA build of torch")
        n, sizes = min(max(self._gpus, 2), 8), [2**power for power in (12, 20, 24, 26, 28)]
        if n > self._gpus:
            sizes.pop()  # Over loopback it would take the whole time.
        rows = judge(_ranks().run(benchmark, n, sizes, timeout=seconds, env=self._variables(n)))
        return {"ranks": n, "share a GPU": n > self._gpus, "rows": rows}

    def conformance(self, backend, seconds):
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "aiocoll", "check", backend, "--device", "cuda"],
                env={**os.environ, **self._variables(_CONFORMANCE_RANKS)},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            printed = output.read()
        assert process.wait() == 0, f"exit code {process.returncode}\n{printed}"
        return printed.splitlines()


def attempt(case, seconds):
    if seconds < 1:
        return "FAILED", "there was no time left to run it"
    try:
        return "passed", case(seconds)
    except SkipTest as skip:
        return "skipped", str(skip)
    except AssertionError as failure:
        return "FAILED", str(failure)


def run(options, gpus, folder):
    deadline = time.monotonic() + _TOTAL_SECONDS
    gpu_setup.use_checkout(folder, options.native)
    try:
        from gpu_arrays import libraries

        cases = list(Cases(folder, gpus, options.bytes))
    except ImportError as error:
        sys.exit(f"{error}. Install aiocoll's dependencies, or name another Python in PYTHON=.")
    if not libraries("cuda"):
        sys.exit("This Python has neither CuPy nor a CUDA build of torch. Name one in PYTHON=.")
    if options.only:
        cases = [case for case in cases if case[0].startswith(tuple(options.only))]
    if not cases:
        sys.exit(f"No case begins with {' or '.join(options.only)}.")
    results = {"gpus": gpus, "hardware": hardware(), "cases": {}}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name, limit, case in cases:
        began = time.monotonic()
        verdict, detail = attempt(case, min(limit, deadline - began))
        took = round(time.monotonic() - began, 1)
        print(f"{name:<28}{verdict:<8}{took:6} s  {detail or ''}", flush=True)
        results["cases"][name] = {"verdict": verdict, "seconds": took, "detail": detail}
        options.results.write_text(json.dumps(results, indent=2))
    failed = [name for name, case in results["cases"].items() if case["verdict"] == "FAILED"]
    print(f"{len(failed)} of {len(cases)} failed. The results are in {options.results}")
    return bool(failed)


def hardware():
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=10).splitlines()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names begin with these")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-results.json"))
    parser.add_argument("--bytes", type=int, default=64 * 2**20, help="of a large array")
    parser.add_argument("--native", type=Path, help="a built aiocoll._native, to save building it")
    options = parser.parse_args()
    if not (gpus := count_gpus()):
        sys.exit("No NVIDIA GPU is visible, so nothing was run. `make test` uses a simulated one.")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    with tempfile.TemporaryDirectory(prefix="gpu-") as folder:
        return run(options, gpus, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
