"""Runs functions on a group of Ray workers."""

import concurrent.futures
import math
import numbers
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import anyio
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from aiocoll.lowlevel import check_integer, check_timeout, interrupt_safe_lock

from ._actors import check_join, form
from ._placing import check_room, place
from ._waiting import Deadline, in_thread, results
from ._worker import Worker

Function = Callable[..., Any]
Keywords = Mapping[str, Any] | None


class RayExecutor:
    """Ray actors that are the ranks of one group, and run the functions that they are given.

    Use it as an async or plain context manager, or call `start` and `shutdown`.

    Args:
        num_workers: How many ranks.
        cpus_per_worker, gpus_per_worker: What each reserves. One of them must be above zero.
        placement_group: Where to put the workers. By default it makes its own, packed.
        wait_for_nodes: Whether to wait for a cluster that is too small to grow. Otherwise that is
            an error at once.
        start_timeout: Seconds for the workers to be placed, start and join.
        name: The group's name, by which a function finds it with `aiocoll.get_group`.
        join_options: For `aiocoll.join` on each worker, apart from ``rank``, ``world_size``,
            ``address``, ``token`` and ``join_timeout``.

    Example::

        with RayExecutor(4) as executor:
            totals = executor.execute(lambda: aiocoll.get_group().allreduce(1).wait())
    """

    def __init__(
        self,
        num_workers: int,
        *,
        cpus_per_worker: float = 1,
        gpus_per_worker: float = 0,
        placement_group: PlacementGroup | None = None,
        wait_for_nodes: bool = False,
        start_timeout: float = 300,
        name: str = "default",
        **join_options: Any,
    ) -> None:
        self._count = check_integer(num_workers, "num_workers", 1)
        amounts = {
            "CPU": _check_amount(cpus_per_worker, "cpus_per_worker"),
            "GPU": _check_amount(gpus_per_worker, "gpus_per_worker"),
        }
        self._needs = {kind: amount for kind, amount in amounts.items() if amount}
        if not self._needs:
            raise ValueError("cpus_per_worker or gpus_per_worker must be above zero")
        if not isinstance(placement_group, PlacementGroup | None):
            raise TypeError(
                "placement_group must come from ray.util.placement_group(),"
                f" not be a {type(placement_group).__name__}"
            )
        check_join(name, join_options)
        self._start_timeout = check_timeout(start_timeout, "start_timeout")
        self._given_group = placement_group
        self._wait_for_nodes = wait_for_nodes
        self._name = name
        self._join_options = join_options
        self._workers: list[Any] = []
        self._held = ExitStack()
        self._starts: set[Deadline] = set()
        self._changing = interrupt_safe_lock()
        # Calls from two threads must reach every worker in the same order.
        self._submitting = interrupt_safe_lock()

    def start(self) -> None:
        """Start the workers and join them. If that fails, nothing is left on the cluster.

        Raises:
            RuntimeError: Ray is not initialised, or this executor is running already.
            RendezvousError: The group did not form within ``start_timeout``.
            WorkerError: A worker died, or failed to join.
        """
        self._start(Deadline(self._start_timeout))

    def run_remote(
        self, fn: Function, args: Iterable[Any] = (), kwargs: Keywords = None
    ) -> "list[ray.ObjectRef[Any]]":
        """Start ``fn(*args, **kwargs)`` on every worker. Return an object ref for each rank.

        Args:
            fn: A plain or async function.
            args, kwargs: Its arguments, the same on every rank.

        Raises:
            TypeError: The function or an argument cannot be pickled.
            RuntimeError: This executor is not running.
        """
        return self._submit(self._workers, fn, args, kwargs)

    def _submit(
        self, workers: list[Any], fn: Function, args: Iterable[Any], kwargs: Keywords
    ) -> list[Any]:
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {type(fn).__name__}")
        if not workers:
            raise RuntimeError(
                "this executor is not running: it was not started, was shut down, or a function"
                " failed on it. Call start(), or use it in a with block"
            )
        call = (fn, tuple(args), dict(kwargs or {}))
        try:
            stored = ray.put(call)
        except (ray.exceptions.RayError, ConnectionError):
            raise
        except Exception as error:
            raise TypeError(
                f"{getattr(fn, '__name__', fn)} or its arguments cannot be pickled for the"
                f" workers. Make locks, files and the like inside the function: {error}"
            ) from error
        with self._submitting:
            return [worker.run.remote([stored]) for worker in workers]

    def execute(self, fn: Function, args: Iterable[Any] = (), kwargs: Keywords = None) -> list[Any]:
        """Run ``fn(*args, **kwargs)`` on every worker, and list the results in rank order.

        Args:
            fn: A plain or async function.
            args, kwargs: Its arguments, the same on every rank.

        Raises:
            WorkerError: A worker died, or the function raised. The executor has been shut down.
            TypeError, RuntimeError: As for `run_remote`.
        """
        return self._execute(fn, args, kwargs, Deadline())

    def shutdown(self) -> None:
        """End the workers, whatever they are doing, and free their resources."""
        for start in self._starts.copy():
            start.cancelled = True
        with self._changing:
            self._workers = []
            self._held.close()

    async def start_async(self) -> None:
        """`start`, with the event loop left free."""
        was_running = bool(self._workers)
        try:
            await in_thread(self._start, self._start_timeout)
        except anyio.get_cancelled_exc_class():
            if not was_running:  # It may have succeeded just too late.
                await self.shutdown_async()
            raise

    async def execute_async(
        self, fn: Function, args: Iterable[Any] = (), kwargs: Keywords = None
    ) -> list[Any]:
        """`execute`, with the event loop left free. Cancelling it shuts the executor down.

        Args:
            fn, args, kwargs: As for `execute`.
        """
        return await in_thread(lambda deadline: self._execute(fn, args, kwargs, deadline))

    async def shutdown_async(self) -> None:
        """`shutdown`, with the event loop left free."""
        await in_thread(lambda _: self.shutdown())

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        await self.start_async()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown_async()

    def _start(self, deadline: Deadline) -> None:
        if not ray.is_initialized():
            raise RuntimeError("this process is not connected to Ray. Call ray.init() first")
        self._starts.add(deadline)
        try:
            self._launch(deadline)
        except concurrent.futures.CancelledError:
            raise RuntimeError("this executor was shut down while it was starting") from None
        finally:
            self._starts.discard(deadline)

    def _launch(self, deadline: Deadline) -> None:
        with self._changing, ExitStack() as held:
            if self._workers:
                raise RuntimeError("this executor is already running. Call shutdown() first")
            group = self._reserve(held)
            stem = f"aiocoll executor {secrets.token_hex(6)}"
            actor_class: Any = ray.remote(Worker)
            workers = []
            places = place(self._count, self._needs, group, deadline)
            for rank, (bundle, local) in enumerate(places):
                worker = actor_class.options(
                    name=f"{stem}, rank {rank}",  # Ray quotes it when the actor dies.
                    num_cpus=self._needs.get("CPU", 0),
                    num_gpus=self._needs.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                ).remote(self._name, rank, local, self._count)
                held.callback(_if_connected, ray.kill, worker)
                workers.append(worker)
            form(workers, self._name, self._join_options, deadline)
            self._workers, self._held = workers, held.pop_all()

    def _reserve(self, held: ExitStack) -> PlacementGroup:
        if (given := self._given_group) is not None:
            check_room(self._count, self._needs, given.bundle_specs, "the placement group")
            return given
        if not self._wait_for_nodes:
            known = ray.nodes()  # type: ignore[no-untyped-call]
            nodes = [node["Resources"] for node in known if node["Alive"]]
            advice = ". If it autoscales, pass wait_for_nodes=True"
            check_room(self._count, self._needs, nodes, "the Ray cluster", advice)
        group: PlacementGroup = ray.util.placement_group([self._needs] * self._count, "PACK")
        held.callback(_if_connected, ray.util.remove_placement_group, group)
        return group

    def _execute(
        self, fn: Function, args: Iterable[Any], kwargs: Keywords, deadline: Deadline
    ) -> list[Any]:
        workers = self._workers
        refs = self._submit(workers, fn, args, kwargs)
        try:
            return results(refs, self._name, deadline)
        except BaseException:
            self._end(workers)  # Some ranks may still be in the function, and for ever.
            raise

    def _end(self, workers: list[Any]) -> None:
        """Shut down, unless other workers have taken the place of these."""
        if self._workers is workers:  # Or this would wait for a new start to finish.
            with self._changing:
                if self._workers is workers:
                    self._workers = []
                    self._held.close()


def _check_amount(amount: object, what: str) -> float:
    if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
        raise ValueError(f"{what} must be a number from 0 up, not {amount!r}")
    return float(amount)


def _if_connected(release: Callable[[Any], object], held: object) -> None:
    # Ray frees a job's actors when it disconnects, and a call after that would start a cluster.
    if ray.is_initialized():
        release(held)
