"""Differentiable collectives. The backward pass of each is another of them.

All are out of place, and copy their input at the call. The gradients are those of the sum of all
ranks' losses. If any rank's input requires a gradient, every rank's result does, and every rank
must run a backward pass through it. A rank with no result gets a handle for that: a zero, to call
``backward()`` on or to add to a loss. ``torch.autograd.grad`` and ``backward(inputs=...)`` skip an
operation that leads to none of their inputs, and the other ranks then wait for it.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack, overload

import torch
from torch import Tensor

from aiocoll import Future
from aiocoll.lowlevel import Op, derive
from aiocoll.torch._autograd.graph import Present, first
from aiocoll.torch._autograd.tracking import Collective, Options, handle, snapshot

# Their gradients depend on every rank's values, so those are gathered and torch reduces them.
_NONLINEAR: dict[str, Callable[[Tensor, int], Tensor]] = {
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


def allreduce(t: Tensor, op: Op = "sum", **options: Unpack[Options]) -> Future[Tensor]:
    """A future of the reduction of every rank's ``t``, as a new, differentiable tensor.

    The gradients are those of the sum of all ranks' losses. If any rank's input requires one, every
    rank must run a backward pass through its result.

    Args:
        t: A tensor, of the same shape and dtype on every rank. It is copied at the call.
        op: As for `Group.allreduce`. For floats, "prod", "min" and "max" gather the values, which
            takes ``world_size`` times the memory. Ranks that tie for a minimum or maximum share its
            gradient equally.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.

    Example::

        y = await aiocoll.torch.allreduce(x @ shard)
        y.sum().backward()
    """
    with Collective(f"allreduce({_op_name(op)})", options) as call:
        if combine := _nonlinear(t, op):
            return _allgather(call, t, False, lambda every: combine(every[0], 0))
        move = partial(call.group.allreduce, snapshot(t), op)
        return call.start([t], move, lambda g, paired: allreduce(g[0], op, **paired))


def reduce(
    t: Tensor, root: int = 0, *, op: Op = "sum", **options: Unpack[Options]
) -> Future[Tensor]:
    """A differentiable reduction of every rank's ``t``. See `allreduce` for the gradients.

    The root gets a future of a new tensor. The others get one of a handle: a zero, to call
    ``backward()`` on or to add to a loss.

    Args:
        t, op: As for `allreduce`.
        root: The rank that gets the result.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.
    """
    with Collective(f"reduce({_op_name(op)})", options) as call:
        here = call.group.rank == root
        if combine := _nonlinear(t, op):
            return _gather(call, t, root, False, (lambda r: combine(r[0], 0)) if here else first)
        move, blank = partial(call.group.reduce, snapshot(t), root, op=op), _blank(t)

        def backward(g: Sequence[Tensor], paired: Options) -> Future[Tensor]:
            return broadcast(_share(call, g[0], op) if here else blank(g[0]), root, **paired)

        return call.start([t], move, backward, lambda total: [total if here else handle(total)])


def broadcast(t: Tensor, root: int = 0, **options: Unpack[Options]) -> Future[Tensor]:
    """A future of a differentiable copy of the root's ``t``. See `allreduce` for the gradients.

    Args:
        t: A tensor. Off the root it gives only the shape, dtype and device.
        root: The rank that has the values.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.
    """
    with Collective("broadcast", options) as call:
        move, blank = partial(call.group.broadcast, snapshot(t), root), _blank(t)

        def backward(g: Sequence[Tensor], paired: Options) -> Future[Tensor]:
            total = reduce(g[0], root, **paired)
            return total if call.group.rank == root else _then(total, blank)

        return call.start([t], move, backward)


def allgather(t: Tensor, *, concat: bool = False, **options: Unpack[Options]) -> Future[Tensor]:
    """A future of every rank's ``t``, in one differentiable tensor. Gradients: see `allreduce`.

    Args:
        t: A tensor, of the same shape and dtype on every rank.
        concat: Join the tensors on dimension 0, instead of stacking them.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.
    """
    with Collective("allgather", options) as call:
        return _allgather(call, t, concat, first)


def gather(
    t: Tensor, root: int = 0, *, concat: bool = False, **options: Unpack[Options]
) -> Future[Tensor]:
    """Give the root every rank's ``t``, differentiably. See `allreduce` for the gradients.

    The root gets a future of what `allgather` gives. The others get one of a handle: a zero, to
    call ``backward()`` on or to add to a loss.

    Args:
        t, concat: As for `allgather`.
        root: The rank that gets them.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.
    """
    with Collective("gather", options) as call:
        return _gather(call, t, root, concat, first)


def scatter(
    t: Tensor | Sequence[Tensor] | None = None, root: int = 0, **options: Unpack[Options]
) -> Future[Tensor]:
    """A future of this rank's differentiable part of the root's ``t``. Gradients: see `allreduce`.

    Args:
        t: On the root, a tensor whose dimension 0 divides among the ranks, or a list with one for
            each. Elsewhere it may be None. For second derivatives give any tensor there: its
            gradient is zero, and carries this rank's part in the next backward pass.
        root: The rank that has it.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.
    """
    with Collective("scatter", options) as call:
        n, here = call.group.world_size, call.group.rank == root
        whole = not isinstance(t, list | tuple)
        given: list[Any] = [t] if whole else list(t)  # type: ignore[arg-type]
        data = None if not here else snapshot(t) if whole else [snapshot(each) for each in given]
        inputs = [each for each in given if isinstance(each, Tensor)]
        blanks = [_blank(each) for each in inputs]

        def backward(g: Sequence[Tensor], paired: Options) -> Future[Any]:
            # The shares may differ in shape, which gather does not allow.
            parts = [g[0] if to == root else g[0].new_empty(0) for to in range(n)]
            back = alltoall(parts, **paired)
            if not here:
                return _then(back, lambda got: [blank(got[0]) for blank in blanks])
            return _then(back, torch.cat) if whole else back

        return call.start(inputs, partial(call.group.scatter, data, root), backward)


def reduce_scatter(t: Tensor, op: Op = "sum", **options: Unpack[Options]) -> Future[Tensor]:
    """A future of this rank's share of dimension 0 of what `allreduce` gives, also differentiable.

    Args:
        t: A tensor whose dimension 0 divides among the ranks.
        op: As for `allreduce`.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.
    """
    with Collective(f"reduce_scatter({_op_name(op)})", options) as call:
        if combine := _nonlinear(t, op):
            rows = call.group.world_size, -1
            return _alltoall_even(call, t, lambda r: combine(torch.unflatten(r[0], 0, rows), 0))

        def backward(g: Sequence[Tensor], paired: Options) -> Future[Tensor]:
            return allgather(_share(call, g[0], op), concat=True, **paired)

        return call.start([t], partial(call.group.reduce_scatter, snapshot(t), op), backward)


@overload
def alltoall(
    t: Tensor, splits: Sequence[int] | None = None, **options: Unpack[Options]
) -> Future[Tensor]: ...


@overload
def alltoall(t: Sequence[Tensor], **options: Unpack[Options]) -> Future[list[Tensor]]: ...


def alltoall(
    t: Any, splits: Sequence[int] | None = None, **options: Unpack[Options]
) -> Future[Any]:
    """Send part i of ``t`` to rank i, differentiably. See `allreduce` for the gradients.

    The future gives the parts that came here, in rank order. No rank need know their sizes.

    Args:
        t: A list with a tensor of any shape for each rank, which gives a list. Or a tensor, which
            is split on dimension 0 and gives a tensor.
        splits: For a tensor, how many rows go to each rank. By default equally many.
        group: By default, ``aiocoll.get_group()``.
        key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
        timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
            times out.
    """
    with Collective("alltoall", options) as call:
        whole = not isinstance(t, list | tuple)
        if whole and splits is None:
            return _alltoall_even(call, t, first)
        if whole:
            parts = _split(snapshot(t), splits, call.group.world_size)
        elif splits is None:
            parts = [snapshot(each, f"t[{i}]") for i, each in enumerate(t)]
        else:
            raise ValueError("splits is for a single tensor, and t is a list. Leave it out")
        joined: Present = torch.cat if whole else list

        def backward(g: Sequence[Tensor], paired: Options) -> Future[Any]:
            return _then(alltoall(list(g), **paired), joined)

        move = partial(call.group.alltoall, parts)
        return call.start([t] if whole else t, move, backward, list, joined)


def _allgather(call: Collective, t: Tensor, concat: bool, present: Present) -> Future[Tensor]:
    move, shape = partial(call.group.allgather, snapshot(t), concat=concat), t.shape

    def backward(g: Sequence[Tensor], paired: Options) -> Future[Tensor]:
        stacked = g[0].reshape(call.group.world_size, *shape)
        return _then(reduce_scatter(stacked, **paired), lambda own: own.reshape(shape))

    return call.start([t], move, backward, present=present)


def _gather(call: Collective, t: Tensor, root: int, concat: bool, present: Present) -> Future[Any]:
    data, shape, here = snapshot(t), t.shape, call.group.rank == root

    def backward(g: Sequence[Tensor], paired: Options) -> Future[Tensor]:
        stacked = g[0].reshape(call.group.world_size, *shape) if here else g[0]
        return _then(scatter(stacked, root, **paired), lambda own: own.reshape(shape))

    move = partial(call.group.gather, data, root, concat=concat)
    return call.start([t], move, backward, lambda every: [every if here else handle(data)], present)


def _alltoall_even(call: Collective, t: Tensor, present: Present) -> Future[Tensor]:
    move = partial(call.group.alltoall, snapshot(t))
    return call.start([t], move, lambda g, paired: alltoall(g[0], **paired), present=present)


def _split(data: Tensor, splits: Any, n: int) -> list[Tensor]:
    rows = [operator.index(each) for each in splits]
    if not data.ndim or len(rows) != n or min(rows) < 0 or sum(rows) != len(data):
        raise ValueError(
            f"splits={rows} does not divide t, of shape {list(data.shape)}. Give a count of rows "
            f"for each of the {n} ranks, adding up to dimension 0"
        )
    return list(torch.split(data, rows))


def _op_name(op: object) -> str:
    return str(op).strip().lower()


def _nonlinear(t: object, op: object) -> Callable[[Tensor, int], Tensor] | None:
    floats = isinstance(t, Tensor) and t.is_floating_point()
    return _NONLINEAR.get(_op_name(op)) if floats else None


def _share(call: Collective, gradient: Tensor, op: object) -> Tensor:
    return gradient / call.group.world_size if _op_name(op) == "avg" else gradient


def _blank(t: Tensor) -> Callable[[Tensor], Tensor]:
    """Makes zeros like ``t`` that keep a tensor's history, for a second backward pass to follow."""
    shape, dtype = t.shape, t.dtype
    return lambda source: source.reshape(-1)[:0].sum().real.to(dtype).expand(shape)


def _then(future: Future[Any], step: Callable[[Any], Any]) -> Future[Any]:
    return derive([future], lambda results: step(results[0]))


def _spell_out_options(*functions: Any) -> None:
    """Have ``help()`` and `inspect.signature` show the keywords in place of ``**options``."""
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in Options.__annotations__.items()
    ]
    for function in functions:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        function.__signature__ = signature.replace(parameters=own + keywords)


_spell_out_options(
    allreduce, reduce, broadcast, allgather, gather, scatter, reduce_scatter, alltoall
)
