"""Each collective and message of torch.distributed, as aiocoll operations."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

import aiocoll
from aiocoll.lowlevel import derive
from aiocoll.torch._process_group.operands import Operands, plain, reduction
from aiocoll.torch._process_group.work import Issuer, Work, barrier_after


class Calls(Issuer):
    """The calls of c10d's ``Backend``, with its names and arguments. Each gives a `Work`."""

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        op, factor = reduction(opts)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op, factor)
        target = plain(tensor) if factor is None else plain(tensor).mul_(factor)
        return self._work([self._group.allreduce(target, op, timeout=self._timeout)], [tensor])

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op, factor = reduction(opts)
        targets = [plain(t) if factor is None else plain(t).mul_(factor) for t in tensors]
        return self._work([self._group.allreduce(targets, op, timeout=self._timeout)], tensors)

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        tensor = _only(tensors)
        future = self._group.broadcast(plain(tensor), _root(opts), timeout=self._timeout)
        return self._work([future], [tensor])

    def reduce(self, tensors: Any, opts: Any = 0, op: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        name, factor = reduction(op if isinstance(opts, int) else opts)
        target = plain(tensor)
        if factor is not None:
            target = target.mul_(factor) if root == self._group.rank else target * factor
        future = self._group.reduce(target, root, op=name, timeout=self._timeout)
        return self._work([future], [tensor])

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        outputs = outputs if isinstance(tensors, Tensor) else _only(outputs)
        operands = Operands()
        return self._work([self._allgather(outputs, _only(tensors), operands)], outputs, operands)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        operands = Operands()
        pairs = zip(zip(*outputs, strict=True), tensors, strict=True)
        futures = [self._allgather(column, tensor, operands) for column, tensor in pairs]
        return self._work(futures, [each for row in outputs for each in row], operands)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        operands, futures = Operands(), []
        for output, tensor in zip(outputs, tensors, strict=True):
            out = operands.output(output, (self._group.world_size, *tensor.shape))
            futures.append(self._group.allgather(plain(tensor), out=out, timeout=self._timeout))
        increment_version(outputs)  # Gloo does so in allgathers and reduce-scatters, and no others.
        return self._work(futures, outputs, operands)

    def gather(self, outputs: list[list[Tensor]], tensors: Any, opts: Any = 0) -> Work:
        tensor, operands = _only(tensors), Operands()
        given: Any = outputs if isinstance(tensors, Tensor) or not outputs else _only(outputs)
        out = [operands.output(each, tensor.shape) for each in given]
        future = self._group.gather(plain(tensor), _root(opts), out=out, timeout=self._timeout)
        return self._work([future], given, operands)

    def scatter(self, outputs: Any, tensors: list[list[Tensor]], opts: Any = 0) -> Work:
        output, operands = _only(outputs), Operands()
        given: Any = tensors if isinstance(outputs, Tensor) or not tensors else _only(tensors)
        parts, out = [plain(each).reshape(-1) for each in given], operands.flat(output)
        future = self._group.scatter(parts, _root(opts), out=out, timeout=self._timeout)
        return self._work([future], [output], operands)

    def reduce_scatter(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        output = _only(outputs)
        parts = [plain(t) for t in (tensors if isinstance(outputs, Tensor) else _only(tensors))]
        if len(parts) != self._group.world_size or len({part.numel() for part in parts}) == 1:
            whole = torch.cat([part.reshape(-1) for part in parts])
            return self.reduce_scatter_single(output, whole, opts)
        op, factor = reduction(opts)
        parts = [part if factor is None else part * factor for part in parts]
        own = parts[self._group.rank]
        operands = Operands()
        target = operands.output(output, own.shape)
        if target.shape != own.shape:
            raise ValueError(
                f"the output has {output.numel()} elements, but this rank's input has {own.numel()}"
            )
        parts[self._group.rank] = target.copy_(own)
        futures = [
            self._group.reduce(part, root, op=op, timeout=self._timeout)
            for root, part in enumerate(parts)
        ]
        return self._work(futures, [output], operands)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        op, factor = reduction(opts)
        operands, futures = Operands(), []
        for output, tensor in zip(outputs, tensors, strict=True):
            whole = (plain(tensor) if factor is None else plain(tensor) * factor).reshape(-1)
            out = operands.flat(output)
            futures.append(self._group.reduce_scatter(whole, op, out=out, timeout=self._timeout))
        increment_version(outputs)
        return self._work(futures, outputs, operands)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        operands = Operands()
        return self._work([self._exchange(outputs, tensors, operands)], outputs, operands)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int] | None,
        input_splits: list[int] | None,
        opts: Any = None,
    ) -> Work:
        operands = Operands()
        if output_splits or input_splits:
            outputs, parts = self._split(output, output_splits), self._split(tensor, input_splits)
            future = self._exchange(outputs, parts, operands)
        else:
            out = operands.output(output, tensor.shape)
            future = self._group.alltoall(plain(tensor), out=out, timeout=self._timeout)
        return self._work([future], [output], operands)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        asked = timeout or (opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None))
        seconds = asked.total_seconds() if asked and asked > timedelta(0) else self._timeout
        # As over Gloo, it ends after the collectives before it, but not after messages.
        barrier, earlier = self._group.barrier(timeout=seconds), self._outstanding.futures()
        return self._work([barrier_after(barrier, earlier)], [], covers=earlier)

    # As over Gloo, a message is only its elements, and its time starts to run out in wait().

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        future = self._group.send(plain(_only(tensors)).reshape(-1), dst, tag=tag)
        return self._work([future], tensors, message=f"send to rank {dst} with tag {tag}")

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> Work:
        operands = Operands()
        future = self._group.recv(src, tag=tag, out=operands.flat(_only(tensors)))
        sender = "any rank" if src is None else f"rank {src}"
        return self._work([future], tensors, operands, f"recv from {sender} with tag {tag}")

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _work(
        self,
        futures: Sequence[Any],
        outputs: list[Tensor],
        operands: Operands | None = None,
        message: str | None = None,
        covers: Sequence[Any] = (),
    ) -> Work:
        if operands is not None and operands.staged:
            future = derive(futures, operands.store)
        else:
            future = futures[0] if len(futures) == 1 else derive(futures, lambda _: None)
        return self._issue(future, outputs, message, covers)

    def _allgather(self, outputs: Sequence[Tensor], tensor: Tensor, operands: Operands) -> Any:
        increment_version(outputs)
        if len({each.numel() for each in outputs}) > 1:
            return self._exchange(outputs, [tensor] * self._group.world_size, operands)
        out = [operands.output(each, tensor.shape) for each in outputs]
        return self._group.allgather(plain(tensor), out=out, timeout=self._timeout)

    def _exchange(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], operands: Operands
    ) -> Any:
        parts = [plain(each).reshape(-1) for each in tensors]
        out = [operands.flat(each) for each in outputs]
        return self._group.alltoall(parts, out=out, timeout=self._timeout)

    def _split(self, tensor: Tensor, sizes: list[int] | None) -> Sequence[Tensor]:
        count = self._group.world_size
        sizes = list(sizes or [len(tensor) // count] * count)
        if len(sizes) != count or sum(sizes) != len(tensor):
            raise ValueError(
                f"split sizes {sizes} must have an entry for each of {count} ranks, and add up to "
                f"dimension 0, which is {len(tensor)}"
            )
        return plain(tensor).split_with_sizes(sizes)

    def _allreduce_sparse(self, tensor: Tensor, op: str, factor: object) -> Work:
        if op != "sum" or factor is not None:
            raise ValueError("sparse tensors can only be reduced with ReduceOp.SUM")
        own = tensor.detach().coalesce()
        form = f"{own.dtype}{list(own.shape)} with {own.sparse_dim()} sparse dimensions"

        def add_up(results: list[Any]) -> None:
            forms, indices, values = zip(*results[0], strict=True)
            if len(set(forms)) > 1:
                calls = {rank: f"allreduce({each})" for rank, each in enumerate(forms)}
                listed = "; ".join(f"rank {rank} called {call}" for rank, call in calls.items())
                raise aiocoll.MismatchError(f"in group {self._group.name!r}, {listed}", calls)
            total = torch.sparse_coo_tensor(
                torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True
            )
            with torch.no_grad():
                tensor.copy_(total.coalesce())

        parts = (form, own.indices(), own.values())
        gathered = self._group.allgather_object(parts, like=parts[2], timeout=self._timeout)
        return self._work([derive([gathered], add_up)], [tensor])


def _only(tensors: Any) -> Any:
    """torch wraps most arguments in a list, from the days of several GPUs to a process."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"the aiocoll backend takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else int(opts.rootRank)
