import ctypes
import os
from pathlib import Path

import pytest
from nccl_helpers import ask, kinds, layout, run_python

from aiocoll._cuda import device, driver


def test_declarations_agree_with_the_header(tmp_path):
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/usr"])
    found = [Path(home, "include") for home in homes if Path(home, "include/cuda.h").exists()]
    if not found:
        pytest.skip("there is no cuda.h; set CUDA_HOME")
    expected = {
        **layout(driver.Copy2D, "CUDA_MEMCPY2D"),
        "sizeof(CUDA_MEMCPY2D)": ctypes.sizeof(driver.Copy2D),
        "sizeof(CUuuid)": 16,
        "CUDA_ERROR_NOT_READY": driver.NOT_READY,
        "CU_STREAM_LEGACY": driver.LEGACY_STREAM,
        "CU_STREAM_PER_THREAD": driver.PER_THREAD_STREAM,
        "CU_STREAM_NON_BLOCKING": device._NON_BLOCKING,
        "CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING": device._SLEEPING_UNTIMED,
        "CU_STREAM_CAPTURE_MODE_RELAXED": device._RELAXED_CAPTURE,
        "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": device._DEVICE_ORDINAL,
    }
    signatures, numbers = ask(tmp_path, "cuda.h", [f"-I{found[0]}"], driver.PROTOTYPES, expected)
    assert numbers == expected
    assert signatures == {
        name: kinds([ctypes.c_int, *arguments]) for name, arguments in driver.PROTOTYPES.items()
    }


def test_handles_addresses_and_sizes_keep_all_their_bits(driver_folder):
    printed = run_python(
        """
from aiocoll._cuda import device, driver

device._MOST_SPARE_EVENTS = 0
gpu = device.get_device(1)
assert gpu.uuid == bytes(15) + b"\\1"
stream = gpu.new_stream()
memory = device.Allocation(gpu, 2**33 + 1, stream)
assert device.ordinal_of(memory.address) == 1
device.copy(gpu, memory.address, 0xB0000000000B, 2**32 + 2, stream)
event = device.Event(gpu, stream)
event.precede(driver.LEGACY_STREAM)
assert not event.done()
try:
    event.wait()
except driver.CudaError as error:
    assert str(error) == "cuEventSynchronize failed: the text (700)"
else:
    raise AssertionError("the error was lost")
del event, memory
""",
        LD_LIBRARY_PATH=driver_folder,
    )
    assert printed.splitlines() == [
        "cuStreamCreate 1",
        "cuMemAllocAsync 8589934593 0x500000000005",
        "cuPointerGetAttribute 9 0xa0000000000a",
        "cuMemcpyAsync 0xa0000000000a 0xb0000000000b 4294967298 0x500000000005",
        "cuEventCreate 3",
        "cuEventRecord 0xe0000000000e 0x500000000005",
        "cuStreamWaitEvent 0x1 0xe0000000000e 0",
        "cuEventDestroy_v2 0xe0000000000e",
        "cuMemFreeAsync 0xa0000000000a 0x500000000005",
    ]
