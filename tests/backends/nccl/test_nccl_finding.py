"""Which library is loaded, and the refusals. Each case needs a process of its own."""

import pytest
from nccl_helpers import run_python

NAME = "libnccl.so.2"


@pytest.fixture
def outcome(tmp_path, driver_folder):
    """The version that loads when only ``site`` may hold a wheel, or why none does."""

    def run(before="", **variables):
        code = f"""
import ctypes, sys
from aiocoll_nccl import NcclBackend, _finding, _library

sys.path[:] = [{str(tmp_path / "site")!r}]
{before}
try:
    print(NcclBackend.unavailable() or _library.load().version)
except _finding.Unusable as error:
    print("on opening:", error)
"""
        folders = f"{driver_folder}:{tmp_path / 'system'}"
        return run_python(code, LD_LIBRARY_PATH=folders, **variables).strip()

    return run


@pytest.fixture
def install(tmp_path, build_nccl):
    def run(*releases):
        build_nccl(tmp_path / "site/nvidia/nccl/lib" / NAME, 22802)
        for release in releases:
            (tmp_path / f"site/nvidia_nccl_{release}.dist-info").mkdir()

    return run


def test_the_order_of_preference(tmp_path, outcome, install, build_nccl):
    build_nccl(tmp_path / "system" / NAME, 22801)
    assert outcome() == "22801"
    install("cu12-2.28.2")
    assert outcome() == "22802"
    torchs = build_nccl(tmp_path / "torch" / NAME, 22803)
    import_torch = f"ctypes.CDLL({str(torchs)!r})"
    assert outcome(import_torch) == "22803"
    given = build_nccl(tmp_path / "given" / NAME, 22804)
    assert outcome(AIOCOLL_NCCL_LIBRARY=given) == "22804"
    assert outcome(import_torch, AIOCOLL_NCCL_LIBRARY=torchs) == "22803"
    refusal = outcome(import_torch, AIOCOLL_NCCL_LIBRARY=given)
    assert f"a second NCCL beside {torchs}" in refusal and "Unset it" in refusal


def test_no_nccl(outcome):
    said = outcome()
    if said.isdigit():
        pytest.skip("this system has an NCCL of its own")
    assert f"there is no {NAME}" in said and "`cu12` or `cu13` extra" in said


def test_both_wheels(outcome, install):
    install("cu12-2.28.2", "cu13-2.28.9")
    assert "pip uninstall nvidia-nccl-cu12 nvidia-nccl-cu13" in outcome()


def test_an_old_wheel_is_refused_without_loading_it(outcome, install):
    install("cu12-2.21.5.post1")
    said = outcome()
    assert "is NCCL 2.21.5, and 2.26.2 or later is needed. Upgrade" in said
    assert not said.startswith("on opening")


@pytest.mark.parametrize(("code", "version"), [(22601, "2.26.1"), (2708, "2.7.8")])
def test_an_old_library(tmp_path, outcome, build_nccl, code, version):
    build_nccl(tmp_path / "system" / NAME, code)
    assert f"is NCCL {version}, and 2.26.2 or later is needed" in outcome()


def test_a_variable_that_names_something_else(tmp_path, outcome, driver_folder):
    assert "is not a file; set it to" in outcome(AIOCOLL_NCCL_LIBRARY=tmp_path)
    for other in __file__, driver_folder / "libcuda.so.1":
        assert "does not load as NCCL" in outcome(AIOCOLL_NCCL_LIBRARY=other)
