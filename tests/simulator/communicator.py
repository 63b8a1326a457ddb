"""A communicator's state: who has connected, what is in progress, and what has arrived."""

import os
import time
from collections import Counter, defaultdict

from .driver import uuid_of
from .machine import machine
from .order import LaunchOrder
from .tasks import Kernel
from .wire import Wire

IN_PROGRESS = 7
# A launch in progress reaches its stream after a few polls, or after this long without.
_UNPOLLED_SECONDS = 0.05
_orders = defaultdict(LaunchOrder)


class Communicator:
    """Use it under the machine's lock."""

    last_error = ""

    def __init__(self, name, rank, size, device, blocking):
        self.rank, self.size, self.device, self.blocking = rank, size, device, blocking
        self.name, self.launching = name, False
        self.inbox, self.counts = {}, Counter()
        self.error, self.busy = 0, ""
        self.aborted = self.running = self.finalized = False
        self.inside = self.last = self._job = None
        self._connected = set()
        self._polls = 0
        self._wire = Wire(name, rank, size, self._deliver)
        place = (os.environ.get("NCCL_HOSTID"), uuid_of(device))
        for peer in range(size):
            self.post(peer, "hello", None, (place, size, machine.options.nccl))
        self._begin("init waits for the other ranks", self._greeted, self._admit)

    def __str__(self):
        return f"the communicator of rank {self.rank} of {self.size}"

    @property
    def state(self):
        return self.error or (IN_PROGRESS if self.busy else 0)

    def post(self, peer, topic, key, value=None):
        self._wire.post(peer, (topic, key, value))

    def fail(self, code, text):
        self.error = self.error or code
        Communicator.last_error = text
        machine.wake()

    def poll(self):
        if self._job:
            self._polls -= 1
            self._job()
        return self.state

    def launch(self, tasks, stream):
        needed = set()
        for task in tasks:
            task.number()
            if task.connection not in self._connected:
                needed.update((peer, "connect", task.connection) for peer in task.peers)
        if needed:
            machine.may_block("a first launch, which waits for its peers,")
        self._take_turn(tasks)
        for message in needed:
            self.post(*message)
        self._connected.update(task.connection for task in tasks)
        kernel = Kernel(self, tasks)

        def enqueue():
            stream.launching -= 1
            self.launching = False
            if self.aborted or self.error:
                return
            machine.kernels.append([task.label for task in tasks])
            self.last = machine.enqueue(
                stream,
                kernel.label,
                kernel.run,
                reads=[task.source for task in tasks if task.source is not None],
                writes=[task.target for task in tasks if task.target is not None],
                after=[self.last],
            )
            self.last.waits_for = kernel.waits_for
            for other in self._neighbours():
                if other.last and not self.last.follows(other.last):
                    machine.violate(
                        f"launch order: nothing orders {kernel.label} after another "
                        f"communicator's {other.last.label} on cuda:{self.device}"
                    )

        stream.launching += 1
        self.launching = True
        self._begin(
            f"{kernel.label} waits for its peers to connect",
            lambda: needed <= self.inbox.keys(),
            enqueue,
            machine.options.launch_seconds,
        )

    def finalize(self):
        self.finalized = True
        self._begin("finalize waits for its kernels", self.drained, lambda: None)

    def drained(self):
        return not self.last or self.last.done or bool(machine.sticky)

    def abort(self):
        self._stop()
        # It frees memory, and so waits for its kernels, and for whatever is ahead of them.
        machine.lock.wait_for(self.drained)
        self._wire.close()

    def close(self):
        self._stop()
        self._wire.close()

    def _stop(self):
        self.aborted = True
        self.poll()
        _orders[self.device].forget(self)
        machine.wake()

    def _neighbours(self):
        others = machine.communicators.values()
        return [each for each in others if each.device == self.device and each is not self]

    def _take_turn(self, tasks):
        if any(other.launching for other in self._neighbours()):
            machine.violate(f"launch order: two communicators launch at once on cuda:{self.device}")
        if earlier := _orders[self.device].add(tasks):
            for task in tasks:
                for peer in set(task.peers) - {self.rank}:
                    self.post(peer, "order", task.name, earlier)

    def _compare_order(self, earlier, later):
        ranks = {each.name: each.rank for each in self._neighbours()}
        shared = [
            (name, channel, number)
            for name, channel, number in earlier
            if name in ranks and (channel == "collective" or ranks[name] in channel)
        ]
        _orders[self.device].claim(shared, later)

    def _begin(self, what, ready, then, seconds=0):
        earliest = time.monotonic() + seconds

        def job():
            if self._job is job:
                due = earliest + (_UNPOLLED_SECONDS if self._polls > 0 else 0)
                if not (self.aborted or self.error or (ready() and machine.alarm(due))):
                    return False
                self._job, self.busy = None, ""
                then()
            return True

        self._job, self.busy = job, what
        self._polls = 0 if self.blocking else machine.random.choice((0, 1, 2, 2))
        if not job():
            machine.chores.append(job)
            machine.wake()
        if self.blocking:
            machine.may_block("a call on a blocking communicator")
            machine.lock.wait_for(lambda: not self.busy)

    def _greeted(self):
        return all((peer, "hello", None) in self.inbox for peer in range(self.size))

    def _admit(self):
        if self._greeted():
            hellos = [self.inbox[peer, "hello", None] for peer in range(self.size)]
            if len({hello[1:] for hello in hellos}) > 1:
                self.fail(5, "Mismatched NCCL version or number of ranks detected")
            elif len({hello[0] for hello in hellos}) < self.size:
                self.fail(5, "Duplicate GPU detected : two ranks are both on one CUDA device")

    def _deliver(self, peer, message):
        with machine.lock:
            if message is not None:
                topic, key, value = message
                if topic == "order":
                    self._compare_order(value, key)
                else:
                    self.inbox[peer, topic, key] = value
            elif machine.options.notices_deaths and (peer, "bye", None) not in self.inbox:
                self.fail(6, f"Connection closed by remote peer {peer}")
            machine.wake()
