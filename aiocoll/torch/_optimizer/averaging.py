"""Averages one optimizer's gradients, in the rounds that a coordinator calls.

A bucket starts as soon as the backward pass has filled it, and the round sends what is left. A
bucket's key holds the layout's digest, so those of different models never meet. Averaging what is
an average already changes nothing, which is why gradients may add up over several rounds.
"""

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from aiocoll import Group
from aiocoll.lowlevel import unscoped
from aiocoll.torch._optimizer.backward import after_this_node
from aiocoll.torch._optimizer.buckets import Layout, Transfer, checksum, fill_buckets, unshared

# What a rank says of each gradient. One that is late came after its bucket had started.
_CHANGED, _PRESENT, _LATE = 1, 2, 4
_MISMATCH = "MismatchError"


class Report(NamedTuple):
    """What one rank says of one optimizer in a status exchange."""

    problem: str | None
    digest: str
    round: int
    started: tuple[int, ...]
    flags: bytes
    averaged: bool
    absent: bool
    checksum: int | None
    """Of the averages, if the rank is about to use them."""
    scaling: tuple[bool, float] | None
    """Whether GradScaler has told a fused step to skip, and what it is to divide by."""
    calls: int
    strict: bool


class Hooks(list[RemovableHandle]):
    """Hooks that are removed when the list is dropped."""

    def __del__(self) -> None:
        for handle in self:
            handle.remove()


class _Mark:
    """A gradient's identity and version, which show whether it has been written since."""

    __slots__ = ("_address", "_tensor", "_version")

    def __init__(self, gradient: Tensor) -> None:
        self._tensor = weakref.ref(gradient)
        self._address, self._version = gradient.data_ptr(), gradient._version

    def is_of(self, gradient: Tensor) -> bool:
        return self._tensor() is gradient and self._address == gradient.data_ptr()

    def written(self, gradient: Tensor) -> bool:
        return self._version != gradient._version


class Averager:
    """The state of one optimizer's gradients on one rank. Its tables go by parameter ``id``."""

    def __init__(self, optimizer: torch.optim.Optimizer, layout: Layout, passes: int) -> None:
        self.optimizer, self.layout, self._passes_per_step = optimizer, layout, passes
        self.in_pass = False
        self.absent = False
        """Whether this rank only receives: its share of every average is zero."""
        self.averaged = False
        """Whether there has been a round since the last step."""
        self.trusted = False
        """Whether the user has called ``synchronize``, and so is likely to write alike."""
        self.calls = 0
        """How many of the optimizer's own methods have run since the last round."""
        self.strict = False
        """Whether the next round is to refuse gradients that were written before their average."""
        self.passes = 0
        self.joins = 0
        """How many of this optimizer's ``join()`` blocks are open."""
        self._filled: defaultdict[int, set[int]] = defaultdict(set)  # By bucket, in this step.
        self._started: dict[int, Transfer] = {}
        self._averages: dict[int, _Mark] = {}
        # What passes that were not averaged have left, with its checksum.
        self._sums: dict[int, tuple[_Mark, int]] = {}
        self._carried: dict[int, Tensor] = {}  # Copies of the averages that a pass has added to.
        self._hooks: dict[int, Hooks] = {}
        self.refresh()

    def enter(
        self, group: Group, key: str, reach: Callable[[Any], None], absence: Callable[[], bool]
    ) -> None:
        """Go on in a group, with its coordinator's ``reach`` and ``expects_absence``."""
        self.group, self.key, self._reach, self._expects_absence = group, key, reach, absence
        self._round = self._mismatches = 0
        self._new_mismatches()

    def refresh(self) -> None:
        """Follow a change in the parameters, unless buckets may be under way."""
        if self.in_pass or self._started:
            return
        parameters = [p for each in self.optimizer.param_groups for p in each["params"]]
        if self.layout.is_of(parameters):
            return
        self.layout = replace(self.layout, parameters=parameters)
        kept = self._hooks
        self._hooks = {n: kept.get(n) or _hook(self, p) for n, p in self.layout.by_id.items()}

    def close(self) -> None:
        self.reset()
        self._hooks.clear()

    # The backward pass.

    def before_accumulating(self, number: int) -> None:
        """Keep a copy of an earlier average, which `_allow_for_absence` may need."""
        if self._expects_absence() and number in self._averages:
            gradient = self.layout.by_id[number].grad
            if gradient is not None and gradient.any():
                self._carried[number] = gradient.detach().clone()
            else:
                self._carried.pop(number, None)

    def after_accumulating(self, number: int) -> None:
        self._reach(self)
        self._averages.pop(number, None)
        index = self.layout.bucket_of.get(number)
        if index is None or self.passes < self._passes_per_step or number in self._filled[index]:
            return
        self._filled[index].add(number)
        if len(self._filled[index]) == len(self.layout.buckets[index]):
            # The user's hooks on this parameter come first, and expect its gradient.
            after_this_node(lambda: self._start_early(index))

    def begin_pass(self) -> None:
        self.refresh()
        # A call of this rank's may have made a round fail on others, whose buckets are still there.
        self._round += self._new_mismatches()
        self.in_pass, self.trusted = True, False
        self.passes += 1

    def end_pass(self) -> bool:
        """Return whether the pass is to be averaged."""
        self.in_pass = False
        due = self.passes >= self._passes_per_step
        if not due:
            self._sums = {n: (_Mark(g), checksum(g)) for n, g in self._gradients().items()}
        return due

    @unscoped()  # Other ranks may start this bucket in their step, outside any pipeline.
    def _start_early(self, index: int) -> None:
        if not self.in_pass or self._carried:
            return
        bucket = self.layout.buckets[index]
        if all(_is_strided(p.grad) for p in bucket):
            self._start(index, bucket)

    # A round.

    def report(self, stepping: bool, joined: bool = False) -> Report:
        self.refresh()
        problem, flags = None, bytearray(len(self.layout.parameters))
        using, checksums = stepping or self.strict, []
        sent = {id(p) for transfer in self._started.values() for p in transfer.parameters}
        for index, parameter in enumerate(self.layout.parameters):
            number, gradient = id(parameter), parameter.grad
            mark = self._averages.get(number)
            if gradient is None:
                flags[index] = 0 if mark is None or joined else _CHANGED
            elif gradient.layout is not torch.strided:
                problem = (
                    f"{self.layout.label(index)} has a sparse gradient, which cannot be "
                    "averaged. Build its layer with sparse=False"
                )
            elif mark is None:
                flags[index] = _CHANGED | _PRESENT | (_LATE if number in sent else 0)
                if using and self._is_changed_sum(number, gradient):
                    problem = (
                        f"the gradient of {self.layout.label(index)} was changed before it "
                        "was averaged. After fewer passes than backward_passes_per_step, call "
                        "synchronize() before you unscale, clip or change gradients"
                    )
            elif joined or self.absent:
                flags[index] = 0 if joined else _CHANGED
            else:
                same = self.averaged and mark.is_of(gradient)
                same = same and ((using and self.trusted) or not mark.written(gradient))
                flags[index] = _PRESENT if same else _CHANGED | _PRESENT
                if same and using:
                    checksums.append(checksum(gradient))
        return Report(
            problem,
            self.layout.digest,
            self._round,
            tuple(sorted(self._started)),
            bytes(flags),
            self.averaged,
            joined or self.absent,
            hash(tuple(checksums)) if checksums else None,
            _scaling(self.optimizer) if stepping else None,
            self.calls,
            self.strict,
        )

    def _is_changed_sum(self, number: int, gradient: Tensor) -> bool:
        mark, before = self._sums.get(number, (None, 0))
        if mark is None or not mark.is_of(gradient):
            return False
        return mark.written(gradient) or checksum(gradient) != before

    def restart(self, number: int) -> bool:
        """Go on as round ``number``. Return whether a bucket had travelled under the old one."""
        travelled = [transfer.take_back() for transfer in self._started.values()]
        self._started.clear()
        self._round = number
        return any(travelled)

    def start_the_rest(self, reports: Sequence[Report]) -> None:
        """Start the buckets that any rank has, and then whatever else is new on any rank."""
        begun = {index for each in reports for index in each.started}
        covered = {id(p) for index in begun for p in self.layout.buckets[index]}
        differ = len({each.checksum for each in reports if not each.absent}) > 1
        new = _PRESENT if differ else _CHANGED | _PRESENT
        left = [
            parameter
            for parameter, flags in zip(self.layout.parameters, self._merge(reports), strict=True)
            if flags & _LATE or (flags & new == new and id(parameter) not in covered)
        ]
        if any(each.absent for each in reports):
            self._allow_for_absence(reports, covered.union(map(id, left)))
        for index in sorted(begun - self._started.keys()):
            self._start(index, self.layout.buckets[index])
        for index, bucket in enumerate(fill_buckets(left, self.layout.bucket_bytes)):
            self._start(len(self.layout.buckets) + index, bucket)

    def finish(self) -> None:
        # In one order on all ranks, since finishing may take another collective.
        for index in sorted(self._started):
            self._started[index].finish()
        self.mark_averages()
        self._round += 1
        self._forget_pass()
        self.averaged = True
        self.passes = max(self.passes, self._passes_per_step)

    def _merge(self, reports: Sequence[Report]) -> bytes:
        """Each gradient's flags, from all ranks."""
        numbers = map(int.from_bytes, {each.flags for each in reports})
        return int.to_bytes(functools.reduce(operator.or_, numbers), len(self.layout.parameters))

    @torch.no_grad()
    def _allow_for_absence(self, reports: Sequence[Report], sending: set[int]) -> None:
        """Absent ranks send zeros, so the others make up for their share of earlier averages."""
        if not (present := sum(not each.absent for each in reports)):
            return
        factor = len(reports) / present
        for number, parameter in self.layout.by_id.items():
            gradient, mark = parameter.grad, self._averages.get(number)
            if gradient is None:
                continue
            if reports[self.group.rank].absent:
                parameter.grad = gradient if mark is None else None
            elif number in sending and mark is not None:
                if self.averaged or (mark.is_of(gradient) and not mark.written(gradient)):
                    gradient.mul_(factor)
            elif number in sending and number in self._carried:
                gradient.add_(self._carried[number], alpha=factor - 1)

    def _start(self, index: int, parameters: list[Tensor]) -> None:
        key = f"aiocoll.torch/optimizer/{self.key}/{self.layout.digest}/{self._round}/{index}"
        self._started[index] = Transfer(self.group, key, parameters, self.layout.compression)

    # Between rounds.

    def has_unaveraged(self) -> bool:
        """Whether a gradient was assigned, written, or left by a pass that was not averaged."""
        self.refresh()
        for number, parameter in self.layout.by_id.items():
            gradient, mark = parameter.grad, self._averages.get(number)
            if gradient is None:
                continue
            if mark is None or not mark.is_of(gradient):
                return True
            if mark.written(gradient) and gradient.any():
                return True
        return False

    def mark_averages(self) -> None:
        """Note that all ranks now have the same gradients."""
        self._averages = {number: _Mark(each) for number, each in self._gradients().items()}

    def copy_averages(self, root: int, key: str) -> None:
        """Take the root's, which the next pass may add to. Gradients yet to be sent are kept."""
        own = [p.grad if id(p) in self._averages else None for p in self.layout.parameters]
        sent = self.group.broadcast_object((self.passes, self.averaged, own), root, key=key)
        self.passes, self.averaged, averages = sent.wait()
        for parameter, average in zip(self.layout.parameters, averages, strict=True):
            unsent = parameter.grad is not None and id(parameter) not in self._averages
            if self.group.rank != root and not unsent:
                parameter.grad = None if average is None else average.to(parameter.device)
                if parameter.grad is not None:
                    self._averages[id(parameter)] = _Mark(parameter.grad)

    def reset(self) -> None:
        """Begin the next step."""
        if self._started:
            self.restart(self._round + (self._new_mismatches() or 1))
        self._forget_pass()
        self.averaged = self.trusted = False
        self.passes = 0

    def fail(self) -> None:
        self.reset()
        self._averages.clear()
        for parameter in self.layout.parameters:
            parameter.grad = None

    def _new_mismatches(self) -> int:
        before, self._mismatches = self._mismatches, self.group.stats().failures.get(_MISMATCH, 0)
        return self._mismatches - before

    def _gradients(self) -> dict[int, Tensor]:
        return {n: g for n, p in self.layout.by_id.items() if _is_strided(g := p.grad)}

    def _forget_pass(self) -> None:
        self.in_pass = self.strict = False
        self.calls = 0
        for table in (self._filled, self._started, self._sums, self._carried):
            table.clear()


def _is_strided(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return gradient is not None and gradient.layout is torch.strided


def _scaling(optimizer: torch.optim.Optimizer) -> tuple[bool, float] | None:
    if (overflowed := getattr(optimizer, "found_inf", None)) is None:
        return None
    return bool(overflowed), float(getattr(optimizer, "grad_scale", None) or 1)


def _hook(averager: Averager, parameter: Tensor) -> Hooks:
    if not (parameter.is_floating_point() or parameter.is_complex()) or parameter.is_inference():
        return Hooks()
    # Weak, so that the model does not keep an optimizer at work that its owner has dropped.
    reference, number = weakref.ref(averager), id(parameter)

    def before(gradient: Tensor | None) -> Tensor | None:
        if (alive := reference()) is not None:
            alive.before_accumulating(number)
        return unshared(gradient)

    def after(_: Tensor) -> None:
        if (alive := reference()) is not None:
            alive.after_accumulating(number)

    # A frozen parameter may thaw at any time, and torch takes hooks only while it is thawed.
    wanted = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        first = parameter.register_hook(before)  # type: ignore[no-untyped-call]
        return Hooks([first, parameter.register_post_accumulate_grad_hook(after)])  # type: ignore[no-untyped-call]
    finally:
        parameter.requires_grad_(wanted)
