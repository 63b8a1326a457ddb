"""The optimizer for data-parallel training."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch

import aiocoll
from aiocoll.lowlevel import check_integer
from aiocoll.torch._optimizer.averaging import Averager
from aiocoll.torch._optimizer.background import Background
from aiocoll.torch._optimizer.buckets import Layout
from aiocoll.torch._optimizer.coordinator import Stateful, coordinator_of
from aiocoll.torch._optimizer.manifests import NamedTensors, by_name
from aiocoll.torch._optimizer.stepping import Stepper

T = TypeVar("T")


class DistributedOptimizer(torch.optim.Optimizer):
    """A wrapper that makes ``optimizer`` step with the gradients' average over the ranks.

    Gradients are averaged in place, in buckets of about ``bucket_bytes`` that start during the
    backward pass, and ``backward()`` returns once they hold their averages. A gradient that only
    some ranks have counts as zeros on the others; one that no rank has stays None. A backward pass
    or a step that fails leaves the weights as they were, and sets the gradients to None.
    Attributes, methods and the arguments of `step` are the wrapped optimizer's.

    Args:
        optimizer: Any torch optimizer.
        group: By default, ``aiocoll.get_group()``.
        named_parameters: Such as ``model.named_parameters()``. It gives errors their names.
        backward_passes_per_step: The pass of each step from which gradients are averaged. Earlier
            passes add up on each rank and send nothing.
        compression: ``torch.float16`` or ``torch.bfloat16``, the dtype in which float32 and float64
            gradients travel. A bucket that overflows it is sent again uncompressed.
        bucket_bytes: The rough size of a bucket.
        key: Pairs optimizers across ranks. Without it they pair in the order they are made in.

    Example::

        optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
        broadcast_parameters(model).wait()
        loss.backward()
        optimizer.step()
    """

    optimizer: torch.optim.Optimizer
    _stepper: Stepper | None = None
    _background: Background[Any] | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        group: aiocoll.Group | None = None,
        *,
        named_parameters: NamedTensors | None = None,
        backward_passes_per_step: int = 1,
        compression: torch.dtype | None = None,
        bucket_bytes: int = 4 * 2**20,
        key: str | int | None = None,
    ) -> None:
        # Optimizer.__init__ is left out: all of its state is the wrapped optimizer's.
        if isinstance(optimizer, DistributedOptimizer):
            raise TypeError("optimizer is a DistributedOptimizer already. Wrap it only once")
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}")
        if compression not in (None, torch.float16, torch.bfloat16):
            raise ValueError(
                f"compression must be None, torch.float16 or torch.bfloat16, not {compression!r}"
            )
        passes = check_integer(backward_passes_per_step, "backward_passes_per_step", 1)
        bucket_bytes = check_integer(bucket_bytes, "bucket_bytes", 1)
        named = by_name(named_parameters or (), "named_parameters")
        names = {p: name for name, p in reversed(named.items())}  # A tied one keeps its first.
        coordinator = coordinator_of(aiocoll.get_group() if group is None else group)
        layout = Layout([], names, bucket_bytes, compression)
        averager = Averager(optimizer, layout, passes)
        self._stepper = Stepper(averager, coordinator, key)
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        value = getattr(self.optimizer, name)
        if not (inspect.ismethod(value) and value.__self__ is self.optimizer):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            if self._stepper is not None:  # It may read the gradients, as SAM's first_step does.
                self._stepper.average_leftovers()
                self._stepper.averager.calls += 1
            return value(*args, **kwargs)

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if self._owns(name):
            super().__setattr__(name, value)
            return
        setattr(self.optimizer, name, value)
        if name == "param_groups" and self._stepper is not None:
            self._stepper.averager.refresh()

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            super().__delattr__(name)
        else:
            delattr(self.optimizer, name)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled. Save its state_dict()")

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.optimizer!r})"

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """What GradScaler asks before it looks for overflows, which all ranks must find alike."""
        self._ready().average_leftovers()
        # The older protocol goes by the signature of `step`, which here does not show it.
        return getattr(self.optimizer, "_step_supports_amp_scaling", False) and (
            "grad_scaler" not in inspect.signature(self.optimizer.step).parameters
        )

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Update the weights, with the wrapped optimizer's arguments. Every rank calls it.

        Gradients that were assigned or changed since the backward pass are averaged first. A
        closure's gradients and loss are averaged each time that it runs.

        Args:
            args, kwargs: For the wrapped optimizer's ``step``, such as a closure.

        Raises:
            CollectiveError: The ranks disagree, or one is lost. The weights are as they were.
        """
        return self._ready().step(args, kwargs)

    def step_async(self, *args: Any, **kwargs: Any) -> aiocoll.Future[Any]:
        """Start `step` on another thread. Leave the model alone until the future is done.

        Args:
            args, kwargs: As for `step`.
        """
        self._ready().start_step(args, kwargs)
        return self._start(lambda: self.step(*args, **kwargs))

    def synchronize(self) -> None:
        """Average whatever is not yet averaged, once every rank has run its backward passes.

        What every rank then changes alike in place, as by clipping, is not sent again.
        """
        self._ready().start_synchronize()()

    def synchronize_async(self) -> aiocoll.Future[None]:
        """Start `synchronize` on another thread, and return a future."""
        return self._start(self._ready().start_synchronize())

    @contextmanager
    def join(self, *stateful: Stateful) -> Iterator[None]:
        """A block in which the ranks may have different numbers of batches. Every rank enters it.

        A rank that reaches the end contributes zeros until all have. Each then gets the weights and
        the optimizer state of a rank that took every step.

        Args:
            stateful: What else to copy from that rank: anything with ``state_dict`` and
                ``load_state_dict``, such as a scheduler, a GradScaler, or a model with buffers.
        """
        for each in stateful:
            if not isinstance(each, Stateful):
                raise TypeError(f"join() takes objects with a state_dict, not {each!r}")
        stepper = self._ready()  # Its coordinator changes with set_group.
        stepper.averager.joins += 1
        stepper.coordinator.begin_join()
        try:
            yield
            self._ready()
        except BaseException:
            stepper.coordinator.give_up()
            raise
        finally:
            stepper.averager.joins -= 1
            stepper.coordinator.joins -= 1
        stepper.coordinator.finish_join(stateful)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients, and count the step's backward passes from zero again.

        Args:
            args, kwargs: For the wrapped optimizer's ``zero_grad``, such as ``set_to_none``.
        """
        stepper = self._ready()
        stepper.coordinator.drop_unfinished_pass()
        stepper.averager.reset()
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, *args: Any, **kwargs: Any) -> None:
        """Add parameters, whose gradients are then averaged too. Every rank adds the same.

        Args:
            args, kwargs: For the wrapped optimizer's ``add_param_group``.
        """
        averager = self._ready().averager
        self.optimizer.add_param_group(*args, **kwargs)
        averager.refresh()

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The wrapped optimizer's state. No other rank takes part.

        Args:
            args, kwargs: For its ``state_dict``.
        """
        return self.optimizer.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load the wrapped optimizer's state. No other rank takes part.

        Args:
            args, kwargs: For its ``load_state_dict``.
        """
        self.optimizer.load_state_dict(*args, **kwargs)

    def set_group(self, group: aiocoll.Group) -> None:
        """Go on in another group, as after ``shrink`` or ``grow``. Gradients are set to None.

        A failure may leave some ranks a step ahead, so broadcast the weights and the state next.

        Args:
            group: The new group.
        """
        self._ready().move(coordinator_of(group))

    def remove_hooks(self) -> None:
        """Stop averaging, for good. The wrapped ``optimizer`` can then be used alone."""
        if self._stepper is not None:
            self._ready().close()
            self._stepper = None

    def _owns(self, name: str) -> bool:
        """A patch of a method stays here: LR schedulers replace ``step`` with one that calls it."""
        return name == "optimizer" or "optimizer" not in vars(self) or hasattr(type(self), name)

    def _ready(self) -> Stepper:
        if self._stepper is None:
            raise RuntimeError("remove_hooks() has ended this optimizer. Use its .optimizer")
        if self._background is not None and self._background.runs_elsewhere():
            raise RuntimeError("step_async() or synchronize_async() is under way. Await it first")
        return self._stepper

    def _start(self, work: Callable[[], T]) -> aiocoll.Future[T]:
        self._background = None
        background = self._background = Background(work)
        return background
