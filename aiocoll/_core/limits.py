"""The sizes past which aiocoll refuses a request."""

MAX_RANKS = 4096
MAX_PENDING = 65_536
MAX_NAME_BYTES = 256
MAX_LABEL_BYTES = 128
MAX_SERVICE_LIMIT = 8192  # Each call has several operations pending.
MAX_CHANNEL_CAPACITY = 1024
MAX_OBJECT_BYTES = 256 * 2**20
MAX_OBJECT_DEPTH = 64
MAX_RENDEZVOUS_MESSAGE_BYTES = 2**20

# How long the withdrawn uses of an idle key wait for their late ranks. Then the key is retired: a
# call could be one of those or a new request, so none is matched.
KEY_MEMORY_SECONDS = 600.0
