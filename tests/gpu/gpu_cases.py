"""The cases of ``make test-gpu``, with the most telling first."""

import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager
from functools import partial
from unittest import SkipTest, mock

import gpu_checklist as checklist
import gpu_features
import gpu_libraries
import gpu_load
import gpu_setup
import gpu_training as training
from device_scenarios import run_all
from gpu_arrays import libraries
from gpu_benchmark import benchmark, judge

import aiocoll
from aiocoll.testing import Conformance, Ranks

SECONDS = 100
"""The most that a case may take."""
_CONFORMANCE_RANKS = 3
_BACKENDS = {"nccl": "nccl", "staged": "shm"}


class Cases:
    """Each case raises, or returns what is worth keeping."""

    def __init__(self, folder, gpus, nbytes):
        self._folder, self._gpus, self._nbytes = folder, gpus, nbytes
        # A suite keeps its processes from one feature to the next, and starts them when needed.
        self._suites = {
            name: Conformance(backend, device="cuda", timeout=SECONDS / 2)
            for name, backend in _BACKENDS.items()
        }

    def by_name(self):
        def check(function, n):
            return f"{function.__name__}-{n}", partial(self.check, function, n)

        def train(function, n):
            return f"{function.__name__}-{n}", partial(self.train, [function], n, "nccl")

        def conformance(name):
            for feature in Conformance.FEATURES:
                yield f"conformance-{name}-{feature}", partial(self.conformance, name, feature)

        def on_each_backend(name, module, n=2):
            for way, backend in _BACKENDS.items():
                case = partial(self.with_both_libraries, module.SCENARIOS, n, backend)
                yield f"{name}-{way}", case

        staged = [training.torch_calls, training.ddp, training.fsdp2]
        cases = [
            check(checklist.one_rank, 1),
            check(checklist.slow_producer, 2),
            check(checklist.two_groups, 2),
            train(training.ddp, 2),
            train(training.fsdp2, 2),
            check(checklist.killed_in_an_operation, 3),
            check(checklist.reductions, 2),
            check(checklist.head_to_head, 2),
            train(training.torch_calls, 2),
            train(training.torch_overlap, 2),
            train(training.fsdp2_with_tp, 4),
            ("torch_staged-2", partial(self.train, staged, 2, "shm")),
            *on_each_backend("libraries", gpu_libraries),
            *on_each_backend("features", gpu_features),
            *on_each_backend("load", gpu_load, 3),
            train(training.pipelining, 2),
            train(training.compiled, 2),
            train(training.sharded_weights, 2),
            check(checklist.abort_and_join_again, 2),
            check(checklist.exit_without_closing, 2),
            check(checklist.dropped_input, 2),
            check(checklist.late_peer, 2),
            check(checklist.latencies, 1),
            ("benchmark", self.benchmark),
            ("benchmark-staged", partial(self.compare, 2, "shm")),
            ("benchmark-alone", partial(self.compare, 1, "nccl")),
            check(checklist.killed_while_opening, 3),
            check(checklist.killed_while_connecting, 3),
            check(checklist.two_groups, 3),
            check(checklist.reductions, 3),
            ("join_devices", self.join_devices),
            ("example", self.example),
            *conformance("nccl"),
            *conformance("staged"),
        ]
        return dict(cases)

    def close(self, but=None):
        for name, suite in self._suites.items():
            if name != but:
                suite.close()

    def _variables(self, n):
        return gpu_setup.sharing(self._folder) if n > self._gpus else {}

    @contextmanager
    def _start(self, target, n, *arguments, **variables):
        self.close()
        variables |= self._variables(n) | {"PYTHONFAULTHANDLER": "1"}
        with Ranks(target, n, *arguments, timeout=SECONDS, env=variables) as job:
            try:
                yield job
            except AssertionError as failure:
                raise AssertionError(f"{failure}{_stacks(job)}") from None

    def _run(self, target, n, *arguments, **variables):
        with self._start(target, n, *arguments, **variables) as job:
            return job.results()

    def check(self, function, n):
        with self._start(function, n, self._nbytes) as job:
            if not function.__name__.startswith("killed"):
                return job.results()[0]
            job.results(range(victim := checklist.VICTIM))
            assert job.wait([victim]) == [-signal.SIGKILL], job.stderr(victim)

    def train(self, scenarios, n, backend):
        _require_torch()
        found = self._run(training.run, n, scenarios, AIOCOLL_BACKEND=backend)[0]
        assert found["backends"]["cuda"] == backend, found
        return found

    def with_both_libraries(self, scenarios, n, backend):
        _require_torch()
        if "cupy" not in libraries("cuda"):
            raise SkipTest("there is no CuPy")
        return self._run(_each_in_a_group, n, scenarios, backend)[0]

    def join_devices(self):
        devices = [[f"cuda:{(2 * p + i) % self._gpus}" for i in range(2)] for p in range(2)]
        backends, _ = self._run(run_all, 2, devices)[0]
        assert (backends["cuda"] == "nccl") == (self._gpus >= 4), backends
        return {"devices": devices, "backends": backends}

    def example(self):
        width = 2 ** ((self._nbytes // 4).bit_length() // 2)
        script = gpu_setup.ROOT / "examples" / "overlap_streams.py"
        lines = self._run(script, 2, f"--width={width}")[0].splitlines()
        lines = [line for line in lines if "overlap:" in line]
        assert [line.split()[-1] for line in lines] == ["42", "42"], lines
        return lines

    def benchmark(self):
        return self.compare(min(max(self._gpus, 2), 8), "nccl")

    def compare(self, n, backend):
        _require_torch()
        sizes = [2**power for power in (12, 20, 24, 26, 28)]
        if n > self._gpus:
            sizes.pop()  # Over loopback it would take the whole time.
        rows = judge(self._run(benchmark, n, sizes, "cuda", backend))
        return {"ranks": n, "share a GPU": n > self._gpus, "rows": rows}

    def conformance(self, name, feature):
        self.close(but=name)
        variables = self._variables(_CONFORMANCE_RANKS)
        # Its processes get this one's sys.path, whatever PYTHONPATH says.
        path = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
        with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", path):
            self._suites[name].check(feature)


def _stacks(job):
    """Where the ranks that still run are. This ends them."""
    running = [rank for rank, process in enumerate(job.processes) if process.poll() is None]
    written = {rank: len(job.stderr(rank)) for rank in running}
    for rank in running:
        job.signal(rank, signal.SIGABRT)
    time.sleep(1 if running else 0)
    return "".join(f"\n--- rank {r} was at\n{job.stderr(r)[written[r] :]}" for r in running)


async def _each_in_a_group(scenarios, backend):
    """One rank. A scenario that fails hides none of the later ones."""
    checklist.Gpu("cupy")
    device, found, failures = checklist.Gpu("torch").device, {}, []
    for scenario in scenarios:
        name, options = scenario.__name__, {"backend": {"cuda": backend}, "op_timeout": 20}
        try:
            print(name, flush=True)
            async with aiocoll.join(name, device=device, **options) as group:
                found[name] = await scenario(group)
                await group.barrier()
        except Exception:
            traceback.print_exc()
            failures.append(name)
    assert not failures, failures
    return {name: detail for name, detail in found.items() if detail}


def _require_torch():
    if "torch" not in libraries("cuda"):
        raise SkipTest("there is no CUDA build of torch")
