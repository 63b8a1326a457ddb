"""A model that is cut into stages, one on each rank."""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from aiocoll import Future, Group, get_group
from aiocoll.lowlevel import ThreadScopes, check_integer, derive, interrupt_safe_lock
from aiocoll.torch._autograd.tracking import BACKWARD_PREFIX, Key
from aiocoll.torch._pipeline.call import PipelineCall
from aiocoll.torch._pipeline.other_backends import ranks_of, watch_other_backends
from aiocoll.torch._pipeline.overlap import OverlapCheck
from aiocoll.torch._pipeline.stage import CallSpec
from aiocoll.torch._pipeline.threads import PassThreads
from aiocoll.torch._pipeline.turns import Turns

Batch = Iterable[Any] | None

_LONGEST_PLAIN_TAG = 160
_ALREADY_DONE = derive([], lambda _: None)
_MOST_KEYS = 2**16

# How many calls each group has had with a name, method and key, by their hash, the latest last.
_counts: weakref.WeakKeyDictionary[Group, OrderedDict[int, int]] = weakref.WeakKeyDictionary()
# The order of the passes in each stage_group, by the pipeline's name.
_turns: weakref.WeakKeyDictionary[Group, dict[str, Turns]] = weakref.WeakKeyDictionary()


class Pipeline:
    """A model that is cut into stages, one on each rank, with rank 0 first.

    Every stage makes each call, which returns a future at once: await it, or ``wait()``. The stage
    runs on a thread of the pipeline's, one pass at a time, under the caller's autocast and on the
    GPU's default stream.

    A stage may communicate, as in tensor parallelism. Its operations pair with those that stages on
    other ranks make in the same call: one of the same ``name``, method and key. While it waits for
    them, passes of other calls run on other threads.

    If a stage raises, every stage gets a `StageError` once the pass that it is in ends, and the
    pipeline stays usable. Cancelling a task ends only its wait; the future's ``withdraw()`` calls
    the work off on every stage, unless this one has done its part.

    Args:
        stage: This rank's part: a module or any callable. One before the last returns a tensor, or
            a tuple of tensors and None, which become the next one's arguments. Shapes and dtypes
            are never declared. They are sent with no copy, so it must not write to them afterwards.
        group: By default, ``aiocoll.get_group()``.
        loss: Called as ``loss(output, target)``. Needed only on the last stage, and only to train.
        schedule: With "1f1b", stage ``s`` of ``n`` holds the activations of at most ``n - s``
            microbatches. With "gpipe" it runs every forward pass before any backward pass, and
            holds them all.
        max_in_flight: A stage receives up to this many microbatches while it computes, and pauses
            once that many of its own outputs wait to be received. The bound is for each call, so
            concurrent calls add up.
        name: Tells apart pipelines that are in use at once in one group.
        stage_group: The ranks that share this stage, if it communicates and keeps a call's state in
            itself. They then run passes in one order, and none overlap. Given a process group, the
            constructor waits for all of its ranks.

    Example::

        pipeline = Pipeline(stages[group.rank], group, loss=cross_entropy)
        losses = await pipeline.train(x.chunk(8), y.chunk(8))
    """

    def __init__(
        self,
        stage: Callable[..., Any],
        group: Group | None = None,
        *,
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        schedule: Literal["1f1b", "gpipe"] = "1f1b",
        max_in_flight: int = 2,
        name: str = "default",
        stage_group: Group | dist.ProcessGroup | None = None,
    ) -> None:
        if not callable(stage):
            raise TypeError(f"stage must be a module or a callable, not {type(stage).__name__}")
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a callable, not {type(loss).__name__}")
        if schedule not in ("1f1b", "gpipe"):
            raise ValueError(f"schedule must be '1f1b' or 'gpipe', not {schedule!r}")
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        if not isinstance(stage_group, Group | dist.ProcessGroup | None):
            raise TypeError(f"stage_group must be a group, not {type(stage_group).__name__}")
        self._stage, self._loss, self._schedule = stage, loss, schedule
        self._depth, self._name = check_integer(max_in_flight, "max_in_flight", 1), name
        self._group = get_group() if group is None else group
        self._worker = ThreadPoolExecutor(1, "aiocoll-pipeline")
        self._lock = interrupt_safe_lock()
        self._threads = PassThreads()
        self._overlap = OverlapCheck(stage)
        if isinstance(stage_group, dist.ProcessGroup):
            stage_group = ranks_of(stage_group)
        self._stage_group = stage_group
        known = [] if stage_group is None else [stage_group]
        self._scopes = {
            method: ThreadScopes(BACKWARD_PREFIX, known) for method in ("train", "forward")
        }
        # For each tag, the end of its latest call. The call holds it while it lasts.
        self._ends: weakref.WeakValueDictionary[str, Future[None]] = weakref.WeakValueDictionary()

    def train(
        self,
        inputs: Batch = None,
        targets: Batch = None,
        *,
        key: Key | None = None,
        timeout: float | None = None,
    ) -> Future[list[torch.Tensor] | None]:
        """Add the gradient of the sum of the microbatches' losses to each parameter's ``grad``.

        Args:
            inputs, key, timeout: As for `forward`.
            targets: An item for each microbatch. Only the last stage reads it.

        Returns:
            A future of the losses, in order, on the last stage, and of None elsewhere.

        Raises:
            StageError, CollectiveError: As for `forward`. The gradients are partial: zero them.
        """
        return self._start(self._schedule, inputs, targets, key, timeout)

    def forward(
        self, inputs: Batch = None, *, key: Key | None = None, timeout: float | None = None
    ) -> Future[list[Any] | None]:
        """Run microbatches through the stages, with no gradients.

        Args:
            inputs: Only the first stage reads it, an item at a time. Each is its argument, or a
                tuple or list of them.
            key: Calls with the same key, or none, pair and run in order. Calls with different keys
                may start in any order, and overlap.
            timeout: Seconds after which the call ends, whatever the stage is doing. None takes the
                group's ``op_timeout``.

        Returns:
            A future of the outputs, in order, on the last stage, and of None elsewhere.

        Raises:
            StageError: From the future, if a stage raised.
            CollectiveError: From the future, if a rank is lost, or it is withdrawn or times out.
        """
        return self._start(None, inputs, None, key, timeout)

    def _start(
        self,
        schedule: str | None,
        inputs: Batch,
        targets: Batch,
        key: Key | None,
        timeout: float | None,
    ) -> Future[Any]:
        tag, method = _tag(self._name, key), "train" if schedule else "forward"
        label = f"{method} of pipeline {self._name!r}"
        if key is not None:
            label += f" with key {key!r}"
        label += f" in group {self._group.name!r}"
        watch_other_backends()
        with self._lock:
            # The stage's ranks may outlast this pipeline's group, and a name must stay new to them.
            ranks = self._stage_group
            counts = _counts.setdefault(ranks or self._group, OrderedDict())
            kind = hash((tag, method))
            number = counts.get(kind, 0)
            scope = self._scopes[method].open(f"{tag}/{method} {number}")
            guard: Any = self._overlap.entered
            if ranks is not None:
                turns = _turns.setdefault(ranks, {}).setdefault(self._name, Turns("turn of a pass"))
                guard = partial(turns.taken, ranks, scope)
            spec = CallSpec(
                self._stage, self._loss, schedule, self._depth, inputs, targets, scope, guard
            )
            call = PipelineCall(self._group, spec, tag, label, self._worker, self._threads)
            outcome = call.begin(self._ends.get(tag, _ALREADY_DONE), timeout)
            self._ends[tag] = call.ended
            counts[kind] = number + 1
            counts.move_to_end(kind)
            if len(counts) > _MOST_KEYS:
                counts.popitem(last=False)
        return outcome


def _tag(name: str, key: object) -> str:
    if isinstance(key, bool) or not isinstance(key, str | int | None):
        raise TypeError(f"key must be a str or an int, not {type(key).__name__}")
    both = f"{name!a}/{key!a}"
    if len(both) > _LONGEST_PLAIN_TAG:
        both = hashlib.sha256(both.encode()).hexdigest()
    return f"aiocoll.torch/pipeline/{both}"
