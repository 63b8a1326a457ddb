"""The states that a publisher takes and the ``like``s that fit them, as torch tensors."""

import pytest
from sync_rig import publish_alone, subscribe_alone, synced

import aiocoll

torch = pytest.importorskip("torch")


def listed(state):
    return [(name, each.dtype, each.shape, each.tolist()) for name, each in state.items()]


def model():
    nn = torch.nn
    layers = nn.Sequential(nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7))
    layers[2].weight = layers[0].weight
    layers.register_buffer("mask", torch.ones(3, 3).tril().bool().T)
    layers.register_buffer("nothing", torch.ones(0, 2))
    return layers


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_with_ties_and_buffers(device):
    trained = model()
    trained[1].num_batches_tracked += 5
    served = model().to(device, torch.bfloat16)
    served[2].weight = served[0].weight
    state = synced(trained.state_dict(keep_vars=True), served.state_dict())
    assert state["0.weight"] is state["2.weight"]
    served.load_state_dict(state, assign=device == "meta")
    assert listed(served.state_dict()) == listed(trained.bfloat16().state_dict())


def test_lazy_views_and_resizing():
    z = torch.tensor([1 + 2j, 3 + 4j])
    state = {"z": z, "conj": z.conj(), "neg": z.conj().imag, "wide": torch.ones(1).expand(2, 3)}
    assert listed(synced(state, state)) == listed(state)
    z.untyped_storage().resize_(0)  # As FSDP does. Tensor.numpy() would have forbidden it.
    with pytest.raises(ValueError, match=r"'z' in the publisher's state: .* has been freed"):
        publish_alone({"z": z})


def test_tensors_without_plain_data_are_refused():
    with pytest.raises(ValueError, match=r"'w' .* meta tensor"):
        publish_alone({"w": torch.empty(2, device="meta")})
    with pytest.raises(TypeError, match=r"'w' .* sparse"):
        subscribe_alone({"w": torch.ones(2).to_sparse()})


class Hollow(torch.Tensor):
    """A wrapper subclass, as of quantized weights: its storage has a size and no memory."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (3,), (1,), storage_offset=1)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def test_tensors_that_lack_memory_are_neither_read_nor_tied():
    shrunk = torch.ones(8)[1::2]
    shrunk.untyped_storage().resize_(28)
    with pytest.raises(ValueError, match=r"'w' .* has no data"):
        publish_alone({"w": shrunk})
    for make in (Hollow, lambda: torch._efficientzerotensor(3)):
        with pytest.raises(ValueError, match=r"'w' .* has no data"):
            publish_alone({"w": make()})
        with pytest.raises(aiocoll.MismatchError, match="like has 'b'"):
            synced({"a": torch.ones(3)}, {"a": make(), "b": make()})
