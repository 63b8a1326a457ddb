"""Runs cuda_job.py's two ranks: python cuda_ranks.py LIBRARY FOLDER [SCENARIO...].

Each writes its scenarios' failures to RANK.json. Its end is that of an ordinary script.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import simulated_cuda
import simulator


def main(library, folder, *chosen):
    gc.disable()
    native = simulated_cuda.load(library)
    # Before the fork, since the imports take longer than the scenarios.
    for name in ("distributed.pipelining", "distributed.tensor.parallel", "_dynamo"):
        importlib.import_module(f"torch.{name}")
    gc.freeze()  # Or each rank's collector would copy every page.
    gc.enable()
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            return run_rank(native, folder, rank, chosen)
        children.append(child)
    statuses = [os.waitpid(child, 0)[1] for child in children]
    os._exit(any(statuses))


def run_rank(native, folder, rank, chosen):
    simulator.install(libraries=(), stall_seconds=30)
    simulated_cuda.install(native)
    import cuda_job

    cuda_job.start(rank, Path(folder, "store"))
    outcomes = {}
    for name in chosen or cuda_job.SCENARIOS:
        known, failure = len(simulator.violations()), ""
        try:
            cuda_job.SCENARIOS[name](rank)
        except BaseException:
            failure = traceback.format_exc()
        outcomes[name] = "\n".join([failure, *simulator.violations()[known:]]).strip()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
        if failure:  # The ranks are out of step.
            sys.exit(failure)


if __name__ == "__main__":
    main(*sys.argv[1:])
