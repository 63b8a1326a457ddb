"""Differentiable collectives. The backward pass of each is another of them.

All are out of place, and copy their input at the call. The gradients are those of the sum of all
ranks' losses. If any rank's input requires a gradient, every rank's result does, and every rank
must run a backward pass through it. A rank with no result gets a handle for that: a zero, to call
``backward()`` on or to add to a loss. ``torch.autograd.grad`` and ``backward(inputs=...)`` skip an
operation that leads to none of their inputs, and the other ranks then wait for it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from aiocoll import Future, Group, ReduceOp, get_group
from aiocoll.lowlevel import derive
from aiocoll.torch._autograd.tracking import Key, Plan, collective, handle, snapshot

# Their gradients depend on every rank's values, so those are gathered and torch reduces them.
_NONLINEAR: dict[str, Callable[[Tensor, int], Tensor]] = {
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


def allreduce(
    t: Tensor,
    op: ReduceOp | str = "sum",
    *,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]:
    """The reduction of every rank's ``t``.

    For floats, ``prod``, ``min`` and ``max`` gather the values, which takes ``world_size`` times
    the memory. Ranks that tie for a minimum or maximum share its gradient equally.
    """
    ranks, how = group or get_group(), _op_name(op)

    def plan() -> Plan:
        if combine := _nonlinear(t, how):
            return _then(_allgather(t, False, ranks, key, timeout), lambda every: combine(every, 0))
        data = snapshot(t)
        return Plan(
            [t],
            lambda: ranks.allreduce(data, op, key=key, timeout=timeout),
            lambda g, key: allreduce(g[0], op, group=ranks, key=key, timeout=timeout),
        )

    return collective(f"allreduce({how})", plan, ranks, key, timeout)


def reduce(
    t: Tensor,
    root: int = 0,
    *,
    op: ReduceOp | str = "sum",
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]:
    """As `allreduce` on the root. Elsewhere a handle: a zero to call ``backward()`` on."""
    ranks, how = group or get_group(), _op_name(op)

    def plan() -> Plan:
        here = ranks.rank == root
        if combine := _nonlinear(t, how):
            gathered = _gather(t, root, False, ranks, key, timeout)
            return _then(gathered, lambda every: combine(every, 0)) if here else gathered
        data, blank = snapshot(t), _blank(t)

        def backward(g: Sequence[Tensor], key: str) -> Future[Tensor]:
            share = _share(g[0], how, ranks) if here else blank(g[0])
            return broadcast(share, root, group=ranks, key=key, timeout=timeout)

        return Plan(
            [t],
            lambda: ranks.reduce(data, root, op=op, key=key, timeout=timeout),
            backward,
            lambda total: [total if here else handle(total)],
        )

    return collective(f"reduce({how})", plan, ranks, key, timeout)


def broadcast(
    t: Tensor,
    root: int = 0,
    *,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]:
    """A copy of the root's ``t``. Elsewhere ``t`` gives only the shape, dtype and device."""
    ranks = group or get_group()

    def plan() -> Plan:
        data, blank = snapshot(t), _blank(t)

        def backward(g: Sequence[Tensor], key: str) -> Future[Tensor]:
            total = reduce(g[0], root, group=ranks, key=key, timeout=timeout)
            return total if ranks.rank == root else derive([total], lambda got: blank(got[0]))

        return Plan([t], lambda: ranks.broadcast(data, root, key=key, timeout=timeout), backward)

    return collective("broadcast", plan, ranks, key, timeout)


def allgather(
    t: Tensor,
    *,
    concat: bool = False,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]:
    """Every rank's ``t``, stacked, or with ``concat`` joined on dimension 0."""
    ranks = group or get_group()
    return collective(
        "allgather", lambda: _allgather(t, concat, ranks, key, timeout), ranks, key, timeout
    )


def gather(
    t: Tensor,
    root: int = 0,
    *,
    concat: bool = False,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]:
    """As `allgather` on the root. Elsewhere a handle: a zero to call ``backward()`` on."""
    ranks = group or get_group()
    return collective(
        "gather", lambda: _gather(t, root, concat, ranks, key, timeout), ranks, key, timeout
    )


def scatter(
    t: Tensor | Sequence[Tensor] | None = None,
    root: int = 0,
    *,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]:
    """This rank's share of dimension 0 of the root's tensor, or its item of the root's list.

    Off the root ``t`` may be None. For second derivatives give any tensor there: its gradient is
    zero, and carries this rank's part in the next backward pass.
    """
    ranks = group or get_group()

    def plan() -> Plan:
        here, whole = ranks.rank == root, not isinstance(t, list | tuple)
        given: list[Any] = [t] if whole else list(t)  # type: ignore[arg-type]
        data = [snapshot(each) for each in given] if here else None
        inputs = [each for each in given if isinstance(each, Tensor)]
        blanks = [_blank(each) for each in inputs]

        def backward(g: Sequence[Tensor], key: str) -> Future[Any]:
            # The shares may differ in shape, which gather does not allow.
            parts = [g[0] if to == root else g[0].new_empty(0) for to in range(ranks.world_size)]
            back = alltoall(parts, group=ranks, key=key, timeout=timeout)
            if not here:
                return derive([back], lambda got: [blank(got[0][0]) for blank in blanks])
            return _joined(back) if whole else back

        def start() -> Future[Any]:
            offered = data[0] if data and whole else data
            return ranks.scatter(offered, root, key=key, timeout=timeout)

        return Plan(inputs, start, backward)

    return collective("scatter", plan, ranks, key, timeout)


def reduce_scatter(
    t: Tensor,
    op: ReduceOp | str = "sum",
    *,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]:
    """This rank's share of dimension 0 of what `allreduce` would give."""
    ranks, how = group or get_group(), _op_name(op)

    def plan() -> Plan:
        if combine := _nonlinear(t, how):
            n = ranks.world_size
            return _then(
                _alltoall_even(t, ranks, key, timeout),
                lambda every: combine(torch.unflatten(every, 0, (n, len(every) // n)), 0),
            )
        data = snapshot(t)
        return Plan(
            [t],
            lambda: ranks.reduce_scatter(data, op, key=key, timeout=timeout),
            lambda g, key: allgather(
                _share(g[0], how, ranks), concat=True, group=ranks, key=key, timeout=timeout
            ),
        )

    return collective(f"reduce_scatter({how})", plan, ranks, key, timeout)


@overload
def alltoall(
    t: Tensor,
    splits: Sequence[int] | None = None,
    *,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Tensor]: ...


@overload
def alltoall(
    t: Sequence[Tensor],
    *,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[list[Tensor]]: ...


def alltoall(
    t: Any,
    splits: Sequence[int] | None = None,
    *,
    group: Group | None = None,
    key: Key | None = None,
    timeout: float | None = None,
) -> Future[Any]:
    """Send part i of ``t`` to rank i, and give the parts that came here, in rank order.

    A list of tensors of any shapes gives a list. A tensor gives a tensor: it is split on dimension
    0, evenly or into ``splits[i]`` rows for rank i. No rank need know how many rows it will get.
    """
    ranks = group or get_group()

    def plan() -> Plan:
        whole = not isinstance(t, list | tuple)
        if whole and splits is None:
            return _alltoall_even(t, ranks, key, timeout)
        if whole:
            parts = _split(snapshot(t), splits, ranks.world_size)
        elif splits is None:
            parts = [snapshot(each, f"t[{i}]") for i, each in enumerate(t)]
        else:
            raise ValueError("splits is for a single tensor, and t is a list. Leave it out")

        def backward(g: Sequence[Tensor], key: str) -> Future[Any]:
            back = alltoall(list(g), group=ranks, key=key, timeout=timeout)
            return _joined(back) if whole else back

        return Plan(
            [t] if whole else list(t),
            lambda: ranks.alltoall(parts, key=key, timeout=timeout),
            backward,
            list,
            (lambda came: torch.cat(list(came))) if whole else list,
        )

    return collective("alltoall", plan, ranks, key, timeout)


def _allgather(
    t: Tensor, concat: bool, ranks: Group, key: Key | None, timeout: float | None
) -> Plan:
    data, shape = snapshot(t), t.shape

    def backward(g: Sequence[Tensor], key: str) -> Future[Tensor]:
        stacked = g[0].reshape(ranks.world_size, *shape)
        return _shaped(reduce_scatter(stacked, group=ranks, key=key, timeout=timeout), shape)

    return Plan(
        [t], lambda: ranks.allgather(data, concat=concat, key=key, timeout=timeout), backward
    )


def _gather(
    t: Tensor, root: int, concat: bool, ranks: Group, key: Key | None, timeout: float | None
) -> Plan:
    data, shape = snapshot(t), t.shape

    def backward(g: Sequence[Tensor], key: str) -> Future[Tensor]:
        stacked = g[0].reshape(ranks.world_size, *shape) if ranks.rank == root else g[0]
        return _shaped(scatter(stacked, root, group=ranks, key=key, timeout=timeout), shape)

    return Plan(
        [t],
        lambda: ranks.gather(data, root, concat=concat, key=key, timeout=timeout),
        backward,
        lambda every: [handle(data) if every is None else every],
    )


def _alltoall_even(t: Tensor, ranks: Group, key: Key | None, timeout: float | None) -> Plan:
    data = snapshot(t)
    return Plan(
        [t],
        lambda: ranks.alltoall(data, key=key, timeout=timeout),
        lambda g, key: alltoall(g[0], group=ranks, key=key, timeout=timeout),
    )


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


def _nonlinear(t: object, op: str) -> Callable[[Tensor, int], Tensor] | None:
    return _NONLINEAR.get(op) if isinstance(t, Tensor) and t.is_floating_point() else None


def _then(plan: Plan, step: Callable[[Tensor], Tensor]) -> Plan:
    plan.present = lambda results: step(results[0])
    return plan


def _share(gradient: Tensor, op: str, ranks: Group) -> Tensor:
    return gradient / ranks.world_size if op == "avg" else gradient


def _blank(t: Tensor) -> Callable[[Tensor], Tensor]:
    """Makes zeros like ``t`` that keep a tensor's history, for a second backward pass to follow."""
    shape, dtype = t.shape, t.dtype
    return lambda source: source.reshape(-1)[:0].sum().real.to(dtype).expand(shape)


def _shaped(future: Future[Tensor], shape: torch.Size) -> Future[Tensor]:
    return derive([future], lambda got: got[0].reshape(shape))


def _joined(future: Future[list[Tensor]]) -> Future[Tensor]:
    return derive([future], lambda got: torch.cat(got[0]))
