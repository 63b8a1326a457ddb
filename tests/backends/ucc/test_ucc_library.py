"""Finding libucc, its binary interface, and what loading it does to the process."""

import os
import subprocess
from pathlib import Path

import pytest
from aiocoll_ucc import UccBackend, _finding

import aiocoll
from aiocoll.testing import Ranks, local_groups


def compile_c(source, target, *options):
    command = [os.environ.get("CC", "cc"), "-x", "c", "-", "-o", target, *options]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)


def declared():
    """Each C expression that the binding depends on, with the value that it assumes."""
    from aiocoll_ucc import _abi

    ffi = _abi.ffi
    values = {name: value for name, value in vars(_abi).items() if name.startswith("UCC_")}
    renamed = {"cpu": "host", "broadcast": "bcast", "and": "band", "or": "bor", "xor": "bxor"}
    tables = {
        "MEMORY_TYPE": _abi.MEMORY_TYPES,
        "COLL_TYPE": _abi.COLLECTIVES,
        "OP": _abi.REDUCTIONS,
        "DT": _abi.DTYPES,
    }
    for prefix, table in tables.items():
        for name, value in table.items():
            values[f"UCC_{prefix}_{renamed.get(name, name).upper()}"] = value

    def add_fields(struct, kind, path, base):
        for name, field in kind.fields:
            values[f"offsetof({struct}, {path}{name})"] = base + field.offset
            values[f"sizeof((({struct} *)0)->{path}{name})"] = ffi.sizeof(field.type)
            if field.type.kind in ("struct", "union"):
                add_fields(struct, field.type, f"{path}{name}.", base + field.offset)

    for struct in ffi.list_types()[0]:
        values[f"sizeof({struct})"] = ffi.sizeof(struct)
        add_fields(struct, ffi.typeof(struct), "", 0)
    return values


def test_every_layout_and_constant_is_the_headers(tmp_path):
    values = declared()
    assert "offsetof(ucc_coll_args_t, dst.info.mem_type)" in values
    lines = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in values)
    include = Path(_finding.find_library()).parent.parent / "include"
    source = f"#include <stddef.h>\n#include <ucc/api/ucc.h>\nint main(void) {{\n{lines}}}"
    compile_c(source, tmp_path / "layout", f"-I{include}")
    printed = subprocess.check_output([tmp_path / "layout"], timeout=10).split()
    assert dict(zip(values, map(int, printed), strict=True)) == values


def test_the_variable_comes_before_conda_and_conda_before_the_loader(tmp_path, monkeypatch):
    paths = [tmp_path / name / "lib/libucc.so.1" for name in ("given", "conda", "loader")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    names = "AIOCOLL_UCC_LIBRARY", "CONDA_PREFIX", "LD_LIBRARY_PATH"
    for name, value in zip(names, (paths[0], tmp_path / "conda", paths[2].parent), strict=True):
        monkeypatch.setenv(name, str(value))
    for name, path in zip(names, paths, strict=True):
        assert _finding.find_library() == str(path)
        monkeypatch.delenv(name)


def test_a_missing_or_broken_library_is_explained(tmp_path, monkeypatch):
    library = tmp_path / "libucc.so.1"
    monkeypatch.setenv("AIOCOLL_UCC_LIBRARY", str(library))
    assert f"AIOCOLL_UCC_LIBRARY={library} is not a file" in UccBackend.unavailable()
    library.write_text("not a library")
    with pytest.raises(aiocoll.BackendError, match="does not load as UCC"):
        local_groups(2, backend="ucc").wait()


def test_an_unknown_version_is_refused_by_the_library_or_sooner_by_its_header(
    tmp_path, monkeypatch
):
    library, header = tmp_path / "lib/libucc.so.1", tmp_path / "include/ucc/api/ucc_version.h"
    library.parent.mkdir()
    source = "void ucc_get_version(int *a, int *b, int *c) { *a = 2; *b = 7; *c = 0; }"
    compile_c(source, library, "-shared", "-fPIC")
    monkeypatch.setenv("AIOCOLL_UCC_LIBRARY", str(library))
    reason = "is UCC 2.7, whose binary interface is not known"
    with pytest.raises(aiocoll.BackendError, match=reason):
        local_groups(2, backend="ucc").wait()
    header.parent.mkdir(parents=True)
    header.write_text("#define UCC_API_MAJOR 2\n#define UCC_API_MINOR 7\n")
    assert reason in UccBackend.unavailable()
    header.unlink()
    header = tmp_path / "include/ucp/api/ucp_version.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define UCP_API_MAJOR 1\n#define UCP_API_MINOR 14\n")
    assert "runs on UCX 1.14" in UccBackend.unavailable()


def test_asking_whether_it_is_available_loads_nothing():
    source = """
        import sys, aiocoll_ucc
        reason = aiocoll_ucc.UccBackend.unavailable()
        print(reason, "cffi" in sys.modules, "libucc" in open("/proc/self/maps").read())
    """
    assert Ranks.run(source, 1) == ["None False False\n"]


def test_signal_handlers_and_the_environment_stay_as_they_were():
    source = """
        import ctypes, faulthandler, os, signal, subprocess, aiocoll, numpy as np

        def state():
            action, handlers = (ctypes.c_size_t * 32)(), {}
            for number in range(1, 32):
                assert ctypes.CDLL(None).sigaction(number, None, action) == 0
                handlers[number] = action[0]
            return handlers, dict(os.environ), sorted(subprocess.check_output("env").splitlines())

        faulthandler.enable()
        signal.signal(signal.SIGHUP, print)
        before = state()
        with aiocoll.join(backend="ucc") as group:
            assert group.allreduce(np.ones(1)).wait() == 2
            assert state() == before
        assert state() == before
    """
    assert Ranks.run(source, 2, env={"UCC_THROTTLE_PROGRESS": "7"}) == ["", ""]
