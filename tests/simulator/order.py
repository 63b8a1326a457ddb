"""Checks that the communicators of a device launch in one order on all their ranks."""

from .machine import machine


class LaunchOrder:
    """One device's launches. A call's ``name`` is the same on every rank that takes part in it."""

    def __init__(self):
        self._places, self._latest, self._claims = {}, {}, []

    def add(self, tasks):
        """Note a launch, and list the latest calls before it on the other communicators."""
        earlier = [name for name in self._latest.values() if name[0] != tasks[0].comm.name]
        place = len(self._places)
        for task in tasks:
            self._places[task.name] = place, task.label
            self._latest[task.name[:2]] = task.name
        self._check()
        return earlier

    def claim(self, earlier, later):
        """A peer has launched these calls before that one."""
        self._claims += [(each, later) for each in earlier]
        self._check()

    def forget(self, comm):
        self._latest = {key: name for key, name in self._latest.items() if name[0] != comm.name}
        self._claims = [pair for pair in self._claims if comm.name not in (pair[0][0], pair[1][0])]

    def _check(self):
        claims, self._claims = self._claims, []
        for pair in claims:
            earlier, later = map(self._places.get, pair)
            if not (earlier and later):
                self._claims.append(pair)
            elif earlier[0] > later[0]:
                machine.violate(
                    f"launch order: {later[1]} came before another communicator's {earlier[1]} "
                    "on one rank, and after it on another"
                )
