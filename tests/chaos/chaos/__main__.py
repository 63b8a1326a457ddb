"""Kill, stop, cut off, cancel, mismatch and withdraw among real processes, and check what they see.

A seed fixes a round's calls and faults, but not how the processes are scheduled.
"""

import argparse
import sys
import time

import pytest
from components import require

from chaos.rounds import HEARTBEAT, run

BACKENDS = ["shm", "socket", "zmq", "gloo", "ucc"]
ENGINES = ("zmq", "gloo", "ucc")  # They run between hosts, unless --hosts says otherwise.


def main() -> None:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=500, help="shared among the setups")
    parser.add_argument("--seed", type=int, default=0, help="of the first round; the rest count up")
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--hosts", nargs="+", type=int, help="how many; each a network namespace")
    parser.add_argument("--heartbeat", type=float, default=HEARTBEAT, help="seconds")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    setups = [
        (backend, hosts)
        for backend in options.backend
        for hosts in options.hosts or ([2, 3] if backend in ENGINES else [1, 2])
        if hosts == 1 or (hosts > 1 and backend != "shm")
    ]
    if not setups:
        parser.error("--hosts must be at least 1, and shm runs on one host only")

    each = -(-options.rounds // len(setups))
    for number, (backend, hosts) in enumerate(setups):
        name = backend if hosts == 1 else f"{backend} on {hosts} hosts"
        seeds = range(options.seed + number * each, options.seed + (number + 1) * each)
        print(f"{name}: seeds {seeds[0]} to {seeds[-1]}", flush=True)
        start = time.monotonic()
        try:
            if backend in ENGINES:
                require(backend)
            tally = run(backend, seeds, options.heartbeat, hosts)
        except AssertionError as failure:
            sys.exit(str(failure))
        except pytest.skip.Exception as reason:
            print(f"{name}: left out: {reason}", flush=True)
            continue
        for event, count in sorted(tally.items()):
            print(f"{count:8}  {event}")
        print(f"{name}: passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
