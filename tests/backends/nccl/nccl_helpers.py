"""Finds the real wheel, and asks a compiler what a header declares."""

import ctypes
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

HERE = Path(__file__).parent

_PROBE = """
#include <cstddef>
#include <cstdio>
#include <type_traits>
template <class T> void kind() {
  printf(" %c%zu", std::is_pointer_v<T> ? 'p' : std::is_class_v<T> ? 's' : 'i', sizeof(T));
}
template <class R, class... A> void show(R (*)(A...)) { kind<R>(), (kind<A>(), ...), puts(""); }
"""


def wheel():
    for name in "nvidia-nccl-cu12", "nvidia-nccl-cu13":
        for found in metadata.distributions(name=name):
            return found.version, Path(found.locate_file("nvidia/nccl"))
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    give_up("the NCCL wheel is not installed; `make dev` installs it")


def ask(folder, header, flags, functions, numbers):
    """The kinds of each function's result and arguments, and the value of each expression."""
    # A name that is a macro stands for a versioned symbol, which is then the one to ask for.
    lines = [f"#ifdef {name}\n#error {name} is a macro\n#endif" for name in functions]
    lines += [f"show(decltype(&{name})());" for name in functions]
    lines += [f'printf("%lld\\n", (long long)({number}));' for number in numbers]
    body = "\n".join(lines)
    (folder / "probe.cpp").write_text(f"#include <{header}>\n{_PROBE}int main() {{\n{body}\n}}")
    command = ["c++", "-std=c++17", *flags, folder / "probe.cpp", "-o", folder / "probe"]
    subprocess.run(command, check=True, timeout=60)
    answers = iter(subprocess.check_output([folder / "probe"], text=True, timeout=10).splitlines())
    return (
        {name: next(answers).split() for name in functions},
        {number: int(next(answers)) for number in numbers},
    )


def kinds(types):
    """The same spelling as `ask`'s, for ctypes' types."""

    def letter(kind):
        if issubclass(kind, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p):
            return "p"
        return "s" if issubclass(kind, ctypes.Structure) else "i"

    return [f"{letter(kind)}{ctypes.sizeof(kind)}" for kind in types]


def layout(structure, name):
    """Expressions in C, and the values that they have if the header agrees."""
    expected = {}
    for field, _ in structure._fields_:
        expected[f"offsetof({name}, {field})"] = getattr(structure, field).offset
        expected[f"sizeof({name}::{field})"] = getattr(structure, field).size
    return expected


def build(library, *arguments):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *arguments, "-o", library]
    subprocess.run(command, check=True, timeout=60)
    return library


def run_python(code, **variables):
    env = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-c", code]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout
