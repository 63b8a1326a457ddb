"""Where scratch memory comes from, and what running out of it does."""

import pytest
import simulator


def scratch_from(library):
    from aiocoll._cuda.device import copy, get_device
    from aiocoll._cuda.libraries import scratch

    if library == "torch":
        __import__("torch").empty(1, device="cuda")
    elif library:
        __import__(library)
    device = get_device(0)
    stream = device.new_stream()
    for _ in range(2):  # The second may be given the memory of the first.
        view = scratch(64, device, stream)
        copy(device, view.address, view.address + 32, 32, stream)
        del view
    return simulator.calls("cuMemAllocAsync")


@pytest.mark.parametrize(("library", "from_driver"), [("cupy", 0), ("torch", 0), (None, 2)])
def test_scratch_comes_from_the_library_in_use(simulate, library, from_driver):
    assert simulate(scratch_from, 1, library, libraries=("cupy", "torch")) == [from_driver]
