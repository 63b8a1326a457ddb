"""One rank, under mpirun, of the job that measures one module of rows."""

import argparse
import asyncio
import os
import pickle
from pathlib import Path


async def measure(name: str, scratch: Path, address: str, mpi_cores: set[int], quick: bool) -> None:
    from mpi4py import MPI

    import aiocoll
    from benchmarks import rows
    from benchmarks.harness import Bench

    comm, module = MPI.COMM_WORLD, rows.load(name)
    if hasattr(module, "HOSTS"):  # mpirun does not know that its hosts share their cores.
        mpi_cores = {sorted(mpi_cores)[comm.rank % len(mpi_cores)]}
    async with aiocoll.join(rank=comm.rank, world_size=comm.size, address=address) as group:
        bench = Bench(group, comm, mpi_cores, scratch, address, quick)
        measured = [row async for row in module.measure(bench)]
        await group.barrier()
    if comm.rank == 0:
        (scratch / "rows").write_bytes(pickle.dumps(measured))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("address")
    parser.add_argument("--cores", type=int, nargs="+", required=True)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    # Threads inherit mpirun's binding, so it is undone before any import can start one.
    mpi_cores = os.sched_getaffinity(0) & set(options.cores) or set(options.cores)
    os.sched_setaffinity(0, options.cores)
    asyncio.run(measure(options.name, options.scratch, options.address, mpi_cores, options.quick))


if __name__ == "__main__":
    main()
