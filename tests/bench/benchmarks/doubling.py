"""Arrays whose sum over the ranks stays exact when it is taken again and again in place."""

import numpy as np

# Prime, so that data misplaced by a chunk or a vector does not look right.
PERIOD = 251
BLOCK = PERIOD * 256


class Doubling:
    """Fills and checks ``t``, a block at a time. The group's size must be a power of two.

    Each sum after the first only raises the exponent, so the values start at the least normal one.
    """

    def __init__(self, group, t: np.ndarray) -> None:
        import ml_dtypes

        limits = ml_dtypes.finfo(t.dtype)
        weights = sum(range(1, group.world_size + 1))
        greatest = min(PERIOD, 2 ** (limits.nmant + 1) // weights)
        pattern = np.resize(np.arange(PERIOD) % greatest + 1, min(t.size, BLOCK))
        pattern = np.ldexp(pattern.astype(np.float64), limits.minexp)

        self.t = t
        self._mine = (pattern * (group.rank + 1)).astype(t.dtype)
        self._first_sum = pattern * weights
        self._doublings = group.world_size.bit_length() - 1
        self._blocks = [t[start : start + BLOCK] for start in range(0, t.size, BLOCK)]
        self._sums: dict[int, bytes] = {}
        room = limits.maxexp - limits.minexp - (greatest * weights).bit_length()
        self.most_calls = 1 + room // self._doublings

    @classmethod
    def of_size(cls, group, size: int) -> "Doubling":
        return cls(group, np.empty(size // 4, np.float32))

    def prepare(self) -> None:
        for block in self._blocks:
            block[:] = self._mine[: block.size]

    def check(self, calls: int) -> bool:
        if calls not in self._sums:
            total = np.ldexp(self._first_sum, (calls - 1) * self._doublings)
            self._sums[calls] = total.astype(self.t.dtype).tobytes()
        return all(self._sums[calls].startswith(block.tobytes()) for block in self._blocks)
