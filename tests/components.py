"""The real engines that some tests need, and what happens to those tests without them."""

import importlib.util
import os
from pathlib import Path

import pytest

PREFIX = Path(__file__).parent.parent / ".conda"
MPIRUN = PREFIX / "bin" / "mpirun"
UCC_LIBRARY = PREFIX / "lib" / "libucc.so.1"

_MODULES = {"gloo": ["torch"], "ucc": ["cffi"], "mpi": ["mpi4py", "aiocoll_mpi"], "zmq": []}
_FROM_CONDA = "`make test` installs it from conda-forge if it finds micromamba, mamba or conda"


def missing(name):
    """Why the backend `name` cannot be tested here, or None."""
    for module in _MODULES[name]:
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed; `make dev` installs it"
    if name == "ucc" and not Path(os.environ.get("AIOCOLL_UCC_LIBRARY") or UCC_LIBRARY).exists():
        return f"UCC is not installed; {_FROM_CONDA}"
    if name == "mpi" and not MPIRUN.exists():
        return f"Open MPI is not installed; {_FROM_CONDA}"
    return None


def require(name):
    """Skips the test or module if "gloo", "ucc" or "mpi" is missing; fails it under CI=true."""
    reason = missing(name)
    if reason is None:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must test the {name} backend, but {reason}", pytrace=False)
    pytest.skip(f"the {name} backend is left out: {reason}", allow_module_level=True)


if __name__ == "__main__":
    reasons = {name: reason for name in ("gloo", "ucc", "mpi") if (reason := missing(name))}
    for name, reason in reasons.items():
        print(f"The tests of the {name} backend cannot run: {reason}.")
    if reasons and os.environ.get("CI") == "true":
        raise SystemExit("CI must test every backend.")
