"""Device memory: addresses that the host cannot read, with their bytes kept elsewhere."""

import bisect
import ctypes
import importlib
import math
import mmap
from collections import Counter, defaultdict, namedtuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

POISON = 0xDB
_SIZE = 32 << 30
_UNRESERVED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000

_Access = namedtuple("_Access", "view low high writing stream tick label")


class Block:
    def __init__(self, address, capacity, device):
        self.address, self.capacity, self.device = address, capacity, device
        self.nbytes, self.live, self.of_driver = 0, False, False
        self.accesses = []


class _Region:
    def __init__(self, address, nbytes):
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def dtype_named(name):
    """Importing ml_dtypes takes longer than most tests, so it is left until it is needed."""
    if name.startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def host_bytes(address, nbytes):
    return np.asarray(_Region(address, nbytes))


class Memory:
    def __init__(self):
        self._forbidden = mmap.mmap(-1, _SIZE, _UNRESERVED, prot=mmap.PROT_READ)
        self._base = np.frombuffer(self._forbidden, np.uint8).ctypes.data
        _forbid(self._base)
        self._bytes = np.frombuffer(mmap.mmap(-1, _SIZE, _UNRESERVED), np.uint8)
        self._shift = self._bytes.ctypes.data - self._base
        self._top = self._base + 4096
        self._spare = defaultdict(list)
        self.reserved = Counter()
        """For each device, the bytes that are in use or in an array library's cache."""
        self.limits = defaultdict(lambda: math.inf)
        self.blocks = []
        self.pinned = {}

    def allocate(self, nbytes, stream, of_driver):
        """A block that was freed on this stream is taken again at once, as by torch and CuPy."""
        capacity = max(512, 1 << (nbytes - 1).bit_length())
        spare = self._spare[stream.device, of_driver, stream.handle, capacity]
        if of_driver or not spare:
            self._reserve(capacity, stream.device, of_driver)
        if spare:
            block = spare.pop()
        elif self._top + capacity > self._base + _SIZE:
            raise MemoryError("the simulated GPUs are out of memory")
        else:
            block = Block(self._top, capacity, stream.device)
            self._top += capacity + 512
            self.blocks.append(block)
            self.view(block.address, min(nbytes, 1 << 20)).fill(POISON)
        block.nbytes, block.live, block.of_driver = nbytes, True, of_driver
        return block

    def free(self, block, stream):
        block.live = False
        self._spare[block.device, block.of_driver, stream.handle, block.capacity].append(block)
        self.reserved[block.device] -= block.capacity * block.of_driver

    def empty_cache(self, device):
        for key, blocks in self._spare.items():
            if key[:2] == (device, False):
                self.reserved[device] -= sum(each.capacity for each in blocks)
                blocks.clear()

    def _reserve(self, capacity, device, of_driver):
        """A library gives up its cache before it fails. The driver cannot make it do so."""
        if self.reserved[device] + capacity > self.limits[device] and not of_driver:
            self.empty_cache(device)
        if self.reserved[device] + capacity > self.limits[device]:
            raise MemoryError(f"out of memory on cuda:{device}, allocating {capacity} bytes")
        self.reserved[device] += capacity

    def pin(self, nbytes):
        array = np.frombuffer(mmap.mmap(-1, nbytes, _UNRESERVED), np.uint8)
        self.pinned[array.ctypes.data] = array
        return array.ctypes.data

    def is_pinned(self, address):
        return any(0 <= address - start < len(each) for start, each in self.pinned.items())

    def on_device(self, address):
        return 0 <= address - self._base < _SIZE

    def find(self, address):
        index = bisect.bisect(self.blocks, address, key=lambda block: block.address)
        block = self.blocks[index - 1] if index else None
        return block if block and address < block.address + block.capacity else None

    def view(self, address, nbytes):
        """The bytes at any address, of the device or the host."""
        if not nbytes:
            return self._bytes[:0]
        return host_bytes(address + self._shift * self.on_device(address), nbytes)

    def address_of(self, view):
        return view.ctypes.data - self._shift

    def touch(self, view, writing, stream, label, clock, seen):
        """Note an access, and list what is wrong with it."""
        low, high = (each - self._shift for each in byte_bounds(view))
        if not view.size or not self.on_device(low):
            return []
        block, who = self.find(low), f"{label} on {stream.name}"
        if block is None or not block.live:
            return [f"use after free: {who} uses memory that is not allocated"]
        if high > block.address + block.nbytes:
            return [f"{who} runs past the end of an allocation of {block.nbytes} bytes"]
        if block.device != stream.device:
            return [f"{who} uses memory of cuda:{block.device}"]
        faults, kept, dense = [], [], view.flags.forc
        for old in block.accesses:
            if seen.get(old.stream.handle, 0) >= old.tick:
                continue
            if clock.get(old.stream.handle, 0) >= old.tick:
                if dense and low <= old.low and old.high <= high and writing >= old.writing:
                    continue  # Whatever races with that one races with this.
            elif (writing or old.writing) and np.shares_memory(view, old.view):
                faults.append(f"race: nothing orders {who} after {old.label} on {old.stream.name}")
            kept.append(old)
        kept.append(_Access(view, low, high, writing, stream, clock[stream.handle], label))
        block.accesses = kept
        return faults


def _forbid(address):
    if ctypes.pythonapi.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(_SIZE), 0):
        raise OSError("cannot protect the simulated device memory")
