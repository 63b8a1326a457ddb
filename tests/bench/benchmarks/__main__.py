"""Time aiocoll against blocking mpi4py, DeepSpeed, Gloo and UCC, and measure what it costs."""

import argparse
import dataclasses
import json
import os
import pickle
import platform
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from aiocoll._cli._plot import check_can_draw, draw
from benchmarks import deepspeed_peer, rows
from benchmarks.report import Row, charts, table

JOB_SECONDS = 600
PICTURE = Path("build/bench.png")


def describe_machine(prefix: Path) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mpirun = subprocess.check_output([prefix / "bin/mpirun", "--version"], text=True)
    return {
        "CPU": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "Python": platform.python_version(),
        **{name: metadata.version(name) for name in ("aiocoll", "numpy", "torch", "mpi4py")},
        "DeepSpeed": deepspeed_peer.version(),
        "Open MPI": mpirun.splitlines()[0].split()[-1],
    }


def physical_cores() -> list[int]:
    """One CPU of each core that this process may use."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cpus = sorted(os.sched_getaffinity(0))
    try:
        return list({Path(siblings.format(cpu)).read_text(): cpu for cpu in cpus}.values())
    except FileNotFoundError:
        return cpus


def run_job(name: str, prefix: Path, quick: bool) -> list[Row]:
    environment = os.environ | {
        "MPI4PY_LIBMPI": str(prefix / "lib/libmpi.so"),
        "AIOCOLL_UCC_LIBRARY": str(prefix / "lib/libucc.so.1"),
        "GLOO_SOCKET_IFNAME": "lo",
        # No contender uses a BLAS or OpenMP pool, and an idle one spins.
        "OMP_NUM_THREADS": "1",
    }
    module = rows.load(name)
    environment |= getattr(module, "ENVIRONMENT", {})
    ranks, cores = module.RANKS, os.sched_getaffinity(0)
    mpirun = [prefix / "bin/mpirun", "-n", str(ranks)]
    mpirun += ["--mca", "btl", "self,sm", "--timeout", str(JOB_SECONDS)]
    # Only when needed, because it also turns off the binding that MPI has by default.
    mpirun += ["--oversubscribe"] if ranks > len(physical_cores()) else []
    if hasattr(module, "CORES"):
        cores = physical_cores()[: module.CORES]
        mpirun += ["--bind-to", "none"]
    mpirun += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        # Run through mpi4py, an exception in one rank ends the job instead of hanging it.
        rank = [sys.executable, "-m", "mpi4py", "-m", "benchmarks.rank", name, scratch]
        rank += ["--cores", *map(str, cores), *(["--quick"] if quick else [])]
        if subprocess.call(mpirun + rank, env=environment, stdout=sys.stderr):
            sys.exit(f"The {name} job failed.")
        return pickle.loads(Path(scratch, "rows").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--mpi-prefix", type=Path, required=True, help="where Open MPI is")
    parser.add_argument("--only", nargs="+", choices=rows.names(), default=rows.names())
    parser.add_argument("--quick", action="store_true", help="only show that it all runs")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--plot", type=Path, default=PICTURE, help="where to draw (%(default)s)")
    options = parser.parse_args()
    if options.plot == PICTURE:
        PICTURE.parent.mkdir(exist_ok=True)
    try:
        check_can_draw(options.plot)
    except ValueError as error:
        parser.error(str(error))
    prefix = options.mpi_prefix.resolve()

    machine = describe_machine(prefix)
    report = {"machine": machine, "quick": options.quick, "tables": {}}
    if not options.json:
        print(", ".join(f"{key} {value}" for key, value in machine.items()))
        if options.quick:
            print("A quick run: these figures mean little.")
    drawn = {}
    for name in options.only:
        title = rows.load(name).__doc__.strip()
        measured = run_job(name, prefix, options.quick)
        drawn |= charts(measured)
        report["tables"][name] = {"title": title, "rows": list(map(dataclasses.asdict, measured))}
        if not options.json:
            print(f"\n{title}\n\n{table(measured)}", flush=True)
    if options.json:
        print(json.dumps(report, indent=2))
    if drawn:
        draw(options.plot, drawn)
        print(f"\nLatency and bandwidth are drawn in {options.plot}.", file=sys.stderr)


if __name__ == "__main__":
    main()
