"""Makes every way of stepping an optimizer wait for the averages."""

import numbers
import weakref
from collections.abc import Callable
from typing import Any

import torch

from aiocoll.torch._optimizer.averaging import Averager, Hooks
from aiocoll.torch._optimizer.coordinator import Coordinator
from aiocoll.torch._optimizer.rounds import STEP, SYNCHRONIZE

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKS = "_optimizer_step_pre_hooks"


class Stepper:
    """One optimizer's steps. Each follows a round, also one made on the wrapped optimizer."""

    def __init__(self, averager: Averager, coordinator: Coordinator, key: str | int | None) -> None:
        self.averager, self.coordinator, self._key = averager, coordinator, key
        coordinator.add(averager, key)
        self._stepping = False
        self._started: Callable[[], object] | None = None
        self._hooks = Hooks()
        # An optimizer such as SAM steps through another that it holds.
        for each in (averager.optimizer, *vars(averager.optimizer).values()):
            # One that skips Optimizer.__init__ has no hooks.
            if isinstance(each, torch.optim.Optimizer) and _HOOKS in vars(each):
                self._hook(each)

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._prepare(args, kwargs)
        self._stepping = True
        try:
            result = self.averager.optimizer.step(*args, **kwargs)
            self.averager.mark_averages()
            return result
        finally:
            self._stepping = False
            self.averager.reset()

    def start_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Start the next step's round now, to fix its place among this thread's collectives."""
        if _closure(args, kwargs) is None:
            self._started = self.coordinator.meet(STEP, self.averager)

    def start_synchronize(self) -> Callable[[], None]:
        wait = self.coordinator.meet(SYNCHRONIZE, self.averager)

        def finish() -> None:
            wait()
            self.averager.trusted = True

        return finish

    def average_leftovers(self) -> None:
        """Run a round only if this rank has gradients that no backward pass has averaged."""
        if not self._stepping and self.averager.has_unaveraged():
            self.averager.strict = True
            self.coordinator.meet(SYNCHRONIZE, self.averager)()

    def move(self, coordinator: Coordinator) -> None:
        self.averager.fail()
        self.coordinator.remove(self.averager)
        self.coordinator.joins -= self.averager.joins  # Its open blocks end in the new group.
        coordinator.joins += self.averager.joins
        self.coordinator = coordinator
        coordinator.add(self.averager, self._key)

    def close(self) -> None:
        self._hooks = Hooks()
        self.averager.close()
        self.coordinator.remove(self.averager)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        averager = self.averager
        if (closure := _closure(args, kwargs)) is None:
            started, self._started = self._started, None
            (started or self.coordinator.meet(STEP, averager))()
            return args, kwargs

        def averaged(*args: Any, **kwargs: Any) -> Any:
            averager.reset()
            return self._average_loss(closure(*args, **kwargs))

        self.average_leftovers()  # Some optimizers use those before they call the closure.
        if "closure" in kwargs:
            return args, {**kwargs, "closure": averaged}
        return (averaged, *args[1:]), kwargs

    def _average_loss(self, loss: Any) -> Any:
        """A line search branches on the loss, and every rank must take the same branch."""
        averager = self.averager
        sent: torch.Tensor | float | None = None
        if isinstance(loss, torch.Tensor):
            sent = loss.detach().cpu()
        elif isinstance(loss, numbers.Real):
            sent = float(loss)
        losses = self.coordinator.meet(STEP, averager, sent)()
        if sent is None:
            return loss
        mean = sum(each / averager.group.world_size for each in losses)
        return torch.as_tensor(mean, device=loss.device) if torch.is_tensor(loss) else mean

    def _hook(self, optimizer: torch.optim.Optimizer) -> None:
        reference = weakref.ref(self)  # Its owner may drop the wrapper and keep the optimizer.

        def before(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
            if (alive := reference()) is None or alive._stepping:
                return None
            rest, kwargs = alive._prepare(args[1:], kwargs)
            return (args[0], *rest), kwargs

        def after(*_: object) -> None:
            if (alive := reference()) is not None and not alive._stepping:
                alive.averager.mark_averages()
                alive.averager.reset()

        self._hooks.append(optimizer.register_step_pre_hook(before))
        self._hooks.append(optimizer.register_step_post_hook(after))


def _closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    given = kwargs.get("closure", args[0] if args else None)
    return given if callable(given) and not isinstance(given, torch.nn.Module) else None
