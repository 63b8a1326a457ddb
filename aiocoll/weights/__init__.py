"""Publishes a model's weights, sharded in any way, to replicas that come and go."""

from aiocoll.weights._shard import Shard

__all__ = ["Shard"]

# Tracebacks and pickles show the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
