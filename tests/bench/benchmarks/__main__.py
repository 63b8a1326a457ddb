"""Time aiocoll against blocking mpi4py, DeepSpeed, Gloo and UCC, and measure what it costs."""

import argparse
import dataclasses
import json
import os
import pickle
import platform
import re
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from types import ModuleType

import pytest
from hosts import Hosts
from mpirun import across

from aiocoll._cli._plot import draw
from benchmarks import deepspeed_peer, rows
from benchmarks.report import Row, charts, table

JOB_SECONDS = 600
PORT = 29500
PICTURES = Path("build/bench")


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


def on_one_host(module: ModuleType, prefix: Path) -> list:
    mpirun = [prefix / "bin/mpirun", "-n", str(module.RANKS), "--mca", "btl", "self,sm"]
    # Only when needed, because it also turns off the binding that MPI has by default.
    mpirun += ["--oversubscribe"] if len(physical_cores()) < module.RANKS else []
    mpirun += ["--bind-to", "none"] if hasattr(module, "CORES") else []
    return mpirun + (["--allow-run-as-root"] if os.geteuid() == 0 else [])


def run_job(name: str, prefix: Path, quick: bool) -> list[Row] | None:
    """None if the job fails."""
    module = rows.load(name)
    environment = os.environ | {
        "MPI4PY_LIBMPI": str(prefix / "lib/libmpi.so"),
        "AIOCOLL_UCC_LIBRARY": str(prefix / "lib/libucc.so.1"),
        "GLOO_SOCKET_IFNAME": "lo",
        # No contender uses a BLAS or OpenMP pool, and an idle one spins.
        "OMP_NUM_THREADS": "1",
        **getattr(module, "ENVIRONMENT", {}),
    }
    cores = (
        physical_cores()[: module.CORES] if hasattr(module, "CORES") else os.sched_getaffinity(0)
    )
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))
        if hasattr(module, "HOSTS"):
            hosts = stack.enter_context(Hosts(max(module.HOSTS) + 1))
            if hasattr(module, "RATE"):
                hosts.cap(module.RATE)
            mpirun, address = across(hosts, module.HOSTS, prefix), f"{hosts.ips[0]}:{PORT}"
            environment |= {"AIOCOLL_TOKEN": secrets.token_hex(16), "GLOO_SOCKET_IFNAME": "eth0"}
        else:
            mpirun, address = on_one_host(module, prefix), f"ipc://{scratch}/rendezvous"
        # Run through mpi4py, an exception in one rank ends the job instead of hanging it.
        rank = [sys.executable, "-m", "mpi4py", "-m", "benchmarks.rank", name, scratch, address]
        rank += ["--cores", *map(str, cores), *(["--quick"] if quick else [])]
        command = [*mpirun, "--timeout", str(JOB_SECONDS), *rank]
        if subprocess.call(command, env=environment, stdout=sys.stderr):
            return None
        return pickle.loads(Path(scratch, "rows").read_bytes())


def why_no_hosts() -> str | None:
    try:
        Hosts(1).close()
    except pytest.skip.Exception as refusal:
        return str(refusal)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--mpi-prefix", type=Path, required=True, help="where Open MPI is")
    parser.add_argument("--only", nargs="+", choices=rows.names(), default=rows.names())
    parser.add_argument("--quick", action="store_true", help="only show that it all runs")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    options = parser.parse_args()
    PICTURES.mkdir(parents=True, exist_ok=True)
    prefix = options.mpi_prefix.resolve()

    machine = describe_machine(prefix)
    report = {"machine": machine, "quick": options.quick, "tables": {}}
    if not options.json:
        print(", ".join(f"{key} {value}" for key, value in machine.items()))
        if options.quick:
            print("A quick run: these figures mean little.")
    failed = []
    for name in options.only:
        if name.startswith("hosts_") and (reason := why_no_hosts()):
            print(f"\n{name} is left out: {reason}.", file=sys.stderr)
            continue
        title = rows.load(name).__doc__.strip()
        if (measured := run_job(name, prefix, options.quick)) is None:
            failed.append(name)
            continue
        report["tables"][name] = {"title": title, "rows": list(map(dataclasses.asdict, measured))}
        if not options.json:
            print(f"\n{title}\n\n{table(measured)}", flush=True)
        if drawn := charts(measured):
            draw(picture := PICTURES / f"{name}.png", drawn)
            print(f"\nIt is drawn in {picture}.", file=sys.stderr)
    if options.json:
        print(json.dumps(report, indent=2))
    if failed:
        sys.exit(f"These jobs failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
