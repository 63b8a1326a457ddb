"""``make gpu-wheels``: what `make test-gpu` needs on a machine with no network.

Run it with the release of Python that the other machine has.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from gpu_setup import ROOT, WHEELS, native_in, project, wheels_for

# With it the conformance suite checks bfloat16 and float8 too.
_ALSO = ["ml_dtypes"]
_GLIBC = range(17, 29)  # Up to 2.28, which the wheels of torch need too.


def pip(*arguments):
    if subprocess.call([sys.executable, "-m", "pip", "--quiet", *arguments]):
        sys.exit(f"pip {arguments[0]} failed.")


def download(folder, cpu):
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
    options = ["--only-binary=:all:", *(f"--platform={tag}_{cpu}" for tag in tags)]
    pip("download", *options, f"--dest={folder}", *project()["dependencies"], *_ALSO)


def build_native(folder):
    with tempfile.TemporaryDirectory() as scratch:
        pip("wheel", "--no-deps", f"--wheel-dir={scratch}", ROOT)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            (module,) = (name for name in wheel.namelist() if name.endswith(".so"))
            folder.mkdir()
            (folder / Path(module).name).write_bytes(wheel.read(module))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", default="x86_64", help="the other machine's, as `uname -m` says")
    cpu = parser.parse_args().cpu
    gathered = wheels_for(WHEELS, cpu)
    native = native_in(gathered)
    # Two releases of a wheel would be unpacked over each other. Only the module is slow to get.
    for path in [*WHEELS.glob("*/*"), *WHEELS.glob("*")]:
        if path not in (gathered, native):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    download(gathered, cpu)
    if (sys.platform, platform.machine()) != ("linux", cpu):
        print("The other machine is of another kind, so it will build aiocoll._native itself.")
    elif not native.exists():
        build_native(native)
    size = sum(path.stat().st_size for path in WHEELS.rglob("*"))
    print(f"Take {WHEELS.name} ({size / 2**20:.0f} MiB) along with the checkout.")


if __name__ == "__main__":
    main()
