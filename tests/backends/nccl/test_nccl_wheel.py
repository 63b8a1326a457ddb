"""The binding against the real library and its header. None of it needs a driver."""

import ctypes
import json

import pytest
from aiocoll_nccl import _library
from nccl_helpers import ask, kinds, layout, run_python, wheel


def test_declarations_agree_with_the_header(tmp_path, nccl_flags):
    config = _library.non_blocking()
    expected = {
        **{f"nccl{name.capitalize()}": code for name, code in _library.DTYPES.items()},
        **{f"nccl{name.capitalize()}": code for name, code in _library.OPS.items()},
        **layout(_library.Config, "ncclConfig_t"),
        **layout(_library.UniqueId, "ncclUniqueId"),
        "offsetof(ncclConfig_t, trafficClass) + sizeof(int)": config.size,
        "ncclConfig_t(NCCL_CONFIG_INITIALIZER).magic": config.magic,
        "NCCL_CONFIG_UNDEF_INT": config.maxCTAs,
        "NCCL_VERSION(2, 26, 2)": config.version,
        "ncclSuccess": _library.SUCCESS,
        "ncclUnhandledCudaError": _library.CUDA_ERROR,
        "ncclInProgress": _library.IN_PROGRESS,
    }
    signatures, numbers = ask(tmp_path, "nccl.h", nccl_flags, _library.PROTOTYPES, expected)
    assert numbers == expected
    for name, arguments in _library.PROTOTYPES.items():
        result = ctypes.c_char_p if name in _library._GIVE_TEXT else ctypes.c_int
        assert signatures[name] == kinds([result, *arguments]), name


def test_the_real_library_loads_and_answers():
    version, folder = wheel()
    seen = json.loads(
        run_python("""
import ctypes, json
from aiocoll_nccl import _finding, _library

library = _library.load()  # It looks up every symbol.
def failure(*call):
    try:
        library.call(*call)
    except _library.NcclError as error:
        return [error.code, str(error)]
library.call("ncclGroupStart")
print(json.dumps({
    "path": library.path,
    "version": _finding.spell(library.version),
    "ids": [library.new_unique_id().hex() for _ in range(2)],
    "paired": failure("ncclGroupEnd"),
    "unpaired": failure("ncclGroupEnd"),
    "null": failure("ncclCommGetAsyncError", None, ctypes.byref(ctypes.c_int())),
    "remote": str(library.error("an operation", 6)),
}))
""")
    )
    assert seen["path"] == str(folder / "lib" / "libnccl.so.2")
    assert version.startswith(seen["version"])
    first, second = map(bytes.fromhex, seen["ids"])
    assert len(first) == 128 and first != second
    assert first.rstrip(b"\0").count(0), "the id goes on after a NUL"
    assert seen["paired"] is None
    assert seen["unpaired"][0] == 5 and "invalid usage" in seen["unpaired"][1]
    assert seen["null"][0] == 4 and "comm argument is NULL" in seen["null"][1]
    assert "remote process exited" in seen["remote"]


def test_without_a_driver_the_error_says_so():
    wheel()
    printed = run_python("""
import ctypes
import aiocoll
from aiocoll.backend import Context, Gpu
from aiocoll_nccl import NcclBackend

try:
    ctypes.CDLL("libcuda.so.1")
except OSError:
    print(aiocoll.backends()["nccl"].reason)
    assert NcclBackend.unavailable() is None
    assert "libnccl" not in open("/proc/self/maps").read(), "asking must not load it"
    place = dict(rank=0, world_size=1, hosts=[b""], address="127.0.0.1")
    gpu = Gpu(ordinal=0, uuid=b"", stream=0)
    try:
        NcclBackend(Context(**place, exchange=lambda data: [data], gpu=gpu))
    except RuntimeError as error:
        print(error)
""")
    if not printed:
        pytest.skip("this machine has a driver")
    assert printed.startswith("no NVIDIA driver") and "Install one" in printed
    assert "ncclCommInitRankConfig failed with NCCL error 1" in printed
    assert "Check that the driver is new enough" in printed
