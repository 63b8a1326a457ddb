"""The suite's public face."""

import shlex
from collections.abc import Sequence
from typing import ClassVar, Self
from unittest import SkipTest

from aiocoll._core.validation import check_seconds
from aiocoll.testing._conformance.features import FEATURES
from aiocoll.testing._conformance.workers import SIZE, WorkerProcesses

_LONGEST_TIMEOUT = 86_400


class Conformance:
    """Checks that a backend keeps aiocoll's promises, on processes that it reuses.

    With ``device="cuda"`` the arrays are torch's or CuPy's, and the ranks take the GPUs in turn.
    ``launcher`` is a command, such as ``"mpirun -n {n}"``, that starts ``{n}`` copies of what
    follows it, on this host. A step that takes over ``timeout`` seconds counts as a hang.
    """

    FEATURES: ClassVar[tuple[str, ...]] = tuple(FEATURES)

    def __init__(
        self,
        backend: str,
        *,
        device: str = "cpu",
        launcher: str | Sequence[str] | None = None,
        timeout: float = 30,
    ) -> None:
        if device not in ("cpu", "cuda"):
            raise ValueError(
                f"device must be 'cpu' or 'cuda', not {device!r}. CUDA_VISIBLE_DEVICES picks GPUs"
            )
        self._device = device
        self._backend = backend.strip().lower()
        if self._backend == "auto":
            raise ValueError("name the backend to check: `aiocoll info` lists them")
        words = shlex.split(launcher) if isinstance(launcher, str) else launcher or ()
        self._launcher = list(map(str, words))
        if launcher is not None and not any("{n}" in word for word in self._launcher):
            raise ValueError("the launcher needs {n} for the number of processes: 'mpirun -n {n}'")
        self._timeout = min(check_seconds(timeout, "timeout"), _LONGEST_TIMEOUT)
        self._workers: WorkerProcesses | None = None

    def check(self, feature: str) -> None:
        """Raise AssertionError, with what was expected and what came, unless the feature works.

        One that the backend declares it cannot have raises `unittest.SkipTest`, which pytest takes
        for a skip. A backend that cannot run raises `aiocoll.BackendUnavailableError`.
        """
        if feature not in FEATURES:
            raise ValueError(f"there is no feature {feature!r}. Choose from {', '.join(FEATURES)}")
        plan = FEATURES[feature]
        # A launcher may count a killed process against the whole job's exit code.
        if self._workers and self._workers.size < (SIZE if self._launcher else max(plan.sizes)):
            self.close()
        sizes = plan.sizes
        if self._workers is None:
            self._workers = WorkerProcesses(
                self._backend, self._device, self._launcher, self._timeout
            )
        if self._workers.fresh:
            # An engine's first opening may need every process of the job, as MPI's does.
            sizes = sizes if SIZE in sizes else (SIZE, *sizes)
        if plan.kills and not self._workers.survives_killed_ranks:
            raise SkipTest(f"{self._backend} declares that it does not survive a killed rank")
        try:
            for size in sizes:
                self._workers.run(feature, size, kills=plan.kills)
            if plan.exits:
                self._workers.finish()
                self.close()
        except BaseException:
            self.close()  # The next feature gets fresh processes.
            raise

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
