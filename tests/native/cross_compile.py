"""Compiles the native core for the systems that the tests do not run on. It links nothing."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/cross"
TARGETS = ["aarch64-macos", "x86_64-macos", "aarch64-linux-gnu"]
# Their private names are also those of other files.
APART = ("module", "network_log")
KERNELS = {
    "portable": [],
    "avx2": ["-mavx2", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}


def gather_headers():
    """This Python's headers stand in for the target's. All are 64-bit and little-endian."""
    python = Path(sysconfig.get_path("include"))
    shutil.copytree(python, BUILD / "python", dirs_exist_ok=True)
    # Debian's pyconfig.h picks one by the target, and only this machine's is installed.
    own = python.parent / (sysconfig.get_config_var("MULTIARCH") or "") / python.name / "pyconfig.h"
    if own.exists():
        shutil.copy2(own, BUILD / "python")
    # A NumPy that was built on Linux asks for this.
    (BUILD / "macos").mkdir(exist_ok=True)
    (BUILD / "macos/endian.h").write_text("#include <machine/endian.h>\n")


def gather_sources():
    """Most files become one unit, since reading the standard headers is most of the work."""
    sources = sorted(ROOT.glob("native/*/*.cpp"))
    lines = (f'#include "{each}"\n' for each in sources if each.stem not in (*APART, "kernels"))
    (BUILD / "core.cpp").write_text("".join(lines))
    return [BUILD / "core.cpp", *(each for each in sources if each.stem in APART)]


def units(target, sources):
    for source in sources:
        yield target, source, source.stem, []
    for name in KERNELS if target.startswith("x86_64") else ["portable"]:
        flags = [f"-DKERNELS={name}", "-Wno-psabi", *KERNELS[name]]
        yield target, ROOT / "native/reduce/kernels.cpp", name, flags


def compiles(unit):
    target, source, name, flags = unit
    headers = [BUILD / "python", np.get_include(), *[BUILD / "macos"] * target.endswith("macos")]
    command = [
        *(sys.executable, "-m", "ziglang", "c++", "-target", target, "-std=c++17", "-O0", "-g0"),
        *("-fno-sanitize=undefined", "-Wall", "-Wextra", "-Werror", *flags, f"-I{ROOT}/native"),
        *(f"-isystem{folder}" for folder in headers),
        *("-c", source, "-o", BUILD / f"{target}-{name}.o"),
    ]
    environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": f"{BUILD}/cache"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        print(f"For {target}:\n{result.stderr}", file=sys.stderr)
    return not result.returncode


if __name__ == "__main__":
    gather_headers()
    sources = gather_sources()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(compiles, [u for each in TARGETS for u in units(each, sources)]))
    if not all(results):
        sys.exit(1)
    print(f"The native core compiles for {', '.join(TARGETS)}")
