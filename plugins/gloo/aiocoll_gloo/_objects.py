"""Finds the C++ objects of torch and Gloo, for what their Python classes leave out.

An object is recognised by its virtual table before it is used.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from mmap import PAGESIZE
from pathlib import Path

import torch

WORD = ctypes.sizeof(ctypes.c_void_p)
MOST_WORDS = 64
"""How far into an object anything is looked for."""

_FOLDER = Path(torch.__file__).parent / "lib"
# Some distributions keep it elsewhere. It is loaded already, so its name alone finds it then.
library = ctypes.CDLL(str(next(_FOLDER.glob("libtorch_cpu.*"), "libtorch_cpu.so")))


def table(name: str) -> int | None:
    """What the objects of a class have as their first word, if this build has the class."""
    symbol = getattr(library, f"_ZTVN{name}E", None)
    return None if symbol is None else (ctypes.cast(symbol, ctypes.c_void_p).value or 0) + 2 * WORD


def read(address: int, words: int) -> list[int]:
    """Copy through the kernel, so that a wrong address gives zeros and no crash."""
    data, size = b"", words * WORD
    with suppress(OSError):
        source, sink = os.pipe()
        try:
            while len(data) < size:  # A page at a time, since the next may not exist.
                at = address + len(data)
                part = ctypes.c_char * min(size - len(data), PAGESIZE - at % PAGESIZE)
                data += os.read(source, os.write(sink, part.from_address(at)))
        finally:
            os.close(source)
            os.close(sink)
    return memoryview(data.ljust(size, b"\0")).cast("P").tolist()


def address_of(wrapper: object) -> int:
    """That of the C++ object behind one of torch's Python objects, or else 0."""
    # pybind11 puts the object's address after the header, and then the smart pointer to it.
    address, holder = (ctypes.c_void_p * 2).from_address(id(wrapper) + object.__basicsize__)
    return address if address and address == holder else 0


def members(owner: int, name: str) -> Iterator[int]:
    """The objects of a class that ``owner`` seems to point to. Unused bytes may point anywhere."""
    wanted = table(name)
    for word in read(owner, MOST_WORDS) if wanted else ():
        if word > PAGESIZE and word % WORD == 0 and read(word, 1) == [wanted]:
            yield word
