"""The simulated GPUs of one process: streams, their scheduler, and the order of their work."""

import _thread
import asyncio
import itertools
import math
import os
import random
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from .memory import POISON, Memory


@dataclass
class Options:
    devices: int = 2
    seed: int = 0
    libraries: tuple = ("cupy",)
    """The stand-ins to provide: "cupy", "torch". Gloo needs the real torch."""
    driver: bool = True
    nccl: int | None = 22809
    """NCCL's version, or None if it cannot be loaded."""
    missing: tuple = ()
    """Symbols that the libraries lack."""
    launch_seconds: float = 0
    """How long every NCCL launch stays in progress, at least."""
    call_seconds: float = 0
    """How long every call on a communicator takes."""
    abort_seconds: float = 0
    notices_deaths: bool = False
    """Whether a dead peer gives error 6, as over sockets, or silence, as over NVLink."""
    buffers_sends: bool = False
    """Whether a send, and a broadcast on its root, ends before it is received."""
    stall_seconds: float = 10
    log: str = ""
    """A file to which violations are appended at once."""


class Work:
    """An item on a stream. ``run`` returns False for as long as it has not ended."""

    def __init__(self, label, run, after, clock):
        self.label, self.run, self.after, self.clock = label, run, after, clock
        self.done = False
        self.waits_for = lambda: "its own end"

    def follows(self, other):
        return all(self.clock.get(key, 0) >= tick for key, tick in other.clock.items())


class Stream:
    def __init__(self, handle, device, *, blocking, name, of_driver=False):
        self.handle, self.device, self.blocking = handle, device, blocking
        self.name, self.of_driver = f"{name} of cuda:{device}", of_driver
        self.queue = deque()
        self.last = None
        self.allowance = math.inf
        self.capturing = False
        self.launching = 0


class _Thread:
    def __init__(self):
        self.contexts = []
        self.capture_mode = 0
        self.streams = {}
        self.depth = 0
        self.grouped = []
        self.group_error = 0


def spawn(job, *arguments):
    """Start a daemon thread, even under the machine's lock.

    `Thread.start` waits for the new thread, where the garbage collector may first free an array,
    which takes that lock.
    """
    return _thread.start_new_thread(job, arguments)


def _merge(clock, other):
    for key, tick in other.items():
        if clock.get(key, 0) < tick:
            clock[key] = tick


class Machine:
    """Hold ``lock`` to use it.

    Clocks are set when work is queued, so a race shows whatever the schedule. The host has one
    clock for all its threads, since Python's own locks cannot be seen from here.
    """

    def start(self, options):
        self.options = options
        self.pid = os.getpid()
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)
        self.random = random.Random(options.seed)
        self.memory = Memory()
        self._threads = defaultdict(_Thread)
        self.contexts = set()
        """The devices on which this process has a context."""
        self.handles = itertools.count(0x7A00_0000_1000, 16)  # A truncated one is unknown.
        self.streams, self.events, self.communicators = {}, {}, {}
        self.legacy = [
            self.new_stream(n, True, "the legacy stream") for n in range(options.devices)
        ]
        self.violations, self.kernels = [], []
        self.calls, self.faults, self.sticky = Counter(), {}, 0
        self.seen = {}
        self.chores = []
        """Each is called until it returns True, and may set an `alarm`."""
        self._busy, self._alarm, self._scheduler = [], math.inf, None

    @property
    def thread(self):
        """Not a `threading.local`, which a native thread loses at the end of each call."""
        return self._threads[threading.get_native_id()]

    def _new_lock(self):
        self.lock = threading.Condition(threading.RLock())

    def violate(self, text):
        if text not in self.violations:
            self.violations.append(text)
            print(f"simulator: {text}", file=sys.stderr, flush=True)
            if self.options.log:
                with open(self.options.log, "a") as log:
                    print(text, file=log)

    def may_block(self, what):
        trio = getattr(sys.modules.get("trio"), "lowlevel", None)
        if asyncio._get_running_loop() or (trio and trio.in_trio_run()):
            self.violate(f"{what} can block, and was called on an event loop")

    def new_stream(self, device, blocking, name, of_driver=False):
        handle = next(self.handles)
        stream = Stream(handle, device, blocking=blocking, name=name, of_driver=of_driver)
        self.streams[handle] = stream
        return stream

    def stream_of(self, stream, device):
        handle = getattr(stream, "_handle", stream)
        if not handle or handle == 1:
            return self.legacy[device]
        if handle == 2:
            if device not in self.thread.streams:
                self.thread.streams[device] = self.new_stream(device, True, "a per-thread stream")
            return self.thread.streams[device]
        return self.streams[handle]

    def enqueue(self, stream, label, run=None, *, reads=(), writes=(), after=()):
        """``reads`` and ``writes`` are views of `Memory`, which keep no allocation alive."""
        if stream.capturing:
            self.violate(f"{label} was captured into a graph on {stream.name}")
        if stream.launching:
            self.violate(f"{label} overtook an NCCL launch in progress on {stream.name}")
        after = [*after, stream.last]
        if stream is self.legacy[stream.device]:
            others = list(self.streams.values())
            after += [s.last for s in others if s.blocking and s.device == stream.device]
        elif stream.blocking:
            after.append(self.legacy[stream.device].last)
        after = [each for each in after if each]
        clock = dict(self.seen)
        for each in after:
            _merge(clock, each.clock)
        clock[stream.handle] = clock.get(stream.handle, 0) + 1
        for views, writing in ((reads, False), (writes, True)):
            for view in views:
                for fault in self.memory.touch(view, writing, stream, label, clock, self.seen):
                    self.violate(fault)
        stream.last = Work(label, run, [each for each in after if not each.done], clock)
        stream.queue.append(stream.last)
        if stream not in self._busy:
            self._busy.append(stream)
        self.wake()
        return stream.last

    def delay(self, stream, seconds):
        ends = []

        def run():
            ends.append(time.monotonic() + seconds)
            return self.alarm(ends[0])

        self.enqueue(stream, "a slow kernel", run)

    def alarm(self, when):
        """Whether that time has come. If not, the scheduler looks again then."""
        if time.monotonic() >= when:
            return True
        self._alarm = min(self._alarm, when)
        return False

    def observe(self, work):
        """Whether it is done. If so, all that the host queues from now on follows it."""
        if work and work.done:
            _merge(self.seen, work.clock)
        return not work or work.done

    def wait(self, work):
        self.lock.wait_for(lambda: self.observe(work) or self.sticky)

    def allocate(self, nbytes, stream, of_driver=False):
        self.contexts.add(stream.device)
        block = self.memory.allocate(nbytes, stream, of_driver)
        if of_driver:  # It does not exist until the stream gets there.
            self._poison(block, stream, "an allocation")
        return block

    def free(self, block, stream, also_used_on=(), exiting=sys.is_finalizing):
        def free():
            if also_used_on:  # The allocator waits for them all, and none waits for it.
                waiting = self.new_stream(stream.device, False, "the allocator")
                self._poison(block, waiting, "a free", [s.last for s in (stream, *also_used_on)])
                del self.streams[waiting.handle]
                self.memory.free(block, waiting)
            else:
                self._poison(block, stream, "a free")
                self.memory.free(block, stream)
            return True

        if exiting() or os.getpid() != self.pid:  # A thread that is gone may hold the lock.
            return
        if self.lock._is_owned():  # The garbage collector has interrupted the simulator.
            self.chores.append(free)
            self.wake()
        else:
            with self.lock:
                free()

    def _poison(self, block, stream, label, after=()):
        view = self.memory.view(block.address, block.nbytes)
        # Neither is work that a capture or a launch could be upset by.
        state = stream.capturing, stream.launching
        stream.capturing, stream.launching = False, 0
        self.enqueue(stream, label, lambda: view.fill(POISON), writes=[view], after=after)
        stream.capturing, stream.launching = state

    def wake(self):
        if self._scheduler is None:
            self._scheduler = spawn(self._schedule)
        self.lock.notify_all()

    def _schedule(self):
        stalled = False
        with self.lock:
            while True:
                self._alarm = math.inf
                if self._advance():
                    stalled = False
                    self.lock.notify_all()
                    if self.random.random() < 0.1:
                        self.lock.wait(1e-4)
                elif self._alarm < math.inf:
                    self.lock.wait(self._alarm - time.monotonic())
                elif stalled or not (self._busy or self.chores):
                    self.lock.wait()
                elif not self.lock.wait(self.options.stall_seconds):
                    stalled = True
                    print(f"simulator: nothing can run\n{self.report()}", file=sys.stderr)

    def _advance(self):
        for chore in list(self.chores):
            if chore():
                self.chores.remove(chore)
                return True
        for stream in () if self.sticky else self.random.sample(self._busy, len(self._busy)):
            work = stream.queue[0]
            if stream.allowance <= 0 or not all(each.done for each in work.after):
                continue
            try:
                if work.run and work.run() is False:
                    continue
            except Exception as error:
                self.violate(f"{work.label} crashed: {error!r}")
            work.done, work.run, work.after, work.waits_for = True, None, (), None
            stream.allowance -= 1
            stream.queue.popleft()
            if not stream.queue:
                self._busy.remove(stream)
            return True
        return False

    def report(self):
        lines = []
        for stream in self._busy:
            work = stream.queue[0]
            before = ", ".join(each.label for each in work.after if not each.done)
            cause = "its release" if stream.allowance <= 0 else before or work.waits_for()
            lines.append(
                f"{stream.name}: {work.label} waits for {cause}, "
                f"with {len(stream.queue) - 1} behind it"
            )
        lines += [f"{each}: {each.busy}" for each in self.communicators.values() if each.busy]
        return "\n".join(lines)

    def leaks(self, pooled):
        return [
            *map(str, self.communicators.values()),
            *(
                s.name
                for s in list(self.streams.values())
                if s.of_driver and s.handle not in pooled
            ),
            *("an event" for each in list(self.events) if each not in pooled),
            *(f"{b.nbytes} bytes" for b in self.memory.blocks if b.live and b.of_driver),
        ]


machine = Machine()
start = machine.start
