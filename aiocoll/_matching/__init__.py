"""Makes a plain `Backend` into a `MatchingBackend`: the hub matches, and the rest is composed."""

from aiocoll._matching.backends import MatchedBackend, SoloBackend

__all__ = ["MatchedBackend", "SoloBackend"]
