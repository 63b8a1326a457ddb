"""Differentiable send and receive.

A tensor travels in one object with the tag for its gradient, so that a receive from any rank, or
one that is cancelled, cannot part the two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aiocoll import Future, Group, MismatchError, WithdrawnError, get_group
from aiocoll.lowlevel import derive, unlogged
from aiocoll.torch._autograd.graph import GraphInputs, NodePair
from aiocoll.torch._autograd.tracking import Key, backward_key, call_numbers, handle, snapshot

_MARK = "aiocoll.torch"


def send(
    t: Tensor, dst: int, *, tag: Key = 0, group: Group | None = None, timeout: float | None = None
) -> Future[Tensor]:
    """Send a copy of ``t`` to `recv` on rank ``dst``. A CUDA tensor goes through host memory.

    It resolves, once the tensor is taken, to a handle: a zero, to call ``backward()`` on or to add
    to a loss. That fetches the gradient of ``t`` from the receiver's backward pass.

    Args:
        t: A tensor. It is copied at the call.
        dst: The rank that receives it.
        tag: It goes to a receive with the same tag.
        group: By default, ``aiocoll.get_group()``.
        timeout: Seconds for the tensor to be taken, and again for its gradient to come. None takes
            the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        CollectiveError: From the future, if ``dst`` is lost, or it is withdrawn or times out.

    Example::

        handle = await aiocoll.torch.send(layer(x), 1)
        handle.backward()
    """
    ranks = group or get_group()
    data, pair = snapshot(t), NodePair("send")
    zero = handle(data)
    if not (torch.is_grad_enabled() and t.requires_grad):
        sent = ranks.send_object({_MARK: (data, None, 0)}, dst, tag=tag, timeout=timeout)
        return derive([sent], lambda _: zero)
    origin, paired = GraphInputs(pair, [t]), backward_key(next(call_numbers))
    sent = ranks.send_object({_MARK: (data, paired, origin.level)}, dst, tag=tag, timeout=timeout)
    pair.when_dropped(sent, lambda _: unlogged(ranks.recv_object(dst, tag=paired)))

    def backward(gradients: Sequence[Tensor]) -> Future[Any]:
        _refuse_second_order()
        return derive([ranks.recv_object(dst, tag=paired, timeout=timeout)], unwrap)

    def unwrap(outcomes: list[Any]) -> list[Tensor]:
        if outcomes[0] is None:
            raise WithdrawnError(f"rank {dst} dropped what it received", [dst])
        return outcomes

    return derive([sent], lambda _: origin.attach([zero], origin.level, backward))


def recv(
    src: int | None, *, tag: Key = 0, group: Group | None = None, timeout: float | None = None
) -> Future[Tensor]:
    """A future of the next tensor from `send`.

    It requires a gradient if the sender's does. A backward pass through it sends that gradient, and
    waits for the sender's backward pass to take it. Use ``backward()``: ``torch.autograd.grad``
    skips a receive, which leads to none of its inputs.

    Args:
        src: The rank that sends it. None takes from any, which the future's ``source`` then names.
        tag: It takes only what was sent with this tag.
        group: By default, ``aiocoll.get_group()``.
        timeout: Seconds for the tensor to come, and again for its gradient to be taken. None takes
            the group's ``op_timeout``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        MismatchError: From the future, if the message is not from `send`.
        CollectiveError: From the future, if ``src`` is lost, or it is withdrawn or times out.
    """
    ranks = group or get_group()
    came = ranks.recv_object(src, tag=tag, timeout=timeout)
    pair = NodePair("recv")
    origin = GraphInputs(pair, []) if torch.is_grad_enabled() else None

    def send_abort(message: Any) -> None:
        if _is_ours(message) and (paired := message[_MARK][1]) is not None:
            assert came.source is not None
            unlogged(ranks.send_object(None, came.source, tag=paired))

    pair.when_dropped(came, send_abort)

    def finish(outcomes: list[Any]) -> Any:
        source = came.source
        assert source is not None
        if not _is_ours(outcomes[0]):
            raise MismatchError(
                f"group {ranks.name!r}: aiocoll.torch.recv got a plain object from rank {source}. "
                "Send with aiocoll.torch.send, or use another tag"
            )
        data, paired, level = outcomes[0][_MARK]
        if paired is None:
            pair.send_abort = None
        if paired is None or origin is None:
            return data

        def backward(gradients: Sequence[Tensor]) -> Future[Any]:
            _refuse_second_order()
            sent = ranks.send_object(snapshot(gradients[0]), source, tag=paired, timeout=timeout)
            return derive([sent], lambda _: [])

        return origin.attach([data], level, backward)

    return derive([came], finish)


def _refuse_second_order() -> None:
    # The receiver's backward pass yields no tensor through which a second could reach the sender.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "aiocoll.torch.send and recv have no second derivative. Leave out create_graph=True, "
            "or exchange with aiocoll.torch.alltoall"
        )


def _is_ours(message: object) -> bool:
    return isinstance(message, dict) and _MARK in message
