"""Native endpoints with no sockets, joined by queues which deliver only when they are told to.

Each `Rank` does what `LogLink`, the control channel and a backend would do. Every record that
reaches a sequencer is also given to the `Model`.
"""

import itertools
import mmap
from collections import defaultdict, deque
from functools import partial

import numpy as np
from matching_model import Model

from aiocoll import _native
from aiocoll._arrays.abridging import abridge
from aiocoll._core.future import WATCH
from aiocoll._core.outcomes import DONE, Done, Received
from aiocoll._log.endpoint import _describe
from aiocoll.backend import Buffer, Call

SLICE = 4 * 2**20 // 8
"""Elements in a slice. Only the first of each is used, so large arrays cost nothing."""


class Made:
    """A call, and what became of it."""

    def __init__(self, owner, kind, key, peer, signature="", ordered=False, slices=1, refused=""):
        self.owner, self.rank = owner, owner.number
        self.kind, self.key, self.peer, self.signature = kind, key, peer, signature
        self.ordered, self.refused = ordered, refused
        self.inlined = ordered or (slices == 1 and owner.world.bypass)
        self.outcome = self.expected = self.sources = None
        self.values = next(owner.world.values) * np.arange(1, slices + 1)
        memory = bytearray(8) if slices == 1 else mmap.mmap(-1, 8 * ((slices - 1) * SLICE + 1))
        self.array = np.frombuffer(memory, "i8")
        self.array[::SLICE] = self.values

    @property
    def succeeded(self):
        return isinstance(self.outcome, Done | Received)

    def finish(self, outcome):
        assert self.outcome is None, "reported twice"
        self.outcome = outcome

    def withdraw(self, reason="withdrawn"):
        owner = self.owner
        if any(call.finish == self.finish and not over for call, _, over, _ in owner.waiting()):
            owner.native.withdraw(self.handle, reason)
            owner.append(partial(owner.world.model.withdraw, self, reason))


class Slice:
    def __init__(self, rank, number, kind, op, peer, inputs, outputs, extent, *flags):
        self.number, self.moved = number, False
        self.ends = {"send": (rank, peer), "recv": (peer, rank)}.get(kind), extent
        self.inputs = [array[:8].view("i8") for array, _ in inputs]
        self.outputs = [array[:8].view("i8") for array, _ in outputs]


class Rank:
    def __init__(self, world, number, size, key_memory):
        self.world, self.number = world, number
        self.native = _native.Endpoint(
            *(-1, number, size, 0, key_memory, 2**16, False, world.bypass, (), "engine", "log"),
            *(DONE, partial(_describe, []), abridge),
        )
        self.waiting = self.native.waiting
        self.hub = 0
        self.known_gone = set()
        self.closed = self.leaving = self.gone = False
        self.records = []
        self.slices = deque()
        self._chores = deque()
        self._sent = {}
        self._has_news = False

    # What its user does.

    def submit(self, kind="allreduce", key=b"", peer=None, signature="x", **options):
        made = Made(self, kind, key, peer, signature, **options)
        buffers = [Buffer(made.array, "int64")]
        sides = ([], buffers) if kind == "recv" else (buffers, [])
        call = Call(kind, *sides, "sum", peer, key, signature, made.finish, made.ordered)
        made.handle = self.native.submit(call, None)
        if outcome := self.native.poll(made.handle, WATCH):
            made.finish(outcome)
        self.append(partial(self.world.model.call, made))
        return made

    def refuse(self, kind="allreduce", key=b"", peer=None):
        self.native.refuse(kind, key, peer, "refused", "bad")
        self.append(partial(self.world.model.call, Made(self, kind, key, peer, refused="bad")))

    def ban(self, key):
        self.native.ban(key)
        self.append(partial(self.world.model.ban, self.number, key))

    def close(self, lost=()):
        """With ``lost``, only the log is closed, and the rank stays in the control channel."""
        if not self.closed:
            self.native.close(lost)
            self.append(partial(self.world.model.leave, self.number, lost))
            self.closed = True
            if self.world.sequencer is self:
                self.world.retire()
            self._chores.append(self._send_last_frames)
        if not lost and not self.leaving:
            self.leaving = True
            self._chores.append(partial(self._go, clean=True))

    def die(self):
        self.native.close([self.number])
        self.closed = self.leaving = True
        if self.world.sequencer is self:
            self.world.sequencer = None
        self._collect()
        self._go(clean=False)

    def append(self, record):
        if not self.closed:
            self.records.append(record)
        self._collect()
        self.world.sequence(self, self, len(self.records))

    # What happens in its own time.

    def steps(self):
        steps = [self._do_chore] if self._chores else []
        if not self.closed:
            steps += [self.flush] if self._has_news else []
            steps += [self.move] if self._ends_of_first_slice() else []
            steps += [self.end_slice] if self.slices and self.slices[0].moved else []
        return steps

    def flush(self):
        self._has_news = False
        for to, frames in self._unacknowledged():
            if frames != self._sent.get(to):
                self._sent[to] = frames
                self.world.post("socket", self, to, "frames", frames, len(self.records))

    def move(self):
        slices = self._ends_of_first_slice()
        assert len({each.ends for each in slices}) == 1, "the ranks' slices are out of step"
        total = sum(int(array[0]) for each in slices for array in each.inputs)
        for each in slices:
            each.moved = True
            for array in each.outputs if each.ends[0] else each.inputs:
                array[0] = total

    def end_slice(self):
        self.native.end_slice(self.slices.popleft().number, True)
        self._collect()

    def _ends_of_first_slice(self):
        """A backend blocks in each slice, until all of its ranks have come to it."""
        if not self.slices or self.slices[0].moved:
            return []
        pair = self.slices[0].ends[0]
        ranks = [each for each in self.world.ranks if not pair or each.number in pair]
        firsts = [each.slices[0] for each in ranks if each.slices and not each.closed]
        ready = [each for each in firsts if each.ends[0] == pair and not each.moved]
        return ready if len(ready) == len(ranks) else []

    def _collect(self):
        self.waiting()  # Reads the log, which the progress thread would do at a time of its own.
        self._has_news = True
        while taken := self.native.take_slice():
            self.slices.append(Slice(self.number, *taken))
        while finished := self.native.take_finished():
            finished[0].finish(finished[1])

    def _do_chore(self):
        self._chores.popleft()()

    def _unacknowledged(self):
        peers = range(len(self.world.ranks)) if self.hub == self.number else [self.hub]
        return [(to, frames) for to in peers if (frames := self.native.unacknowledged(to))]

    def _send_last_frames(self):
        for to, frames in self._unacknowledged():
            self.world.post("control", self, to, "frames", frames, len(self.records))

    def _go(self, clean):
        self.gone = True
        for to in range(len(self.world.ranks)):
            self.world.post("control", self, to, "departed", self.number, clean)

    # What arrives.

    def hears(self, path, sender):
        """The ranks form a star, and what is meant for a later hub waits for it."""
        if self.gone or sender in self.known_gone or (path == "socket" and self.closed):
            return False
        return self.hub in (self.number, sender)

    def frames(self, sender, frames, records):
        for frame in frames:
            self.native.deliver(sender.number, frame)
        self._collect()
        self.world.sequence(self, sender, records)

    def departed(self, sender, rank, clean):
        if rank in self.known_gone or rank == self.number:
            return
        self.known_gone.add(rank)
        if self.hub == self.number:
            for to in range(self.number + 1, len(self.world.ranks)):
                self.world.post("control", self, to, "departed", rank, clean)
        if clean:
            self.native.depart(rank)
            self.world.depart(self, rank)
        else:
            self.close([rank])
        if rank == self.hub:
            self._follow(min(set(range(len(self.world.ranks))) - self.known_gone))
        self._collect()

    def _follow(self, hub):
        self.hub = hub
        self.native.follow(hub)
        if self.closed:
            self._send_last_frames()
        elif hub == self.number:
            self.world.take_over(self)


class World:
    def __init__(self, size, *, bypass=True, key_memory=600.0):
        self.bypass = bypass
        self.values = itertools.count(1, 1000)
        self.model = Model(size)
        self.ranks = [Rank(self, number, size, key_memory) for number in range(size)]
        self.sent = []
        self.handovers = 0
        self._queues = defaultdict(deque)
        self._applied = [0] * size
        self.take_over(self.ranks[0])

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for rank in self.ranks:
            rank.native.close(())
            rank._collect()
            rank.slices.clear()

    def post(self, path, sender, to, event, *arguments):
        self._queues[path, sender.number, to].append((event, sender, *arguments))
        if event == "frames":
            self.sent.append((sender.number, to, arguments[0]))

    def steps(self):
        """All that could happen next."""
        steps = [step for rank in self.ranks if not rank.gone for step in rank.steps()]
        for (path, sender, to), queue in self._queues.items():
            if queue and self.ranks[to].hears(path, sender):
                steps.append(partial(self._deliver, self.ranks[to], queue))
        return steps

    def settle(self, but=()):
        while steps := [s for s in self.steps() if getattr(s, "__name__", "") not in but]:
            steps[0]()

    def _deliver(self, rank, queue):
        event, *arguments = queue.popleft()
        getattr(rank, event)(*arguments)

    # The model's part.

    def sequence(self, receiver, sender, count):
        while self._is_heard(receiver, sender.number) and self._applied[sender.number] < count:
            record = sender.records[self._applied[sender.number]]
            self._applied[sender.number] += 1
            self._only_departures &= record.func == self.model.leave
            record()

    def depart(self, receiver, rank):
        if self._is_heard(receiver, rank):
            self.model.depart(rank)

    def take_over(self, rank):
        self.sequencer, self._only_departures = rank, True
        self._inherited = self.model.posts[:], self.model.departed[:], self._applied[:]
        for gone in sorted(rank.known_gone):
            self.depart(rank, gone)
        self.sequence(rank, rank, len(rank.records))

    def retire(self):
        """A sequencer that has seen only departures may leave those for the next to learn."""
        if self.sequencer._unacknowledged():
            self.handovers += 1
        elif self._only_departures and not self.model.blamed:
            self.model.posts, self.model.departed, self._applied = self._inherited
        self.sequencer = None

    def _is_heard(self, receiver, rank):
        model = self.model
        return receiver is self.sequencer and not model.blamed and rank not in model.departed
