"""Each collective and message of torch.distributed, as aiocoll operations."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

import aiocoll
from aiocoll.lowlevel import derive, unlogged
from aiocoll.torch._process_group.batches import in_callers_batch
from aiocoll.torch._process_group.errors import translate
from aiocoll.torch._process_group.gpu import GpuCalls, device_in_use
from aiocoll.torch._process_group.operands import (
    Operands,
    as_bytes,
    as_numbers,
    combine,
    flat,
    go_as_they_are,
    plain,
    reduction,
    require_same_form,
    share_memory,
)
from aiocoll.torch._process_group.retries import Retries
from aiocoll.torch._process_group.work import Issuer, Work, barrier_after

_NO_TIME = timedelta(0)

Method = TypeVar("Method", bound=Callable[..., Work])


def _translating(call: Method) -> Method:
    """For the errors that a call raises at once. `Work` translates the later ones."""

    @functools.wraps(call)
    def translating(self: "Calls", *arguments: Any, **options: Any) -> Work:
        try:
            if self._gpu is not None:
                self.raise_late_failure()
                given = [*arguments, *options.values()]
                # With one rank, a list of one tensor may be joined too.
                direct = self._group.world_size > 1 and go_as_they_are(given)
                self._gpu.follow(given, direct=direct)
            return call(self, *arguments, **options)
        except (aiocoll.CollectiveError, ValueError, TypeError) as error:
            raise translate(error, self.global_ranks, self._timeout) from error.__cause__

    return cast(Method, translating)


class Calls(Issuer):
    """The calls of c10d's ``Backend``, with its names and arguments. Each gives a `Work`.

    torch wraps most tensors in a list, from the days of several GPUs to a process. Where Gloo still
    takes more than one, so does this.
    """

    serves_cuda = False
    _gpu: GpuCalls | None = None
    """There from the first call on CUDA tensors."""

    @_translating
    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors, operands, seconds = _listed(tensors), Operands(), self._seconds(opts)
        if tensors and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors, opts)
        if len(tensors) == 1:
            total = operands.output(tensors[0], read=True)
        else:
            total = combine(tensors, reduction(opts)[0])
            for tensor in tensors:
                operands.spread(total, [tensor])
        future = self._allreduce(total, opts, operands, seconds, len(tensors))
        return self._work([future], tensors, seconds, operands)

    @_translating
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        operands, seconds, futures = Operands(), self._seconds(opts), []
        for dtype in dict.fromkeys(each.dtype for each in tensors):
            alike = [each for each in tensors if each.dtype == dtype]
            if len(alike) == 1:
                total = operands.output(alike[0], read=True)
            else:  # As over Gloo, the ranks may divide the same elements differently.
                total = operands.spread(torch.cat([flat(each) for each in alike]), alike)
            futures.append(self._allreduce(total, opts, operands, seconds))
        return self._work(futures, tensors, seconds, operands)

    @_translating
    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        tensors, operands, seconds = _listed(tensors), Operands(), self._seconds(opts)
        root, others = _root(opts), list(tensors)
        if len(tensors) != 1:
            require_same_form(tensors)
        tensor = others.pop(getattr(opts, "rootTensor", 0))
        data = flat(tensor) if root == self._group.rank else operands.output(tensor)
        for other in others:
            operands.spread(data, [other])
        future = self._group.broadcast(data.view(torch.uint8), root, timeout=seconds)
        return self._work([future], tensors, seconds, operands)

    @_translating
    def reduce(self, tensors: Any, opts: Any = 0, op: Any = None) -> Work:
        tensor, operands, seconds = _only(tensors), Operands(), self._seconds(opts)
        asked = op if isinstance(opts, int) else opts
        future = self._reduce(tensor, _root(opts), asked, operands, seconds)
        return self._work([future], [tensor], seconds, operands)

    @_translating
    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        lists = [outputs] if isinstance(tensors, Tensor) else outputs
        tensors, operands, seconds = _listed(tensors), Operands(), self._seconds(opts)
        if len(tensors) == 1:
            future = self._allgather(_only(lists), tensors[0], operands, seconds)
        elif len(lists) == len(tensors) and all(self._suit(each, tensors) for each in lists):
            future = self._allgather_joined(lists, tensors, operands, seconds)
        else:
            raise ValueError("each input needs a list with an output like it for every input")
        return self._gathered([future], [t for each in lists for t in each], seconds, operands)

    @_translating
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        operands, seconds = Operands(), self._seconds(opts)
        in_order = [each for row in outputs for each in row]
        if self._suit(in_order, tensors):
            futures = [self._allgather_joined([in_order], tensors, operands, seconds)]
        else:
            pairs = zip(zip(*outputs, strict=True), tensors, strict=True)
            futures = [self._allgather(column, each, operands, seconds) for column, each in pairs]
        return self._gathered(futures, in_order, seconds, operands)

    @_translating
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        operands, seconds = Operands(), self._seconds(opts)
        data, out = as_bytes([flat(tensor), operands.output(output)])
        if data.is_cuda and not self._is_own_share(data, out):
            data = self._apart(data, [out])
        future = self._group.allgather(data, out=out, concat=True, timeout=seconds)
        return self._gathered([future], [output], seconds, operands)

    @_translating
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        if len(outputs) == len(tensors) == 1:
            return self.all_gather_single(outputs[0], tensors[0], opts)
        operands, seconds, count = Operands(), self._seconds(opts), self._group.world_size
        columns = [each.tensor_split(count) for each in operands.outputs(outputs)]
        in_order = [each for row in zip(*columns, strict=True) for each in row]
        if not self._suit(in_order, tensors):
            raise ValueError(f"each output must have its input's dtype, and {count} times its size")
        future = self._allgather_joined([in_order], tensors, operands, seconds)
        return self._gathered([future], outputs, seconds, operands)

    @_translating
    def gather(self, outputs: list[list[Tensor]], tensors: Any, opts: Any = 0) -> Work:
        operands, seconds = Operands(), self._seconds(opts)
        given: Any = outputs if isinstance(tensors, Tensor) or not outputs else _only(outputs)
        data, *out = as_bytes([flat(_only(tensors)), *operands.outputs(given)])
        future = self._group.gather(self._apart(data, out), _root(opts), out=out, timeout=seconds)
        return self._work([future], given, seconds, operands, like=data)

    @_translating
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = 0) -> Work:
        operands, seconds, root = Operands(), self._seconds(opts), _root(opts)
        data = flat(tensor)
        data, out = as_bytes([data, operands.output(output) if root == self._group.rank else data])
        if root == self._group.rank:
            data = self._apart(data, [out])
        future = self._group.gather(data, root, out=out, concat=True, timeout=seconds)
        return self._work([future], [output], seconds, operands, like=data)

    @_translating
    def scatter(self, outputs: Any, tensors: list[list[Tensor]], opts: Any = 0) -> Work:
        output, operands, seconds = _only(outputs), Operands(), self._seconds(opts)
        given: Any = tensors if isinstance(outputs, Tensor) or not tensors else _only(tensors)
        out, *parts = as_bytes([operands.output(output), *map(flat, given)])
        parts = [self._apart(part, [out]) for part in parts]
        future = self._group.scatter(parts, _root(opts), out=out, timeout=seconds)
        return self._work([future], [output], seconds, operands)

    @_translating
    def reduce_scatter(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        output, rank = _only(outputs), self._group.rank
        parts = [flat(t) for t in (tensors if isinstance(outputs, Tensor) else _only(tensors))]
        if len(parts) != self._group.world_size:
            raise ValueError(f"got {len(parts)} inputs for {self._group.world_size} ranks")
        if len({(part.dtype, part.numel()) for part in parts}) == 1:
            return self.reduce_scatter_single(output, torch.cat(parts), opts)
        if (output.dtype, output.numel()) != (parts[rank].dtype, parts[rank].numel()):
            raise ValueError(
                f"the output has {output.numel()} elements of {output.dtype}, but this rank's "
                f"input has {parts[rank].numel()} of {parts[rank].dtype}"
            )
        operands, seconds = Operands(), self._seconds(opts)
        parts[rank] = operands.spread(parts[rank].clone(), [output])
        futures = [self._reduce(t, root, opts, operands, seconds) for root, t in enumerate(parts)]
        return self._work(futures, [output], seconds, operands)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @_translating
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        asked, factor = reduction(opts)
        operands, seconds, futures = Operands(), self._seconds(opts), []
        for output, tensor in zip(outputs, tensors, strict=True):
            whole, out = flat(tensor), operands.output(output)
            op = operands.average(out, self._group.world_size) if asked == "avg" else asked
            whole, out = as_numbers(_scaled(whole, factor), op), as_numbers(out, op)
            if whole.is_cuda and not self._is_own_share(out, whole):
                whole = self._apart(whole, [out])
            futures.append(self._group.reduce_scatter(whole, op, out=out, timeout=seconds))
        return self._gathered(futures, outputs, seconds, operands)

    @_translating
    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        operands, seconds = Operands(), self._seconds(opts)
        future = self._exchange(outputs, tensors, operands, seconds)
        return self._work([future], outputs, seconds, operands)

    @_translating
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int] | None,
        input_splits: list[int] | None,
        opts: Any = None,
    ) -> Work:
        operands, seconds = Operands(), self._seconds(opts)
        if output_splits or input_splits:
            outputs, parts = self._split(output, output_splits), self._split(tensor, input_splits)
            future = self._exchange(outputs, parts, operands, seconds)
        else:
            data, out = flat(tensor), operands.output(output)
            if not data.numel() % self._group.world_size:  # Its bytes might divide even so.
                data, out = as_bytes([data, out])
            future = self._retries.alltoall(self._apart(data, [out]), out, seconds)
        return self._work([future], [output], seconds, operands)

    @_translating
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        seconds = self._seconds(timeout or opts)
        if (device := self._device_for(opts)) is not None:
            torch.cuda.current_stream(device).synchronize()
        # As over Gloo, it ends after the collectives before it, but not after messages.
        barrier, earlier = self._group.barrier(timeout=seconds), self._outstanding.futures()
        if self._gpu is None:
            future = barrier_after(barrier, earlier)
        else:
            earlier += list(self._gpu.watched)
            future = derive([barrier_after(barrier, earlier)], self._gpu.finish)
        return self._work([future], [], seconds, covers=earlier)

    # As over Gloo, a message is only its bytes, and its time starts to run out in wait().

    @_translating
    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        future = self._message(self._retries.send, flat(_only(tensors)).view(torch.uint8), dst, tag)
        label = f"send to rank {dst} with tag {tag}"
        return self._work([future], tensors, self._timeout, message=label)

    @_translating
    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> Work:
        tensor, operands = _only(tensors), Operands()
        label = f"recv from {'any rank' if src is None else f'rank {src}'} with tag {tag}"
        room = operands.output(tensor, read=True).view(torch.uint8)
        future = self._message(self._retries.recv, room, src, tag)
        return self._work([future], tensors, self._timeout, operands, label)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    @functools.cached_property
    def _retries(self) -> Retries:
        # Threads may get here together, and must all use the same one.
        return cast(Retries, vars(self).setdefault("_retries", Retries(self._group)))

    def _message(self, start: Callable[..., Any], data: Tensor, peer: int | None, tag: int) -> Any:
        if not data.is_cuda:
            return start(data, peer, tag)
        with in_callers_batch() as batched:
            future = start(data, peer, tag)
            if batched or self._batch is not None:
                future.decided()  # Or each would be due only once its own producer has finished.
        return future

    def _device_for(self, opts: Any) -> torch.device | None:
        """The GPU whose current stream a barrier follows, if any."""
        if self._gpu is not None:
            return self._gpu.device
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return None
        asked: torch.device | None = getattr(opts, "device", None)
        if asked is None or asked.type != "cuda":
            return device_in_use() if self.serves_cuda else None
        return device_in_use() if asked.index is None else asked

    def _is_own_share(self, share: Tensor, whole: Tensor) -> bool:
        """Whether it lies where NCCL takes it in place, as FSDP2's buffers do."""
        return share.data_ptr() == whole.data_ptr() + self._group.rank * share.nbytes

    def _apart(self, data: Tensor, outputs: Sequence[Tensor]) -> Tensor:
        """On a GPU, a copy of an input that overlaps an output. aiocoll's own can hold the host."""
        if not (data.is_cuda and share_memory([data], outputs)):
            return data
        if self._gpu is not None:
            self._gpu.follow([data], direct=False)
        return data.clone()

    def _seconds(self, opts: Any) -> float:
        """The call's own timeout, or else the group's."""
        asked = getattr(opts, "timeout", opts)
        if isinstance(asked, timedelta) and asked > _NO_TIME:
            return asked.total_seconds()
        return self._timeout

    def _work(
        self,
        futures: Sequence[Any],
        outputs: list[Tensor],
        seconds: float,
        operands: Operands | None = None,
        message: str | None = None,
        covers: Sequence[Any] = (),
        like: Tensor | None = None,
    ) -> Work:
        """``like`` is one of the call's tensors, for a call that may have no outputs."""
        if like is None and outputs:
            like = outputs[0]
        if like is not None and like.is_cuda:
            gpu = self._gpu or vars(self).setdefault("_gpu", GpuCalls(self, like.device))
            work = gpu.work(futures, operands, outputs, seconds, collective=message is None)
            return self._issue(work, message)
        if operands is not None and operands.steps:
            # As over Gloo, the result arrives even if nobody waits for it.
            future = unlogged(derive(futures, operands.finish))
        else:
            future = futures[0] if len(futures) == 1 else derive(futures, lambda _: None)
        return self._issue(Work(self, future, outputs, seconds), message, covers)

    def _gathered(
        self, futures: Sequence[Any], outputs: list[Tensor], seconds: float, operands: Operands
    ) -> Work:
        increment_version(outputs)  # Gloo does so in allgathers and reduce-scatters, and no others.
        return self._work(futures, outputs, seconds, operands)

    def _allreduce(
        self, total: Tensor, opts: Any, operands: Operands, seconds: float, combined: int = 1
    ) -> Any:
        """``total`` is flat, and already the reduction of ``combined`` tensors."""
        op, factor = reduction(opts)
        if factor is not None:
            total.mul_(factor)
        if op == "avg":
            op = operands.average(total, combined * self._group.world_size)
            if op == "avg" and combined > 1:
                total.div_(combined)
        return self._group.allreduce(as_numbers(total, op), op, timeout=seconds)

    def _reduce(
        self, tensor: Tensor, root: int, opts: Any, operands: Operands, seconds: float
    ) -> Any:
        op, factor = reduction(opts)
        if root == self._group.rank:
            total = operands.output(tensor, read=True)
            if factor is not None:
                total.mul_(factor)
        else:
            total, operands = _scaled(flat(tensor), factor), Operands()  # Nothing is written here.
        if op == "avg":
            op = operands.average(total, self._group.world_size)
        return self._group.reduce(as_numbers(total, op), root, op=op, timeout=seconds)

    def _allgather(
        self, outputs: Sequence[Tensor], tensor: Tensor, operands: Operands, seconds: float
    ) -> Any:
        if len({each.numel() for each in outputs}) > 1:
            return self._exchange(outputs, [tensor] * self._group.world_size, operands, seconds)
        data, *out = as_bytes([flat(tensor), *operands.outputs(outputs)])
        return self._group.allgather(self._apart(data, out), out=out, timeout=seconds)

    def _allgather_joined(
        self, lists: list[list[Tensor]], tensors: list[Tensor], operands: Operands, seconds: float
    ) -> Any:
        """One allgather of all ``tensors``, as over Gloo, into each of the ``lists``."""
        data = torch.cat([flat(each).view(torch.uint8) for each in tensors])
        out = data.new_empty(self._group.world_size * len(data))
        for outputs in lists:
            operands.spread(out, outputs)
        return self._group.allgather(data, out=out, concat=True, timeout=seconds)

    def _suit(self, outputs: list[Tensor], tensors: list[Tensor]) -> bool:
        """Whether ``outputs`` can take tensors like these from one rank after another."""
        wanted = [(each.dtype, each.numel()) for each in tensors] * self._group.world_size
        return bool(wanted) and wanted == [(each.dtype, each.numel()) for each in outputs]

    def _exchange(
        self,
        outputs: Sequence[Tensor],
        tensors: Sequence[Tensor],
        operands: Operands,
        seconds: float,
    ) -> Any:
        both = as_bytes([*map(flat, tensors), *operands.outputs(outputs)])
        parts, outs = both[: len(tensors)], both[len(tensors) :]
        if parts and parts[0].is_cuda and share_memory(parts, outs):
            parts = [self._apart(part, outs) for part in parts]
        return self._retries.alltoall(parts, outs, seconds)

    def _split(self, tensor: Tensor, sizes: list[int] | None) -> Sequence[Tensor]:
        count = self._group.world_size
        sizes = list(sizes or [len(tensor) // count] * count)
        if len(sizes) != count or sum(sizes) != len(tensor):
            raise ValueError(
                f"split sizes {sizes} must have an entry for each of {count} ranks, and add up to "
                f"dimension 0, which is {len(tensor)}"
            )
        return plain(tensor).split_with_sizes(sizes)

    def _allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work:
        if reduction(opts) != ("sum", None):
            raise ValueError("sparse tensors can only be reduced with ReduceOp.SUM")
        own = functools.reduce(torch.add, [each.detach() for each in tensors]).coalesce()
        form = f"{own.dtype}{list(own.shape)} with {own.sparse_dim()} sparse dimensions"

        def add_up(results: list[Any]) -> None:
            forms, indices, values = zip(*results[0], strict=True)
            if len(set(forms)) > 1:
                calls = {rank: f"allreduce({each})" for rank, each in enumerate(forms)}
                listed = "; ".join(f"rank {rank} called {call}" for rank, call in calls.items())
                raise aiocoll.MismatchError(f"in group {self._group.name!r}, {listed}", calls)
            total = torch.sparse_coo_tensor(
                torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True
            ).coalesce()
            with torch.no_grad():
                for tensor in tensors:
                    tensor.copy_(total)
            if total.is_cuda:  # The thread that reads them may be on another stream.
                torch.cuda.current_stream(total.device).synchronize()

        parts = (form, own.indices(), own.values())
        seconds = self._seconds(opts)
        gathered = self._group.allgather_object(parts, like=parts[2], timeout=seconds)
        return self._work([derive([gathered], add_up)], tensors, seconds)


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(tensors: Any) -> Any:
    if len(tensors := _listed(tensors)) != 1:
        raise ValueError(f"this call takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else int(opts.rootRank)


def _scaled(tensor: Tensor, factor: Any) -> Tensor:
    return tensor if factor is None else tensor * factor
