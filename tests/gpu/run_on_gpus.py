"""``make test-gpu``: everything that needs real hardware. It installs and downloads nothing.

A run ends in time, and the next one goes on with the cases that have not passed.
"""

import argparse
import ctypes
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from unittest import SkipTest

import gpu_setup
from gpu_results import FAILED, PASSED, SKIPPED, Results

# A case's own timeout says more, so it gets this long to come first.
_GRACE_SECONDS = 10
UNFINISHED = 3


def count_gpus():
    count = ctypes.c_int()
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def hardware():
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=10).splitlines()


def attempt(case, seconds):
    def give_up(*_):
        raise AssertionError(f"it still ran after {seconds:g} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return PASSED, case()
    except SkipTest as skip:
        return SKIPPED, str(skip)
    except AssertionError as failure:
        return FAILED, str(failure)
    except Exception:
        return FAILED, traceback.format_exc()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_cases(cases, results, limit, deadline):
    """Start each case that can have its ``limit`` before the deadline. Gives the exit code."""
    for name in results.still_to_run(cases):
        if (began := time.monotonic()) + limit > deadline:
            break
        results.write(name, FAILED, None, "the run was ended during this case")
        verdict, detail = attempt(cases[name], limit)
        results.write(name, verdict, took := round(time.monotonic() - began, 1), detail)
        print(f"{name:<38}{verdict:<8}{took:6} s  {detail or ''}", flush=True)
    counts = Counter(map(results.verdict, cases))
    print(", ".join(f"{count} {verdict or 'left'}" for verdict, count in counts.items()))
    if failed := [name for name in cases if results.verdict(name) == FAILED]:
        print(f"These failed: {' '.join(failed)}")
    if counts[None]:
        print("The time is up. Run it again, with the same file of results, to go on.")
    return 1 if failed else UNFINISHED if counts[None] else 0


def run(options, gpus, folder, deadline):
    gpu_setup.use_checkout(folder, options.wheels)
    from gpu_arrays import libraries
    from gpu_cases import SECONDS, Cases

    if not (names := libraries("cuda")):
        sys.exit("This Python has neither CuPy nor a CUDA build of torch. Name one in PYTHON=.")
    about = {"gpus": gpus, "hardware": hardware(), "python": platform.python_version()}
    about |= {name: sys.modules[name].__version__ for name in names} | {"bytes": options.bytes}
    source = gpu_setup.digest("aiocoll", "native", "plugins", "tests/gpu")
    with closing(Cases(folder, gpus, options.bytes)) as every:
        starts = tuple(options.only or [""])
        cases = {name: case for name, case in every.by_name().items() if name.startswith(starts)}
        if not cases:
            sys.exit(f"No case begins with {' or '.join(options.only)}.")
        if options.again:
            options.results.unlink(missing_ok=True)
        print(f"{about}\nThe results go to {options.results}", flush=True)
        results = Results(options.results, f"{source} {about}", about)
        return run_cases(cases, results, SECONDS + _GRACE_SECONDS, deadline)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names begin with these")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-results.json"))
    parser.add_argument("--again", action="store_true", help="forget the earlier results")
    parser.add_argument("--seconds", type=float, default=470, help="for the whole run")
    parser.add_argument("--bytes", type=int, default=64 * 2**20, help="of a large array")
    parser.add_argument("--wheels", type=Path, default=gpu_setup.WHEELS)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if not (gpus := count_gpus()):
        sys.exit("No NVIDIA GPU is visible, so nothing was run. `make test` uses a simulated one.")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each rank would compile what it imports.
    with tempfile.TemporaryDirectory(prefix="gpu-") as folder:
        return run(options, gpus, Path(folder), deadline)


if __name__ == "__main__":
    sys.exit(main())
