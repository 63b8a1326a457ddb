"""Publishes a model's weights, sharded in any way, to replicas that come and go."""

from aiocoll.weights._publisher import Publisher
from aiocoll.weights._shard import Shard
from aiocoll.weights._subscriber import Subscriber
from aiocoll.weights._update import StreamedUpdate, Update

__all__ = ["Publisher", "Shard", "StreamedUpdate", "Subscriber", "Update"]

# Tracebacks and pickles show the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
