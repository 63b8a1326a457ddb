"""Kill, stop, cancel, mismatch and withdraw among real processes, and check what they see.

A seed fixes a round's calls and faults, but not how the processes are scheduled.
"""

import argparse
import sys
import time

from chaos.rounds import HEARTBEAT, run

BACKENDS = ["shm", "socket"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=500, help="shared among the backends")
    parser.add_argument("--seed", type=int, default=0, help="of the first round; the rest count up")
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--heartbeat", type=float, default=HEARTBEAT, help="seconds")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    each = -(-options.rounds // len(options.backend))
    for number, backend in enumerate(options.backend):
        seeds = range(options.seed + number * each, options.seed + (number + 1) * each)
        print(f"{backend}: seeds {seeds[0]} to {seeds[-1]}", flush=True)
        start = time.monotonic()
        try:
            tally = run(backend, seeds, options.heartbeat)
        except AssertionError as failure:
            sys.exit(str(failure))
        for name, count in sorted(tally.items()):
            print(f"{count:8}  {name}")
        print(f"{backend}: passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
