"""The suite's public face, which gives features to its processes and reports their faults."""

import math
import secrets
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import ClassVar, Self
from unittest import SkipTest

from aiocoll._core.errors import BackendUnavailableError, CollectiveError
from aiocoll._core.validation import check_seconds
from aiocoll._launch.processes.outcome import RankOutcome
from aiocoll._launch.processes.pool import START_SECONDS, Pool
from aiocoll.testing._conformance import rank
from aiocoll.testing._conformance.features import FEATURES, Feature

# After one rank has failed, the others get these seconds to tell their side.
_GRACE = 0.3
_OUTPUT_LINES = 30


class Conformance:
    """Checks that a backend keeps aiocoll's promises, on processes that it reuses.

    Args:
        backend: Its name, as for `aiocoll.join`, but not ``"auto"``.
        device: With ``"cuda"`` the arrays are torch's or CuPy's, and the ranks take the GPUs in
            turn.
        launcher: A command, such as ``"mpirun -n {n}"``, that starts ``{n}`` copies of what follows
            it, on this host.
        timeout: Seconds after which a step counts as a hang.

    Example::

        with Conformance("mine") as suite:
            for feature in Conformance.FEATURES:
                suite.check(feature)
    """

    # These and `_make_pool` are what a run on several hosts replaces.
    _FEATURES: ClassVar[Mapping[str, Feature]] = FEATURES
    _SCHEME: ClassVar[str] = "ipc"

    FEATURES: ClassVar[tuple[str, ...]] = tuple(_FEATURES)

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
        self._device, self._backend = device, backend.strip().lower()
        if self._backend == "auto":
            raise ValueError("name the backend to check: `aiocoll info` lists them")
        words = shlex.split(launcher) if isinstance(launcher, str) else launcher or ()
        self._launcher = list(map(str, words))
        if launcher is not None and not any("{n}" in word for word in self._launcher):
            raise ValueError("the launcher needs {n} for the number of processes: 'mpirun -n {n}'")
        self._timeout = check_seconds(timeout, "timeout")
        self._size = max(max(each.sizes) for each in self._FEATURES.values())
        self._held, self._live = ExitStack(), 0

    def check(self, feature: str) -> None:
        """Run one feature's checks on the backend.

        Args:
            feature: One of `FEATURES`.

        Raises:
            AssertionError: It does not work. The text has what was expected and what came.
            unittest.SkipTest: The backend declares that it cannot have it. pytest takes that for a
                skip.
            BackendUnavailableError: The backend cannot run.
        """
        if (found := self._FEATURES.get(feature)) is None:
            raise ValueError(f"there is no feature {feature!r}. Choose from {', '.join(FEATURES)}")
        try:
            # A launcher may count a killed process against the whole job's exit code.
            if self._live < (self._size if self._launcher else max(found.sizes)):
                self._start()
            if self._survives_killed_ranks or not found.kills:
                return self._check(found)
        except BaseException:
            self.close()  # The next feature gets fresh processes.
            raise
        raise SkipTest(f"{self._backend} declares that it does not survive a killed rank")

    def close(self) -> None:
        """End the processes. A later `check` starts new ones."""
        self._live = 0
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make_pool(self) -> Pool:
        return Pool(launcher=self._launcher, log=self._log)

    def _start(self) -> None:
        self.close()
        self._log = self._held.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._pool = pool = self._make_pool()
        self._held.callback(pool.close, 0)
        token, place = secrets.token_hex(16), f"{self._SCHEME}://{pool.folder}"
        prepare = partial(rank.prepare, self._backend, self._device, place, token)
        try:
            first = pool.run(prepare, self._size, timeout=START_SECONDS)[0]
        except OSError as error:
            raise ValueError(f"cannot start the processes: {error}") from None
        except RuntimeError as error:
            raise BackendUnavailableError(self._with_output(str(error))) from None
        if isinstance(first.value, CollectiveError):
            raise BackendUnavailableError(str(first.value))
        if first.kind != "returned":
            raise BackendUnavailableError(self._with_output(first.describe()))
        self._survives_killed_ranks, self._live = first.value, self._size
        # An engine's first opening may need every process of the job, as MPI's does.
        self._run(None, self._size)

    def _check(self, feature: Feature) -> None:
        for size in feature.sizes:
            self._run(None, size)
            self._run(feature, size)
        self._live -= feature.kills
        if feature.exits:
            if bad := [code for code in self._pool.close(self._timeout) if code != 0]:
                got = f"got {bad[0]}" if bad[0] else f"it still ran after {self._timeout:g} s"
                why = f"a process with an open group: expected code 0, {got}"
                raise AssertionError(self._with_output(why))
            self.close()

    def _run(self, feature: Feature | None, size: int) -> None:
        """With no ``feature``, only open the group, which takes long on a busy machine."""
        # The smaller group has its ranks in another order, and leaves out the one that is killed.
        order = range(size)[:: 1 if size == self._size else -1]
        pids = tuple(self._pool.children[process].pid for process in order)
        call = partial(rank.run, feature.run if feature else None, pids)
        timeout, kills = self._timeout if feature else START_SECONDS, feature and feature.kills
        ended = self._pool.run(call, size, timeout=timeout, grace=math.inf if kills else _GRACE)
        on_purpose = ("died", size - 1) if kills else None
        failed = [it for it in ended if it.kind != "returned" and (it.kind, it.rank) != on_purpose]
        # A rank that was stopped is at fault only if no other is.
        if faults := [it for it in failed if it.kind != "stopped"] or failed:
            lines = (f"rank {order[it.rank]} of {size}, {_fault(it, timeout)}" for it in faults)
            raise AssertionError(self._with_output(*lines))

    def _with_output(self, *lines: str) -> str:
        self._log.seek(0)
        output = self._log.read().decode(errors="replace").strip().splitlines()
        tail = [f"  {line}" for line in output[-_OUTPUT_LINES:]]
        return "\n".join([*lines, *(["their output:", *tail] if tail else [])])


def _fault(outcome: RankOutcome, timeout: float) -> str:
    error, what = outcome.value, outcome.where
    if outcome.kind == "stopped":
        what = f"it hung: no progress in {timeout:g} s"
    elif outcome.kind == "died":
        what = f"its process ended\n{outcome.where}"
    elif isinstance(error, AssertionError | CollectiveError):
        what = f"{type(error).__name__}: {error}".removeprefix("AssertionError: ")
    return f"checking that {outcome.step}:\n  {what.strip()}"
