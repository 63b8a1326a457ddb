import array
import ctypes
import gc
import mmap
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from internals.faults import refuse_buffers
from internals.reference import MOVABLE, OPS, assert_same, noise, operands, reduced
from waiting import results


class OnlyDLPack:
    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __dlpack__(self, **options):
        return self.wrapped.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.wrapped.__dlpack_device__()


class Subclass(np.ndarray):
    pass


def to_torch(values):
    bits = torch.from_numpy(values.copy().view(np.uint8))
    return bits.view(getattr(torch, values.dtype.name))


def assert_tensor(tensor, values):
    assert type(tensor) is torch.Tensor
    assert (tensor.dtype, tensor.shape) == (getattr(torch, values.dtype.name), values.shape)
    assert tensor.reshape(-1).view(torch.uint8).numpy().tobytes() == values.tobytes()


def values_of(given):
    return np.asarray(_unwrapped(given)).tolist()


def _unwrapped(given):
    given = getattr(given, "wrapped", given)
    return given.detach().numpy() if isinstance(given, torch.Tensor) else given


KINDS = {
    "numpy": np.array,
    "subclass": lambda values: np.array(values).view(Subclass),
    "torch": lambda values: torch.tensor(values, dtype=torch.float64),
    "strided torch": lambda values: torch.from_numpy(np.repeat(values, 2))[1::2],
    "array": lambda values: array.array("d", values),
    "memoryview": lambda values: memoryview(np.repeat(values, 2))[::2],
    "ctypes": lambda values: (ctypes.c_double * len(values))(*values),
    "dlpack": lambda values: OnlyDLPack(np.array(values)),
    "torch dlpack": lambda values: OnlyDLPack(torch.tensor(values, dtype=torch.float64)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_mix_between_ranks_and_between_input_and_output(ranks, kind):
    groups = ranks(2)
    for other in KINDS.values():
        makers = KINDS[kind], other
        t = [make([1.0 + rank, 10.0]) for rank, make in enumerate(makers)]
        for result, given in zip(results(g.allreduce(t[g.rank]) for g in groups), t, strict=True):
            assert result is given
            assert values_of(given) == [3, 20]
        out = [make([0.0] * 4) for make in reversed(makers)]
        futures = (g.allgather(t[g.rank], out=out[g.rank], concat=True) for g in groups)
        for result, given in zip(results(futures), out, strict=True):
            assert result is given
            assert values_of(given) == [3, 20, 3, 20]


def test_bytes_bytearrays_and_maps_are_uint8(ranks):
    with mmap.mmap(-1, 3) as mapped:
        t = [b"abc", bytearray(3), mapped, np.zeros(3, np.uint8)]
        groups = ranks(4)
        results(g.broadcast(t[g.rank]) for g in groups)
        assert [bytes(each) for each in t] == [b"abc"] * 4


def test_dlpack_is_tried_when_the_buffer_protocol_refuses(ranks, monkeypatch):
    refuse_buffers(monkeypatch)
    (group,) = ranks(1)
    assert results([group.allgather(OnlyDLPack(np.ones(2)))])[0].tolist() == [[1, 1]]


def test_numpy_scalars_are_inputs(ranks):
    for result in results(g.allgather(np.float32(g.rank)) for g in ranks(2)):
        assert_same(result, np.array([0, 1], np.float32))


def test_torch_and_numpy_agree_on_every_dtype(ranks):
    first, second = ranks(2)
    rng = np.random.default_rng(0)
    for dtype in MOVABLE:
        ours, theirs = noise(rng, dtype, (4, 6)), noise(rng, dtype, (6, 4))
        tensor, plain = results([first.allgather(to_torch(ours).T), second.allgather(theirs)])
        assert_tensor(tensor, np.stack([ours.T, theirs]))
        assert_same(plain, np.stack([ours.T, theirs]))
    for dtype in OPS:
        inputs = [operands(rng, dtype, (33,)) for _ in range(2)]
        expected = reduced(inputs, "sum")
        tensor, plain = results([first.allreduce(to_torch(inputs[0])), second.allreduce(inputs[1])])
        assert_tensor(tensor, expected)
        assert_same(plain, expected)


def test_rare_dtypes_move(ranks):
    (group,) = ranks(1)
    scalars = [each for each in vars(ml_dtypes).values() if isinstance(each, type)]
    for kind in [np.longdouble, np.clongdouble, *(s for s in scalars if issubclass(s, np.generic))]:
        t = np.frombuffer(bytes([0, 1]) * 32, kind)
        assert_same(results([group.send(t, 0), group.recv(0)])[1], t)


def test_big_endian_bfloat16_is_not_taken_for_native(ranks):
    first, second = ranks(2)
    native = np.array([1, 2], ml_dtypes.bfloat16)
    swapped = native.view(np.uint16).byteswap().view(native.dtype.newbyteorder(">"))
    results([first.allreduce(swapped), second.allreduce(native)])
    assert native.tolist() == [2, 4]
    assert swapped.tobytes() == native.view(np.uint16).byteswap().tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_torch_shapes(ranks, shape):
    first, second = ranks(2)
    for dtype in torch.bfloat16, torch.complex64, torch.bool:
        t = torch.ones(shape, dtype=dtype)
        _, result = results([first.send(t, 1), second.recv(0)])
        assert result.dtype == dtype and torch.equal(result, t)
        for result in results(g.allreduce(t.clone()) for g in (first, second)):
            assert torch.equal(result, t + t)


def test_new_arrays_use_the_library_of_the_input(ranks):
    groups = ranks(3)
    t = [torch.ones(3), np.ones(3, np.float32), array.array("f", [1] * 3)]
    kinds = [torch.Tensor, np.ndarray, np.ndarray]
    for name in "allgather", "reduce_scatter", "alltoall":
        assert list(map(type, results(getattr(g, name)(t[g.rank]) for g in groups))) == kinds
    assert type(results(g.gather(t[g.rank]) for g in groups)[0]) is torch.Tensor
    for call in lambda g: g.allgatherv(t[g.rank]), lambda g: g.alltoall([t[g.rank]] * 3):
        found = [set(map(type, each)) for each in results(map(call, groups))]
        assert found == [{kind} for kind in kinds]


@pytest.mark.parametrize("sent", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
@pytest.mark.parametrize("like", [None, np.empty(0, "i1"), torch.empty(0, dtype=torch.int8)])
def test_with_no_input_like_decides_and_else_the_sender(ranks, sent, like):
    first, second = ranks(2)
    for result in (
        results([first.send(sent, 1), second.recv(0, like=like)])[1],
        results([first.scatter([sent, sent]), second.scatter(None, like=like)])[1],
        results([first.send_object([sent], 1), second.recv_object(0, like=like)])[1][0],
        results([first.broadcast_object(sent), second.broadcast_object(None, like=like)])[1],
        results([first.allgather_object(sent), second.allgather_object(0, like=like)])[1][0],
    ):
        assert type(result) is type(sent if like is None else like)
        assert np.asarray(_unwrapped(result)).dtype == _unwrapped(sent).dtype
        assert result.tolist() == [1, 1]


def test_autograd_is_refused_as_an_output_only(ranks):
    (group,) = ranks(1)
    leaf = torch.ones(2, requires_grad=True)
    for tracked in leaf, leaf * 2, torch.nn.Parameter(torch.ones(2)):
        with pytest.raises(ValueError, match=r"aiocoll\.torch"):
            group.allreduce(tracked)
        with pytest.raises(ValueError, match=r"aiocoll\.torch"):
            group.allreduce({"w": tracked})
        with pytest.raises(ValueError, match=r"aiocoll\.torch"):
            group.alltoall(torch.zeros(2), out=tracked)
        (gathered,) = results([group.allgather(tracked)])
        assert gathered.tolist() == [tracked.tolist()] and not gathered.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_work_without_grad(ranks, mode):
    groups = ranks(2)
    t = [torch.nn.Parameter(torch.ones(2)) for _ in groups]
    with mode():
        futures = [g.allreduce(t[g.rank]) for g in groups]
    for result in results(futures):
        assert result.tolist() == [2, 2] and result.requires_grad


@pytest.mark.parametrize("size", [3, 50_000])
def test_lazy_conjugates_and_negations(ranks, size):
    groups = first, second = ranks(2)
    stored = torch.full((size,), 1 + 2j)
    for result in results(g.allgather(stored.conj()) for g in groups):
        assert (result == 1 - 2j).all()
    results([first.allreduce(stored.conj()), second.allreduce(torch.full((size,), 10j))])
    assert (stored.conj() == 1 + 8j).all()
    results([first.allreduce(stored.conj().imag), second.allreduce(torch.ones(size))])
    assert (stored.conj() == 1 + 9j).all()
    results([first.scatter(torch.full((2 * size,), 3j).conj()), second.scatter(out=stored.conj())])
    assert (stored == 3j).all()


def test_a_tensor_stays_resizable(ranks):
    (group,) = ranks(1)
    t = torch.ones(4)
    results([group.allreduce(t)])
    assert t.untyped_storage().resize_(0).nbytes() == 0


def test_a_tensor_that_outgrows_its_storage_is_refused(ranks):
    (group,) = ranks(1)
    for nbytes in 0, 28:
        for view in lambda t: t, lambda t: t[4:], lambda t: t[1::2]:
            t = view(torch.ones(8))
            t.untyped_storage().resize_(nbytes)
            with pytest.raises(TypeError, match="memory"):
                group.allreduce(t)


def test_an_operation_keeps_its_arrays_alive(ranks):
    first, second = ranks(2)
    t = torch.ones(2**20)
    sent = first.send(t, 1)
    t.data = torch.zeros(1)
    gc.collect()
    assert results([sent, second.recv(0)])[1].sum() == 2**20


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, memoryview, OnlyDLPack])
def test_contiguous_arrays_are_not_copied(ranks, wrap):
    groups = ranks(2)
    size = 2**18
    half, whole, other = ([wrap(np.ones(k * size)) for _ in groups] for k in (1, 2, 2))
    calls = [
        lambda g, r: [g.allreduce(half[r])],
        lambda g, r: [g.allreduce({"a": half[r], "b": whole[r]})],
        lambda g, r: [g.reduce(half[r])],
        lambda g, r: [g.broadcast([half[r], whole[r]])],
        lambda g, r: [g.allgather(half[r], out=whole[r], concat=True)],
        lambda g, r: [g.gather(half[r], out=whole[r], concat=True)],
        lambda g, r: [g.reduce_scatter(whole[r], out=half[r])],
        lambda g, r: [g.scatter(None if r else whole[r], out=half[r])],
        lambda g, r: [g.alltoall(whole[r], out=other[r])],
        lambda g, r: [g.send(whole[r], 1 - r), g.recv(1 - r, out=other[r])],
    ]
    tracemalloc.start()
    try:
        for index, call in enumerate(calls):
            tracemalloc.reset_peak()
            results(future for g in groups for future in call(g, g.rank))
            assert tracemalloc.get_traced_memory()[1] < size, index
    finally:
        tracemalloc.stop()


def test_the_core_never_imports_torch(job):
    source = """
        from internals.reference import cases, compare

        for seed, case in enumerate(cases.CASES):
            compare([group], case, seed)
        print("torch imported:", "torch" in sys.modules)
    """
    assert job(2, source).count("torch imported: False") == 2


def test_a_rank_whose_torch_does_not_load_gets_numpy(job, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    source = f"""
        if group.rank == 0:
            import torch

            group.broadcast_object(torch.ones(2)).wait()
            group.send(torch.ones(2, dtype=torch.bfloat16), 1).wait()
        else:
            sys.path.insert(0, {str(tmp_path / "broken")!r})
            sys.modules["ml_dtypes"] = None
            print(repr(group.broadcast_object().wait()), group.recv(0).wait().dtype.names)
        group.barrier().wait()
    """
    assert "array([1., 1.], dtype=float32) ('bfloat16',)" in job(2, source)
