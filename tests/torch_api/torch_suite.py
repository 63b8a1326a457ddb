"""Runs the `DistributedTest` suite that ships with torch on three ranks, and prints JSON.

    python tests/torch_api/torch_suite.py [TEST ...]

Each line is one test: its outcome over aiocoll and, unless that is a pass, over Gloo. The ranks are
forked from this process, which has imported what they need. They form a new group for each test,
and are replaced after one that does not pass.
"""

import faulthandler
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

N = 3
SECONDS_FOR_A_TEST = 120

# The suite chooses its tests by the backend's name as it is imported, so it is told Gloo's.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(N), INIT_METHOD="file://")
os.environ.update(PYTORCH_PRINT_REPRO_ON_FAILURE="0")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

gc.disable()  # Until the imports are done, which it would slow by half.

import torch._dynamo  # noqa: E402 (DDP imports it, which takes seconds.)
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402

import aiocoll.torch  # noqa: E402, F401

# Tests of subgroups, which need only three ranks but which torch keeps for eight.
common_distributed.skip_if_small_worldsize = lambda test: test
# torch's own would skip only once the ranks had started.
common_distributed.skip_if_no_gpu = unittest.skip("it needs a GPU")
common_distributed.skip_if_lt_x_gpu = lambda *_, **__: common_distributed.skip_if_no_gpu

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}

_forking = multiprocessing.get_context("fork")


class Case(common_utils.TestCase, suite.DistributedTest._DistTestBase):
    world_size = N

    def _barrier(self, *args, **kwargs):
        """torch's own polls a folder ten times a second, and gives up after ten seconds."""
        self.meeting.wait()


def monitored_barrier(group=None, timeout=None, wait_all_ranks=False):
    """The one exception: on torch 2.13, four tests get this in place of ``dist.monitored_barrier``.

    In torch/distributed/distributed_c10d.py, at line 5418, that raises before it calls the group
    ``if get_backend(group) != Backend.GLOO``.
    """
    group = dist.group.WORLD if group is None else group
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        span = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        group.monitored_barrier(span, wait_all_ranks=wait_all_ranks)


def run_test(name, backend, patience, rank, folder, meeting):
    os.environ.update(BACKEND=backend, TEMP_DIR=folder)
    os.makedirs(f"{folder}/test_dir", exist_ok=True)
    # These tests build their model only for a name that they know, and use the default group.
    suite.BACKEND = "gloo" if "accumulate_gradients" in name else backend
    suite.INIT_METHOD = f"file://{folder}/second_store"
    suite.timedelta = lambda **span: timedelta(**span) * patience
    case = Case(name)
    case.rank, case.meeting, case.init_method = rank, meeting, f"file://{folder}/store"
    timeout = timedelta(seconds=SECONDS_FOR_A_TEST)
    dist.init_process_group(backend, case.init_method, timeout, N, rank)
    meeting.wait()
    common_utils.set_rng_seed()
    getattr(case, name)()
    meeting.wait()
    assert dist.get_backend() == backend
    dist.destroy_process_group()
    meeting.wait()


def run_rank(names, backend, patience, rank, folder, meeting, passed):
    with open(f"{folder}/{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    if torch.__version__ < "2.14":
        dist.monitored_barrier = monitored_barrier
    for name in names:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_TEST, exit=True)
        try:
            run_test(name, backend, patience, rank, f"{folder}/{name}", meeting)
        except Exception as error:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(min(SKIPS) if isinstance(error, unittest.SkipTest) else 1)
        if rank == 0:
            passed.send(name)
        meeting.wait()  # So that the next failure is not taken for this test's.


def run(names, backend, patience=1):
    """Yields "passed" for each test, up to one that gives "skipped" or a failed rank's output."""
    with tempfile.TemporaryDirectory() as folder:
        meeting, (passes, passed) = _forking.Barrier(N), _forking.Pipe(duplex=False)
        ranks = [
            _forking.Process(
                target=run_rank, args=(names, backend, patience, rank, folder, meeting, passed)
            )
            for rank in range(N)
        ]
        for process in ranks:
            process.start()
        try:
            sentinels = [process.sentinel for process in ranks]
            for _ in names:
                ready = wait([passes, *sentinels], SECONDS_FOR_A_TEST + 10)
                if not passes.poll():
                    break
                passes.recv()
                yield "passed"
            else:
                return
            rank = sentinels.index(ready[0]) if ready else 0
            ranks[rank].join(10)
            log = Path(folder, f"{rank}.log").read_text(errors="replace")[-3000:]
            code = ranks[rank].exitcode
        finally:
            for process in ranks:
                process.kill()
                process.join()
    yield "skipped" if code in SKIPS else f"rank {rank} exited with {code}:\n{log}"


def settle(name, backend, outcome):
    """Some tests give the ranks just a second to meet, which a busy machine may miss."""
    hasty = "timeout" in name or "monitored_barrier" in name
    if hasty and outcome not in ("passed", "skipped"):
        [outcome] = run([name], backend, patience=15)
    return outcome


def main(names):
    tests = vars(suite.DistributedTest._DistTestBase)
    names = names or sorted(name for name in tests if name.startswith("test_"))
    names = [name for name in names if not hasattr(tests[name], "__unittest_skip__")]
    gc.freeze()  # Or each rank's collector would copy every page.
    gc.enable()
    began = time.monotonic()
    while names:
        for outcome in run(list(names), "aiocoll"):
            name = names.pop(0)
            seen = {"test": name, "aiocoll": settle(name, "aiocoll", outcome)}
            if seen["aiocoll"] != "passed":
                [control] = run([name], "gloo")
                seen["gloo"] = settle(name, "gloo", control)
            seen["seconds"], began = round(time.monotonic() - began, 2), time.monotonic()
            print(json.dumps(seen), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
