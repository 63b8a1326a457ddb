"""The keys that follow from a token, or from the random secret that stands in for one.

A CURVE server proves that it has the secret key. Without a ZAP handler, which would need the GIL
for every handshake, it admits whoever has the public key. That key never crosses the network, so
here it is a secret too. Lest everything rest on that, a caller also proves itself by its name,
which it sends encrypted, and only to a server that has already proved itself.
"""

import asyncio
import functools
import hashlib
import hmac
import os
from dataclasses import dataclass

from aiocoll._core.threads import run_alone

_SALT = b"aiocoll token 1"
# One recorded handshake lets guesses be tested offline, so a short token gets a costly hash.
# The tokens that programs make are at least this long, and need not pay for one.
_LONG_TOKEN = 32
_NONCE_BYTES = 17
_SECRET_BYTES = 32


@dataclass(frozen=True, repr=False)
class Keys:
    """The secret CURVE keys of both ends, and the key that signs callers' names."""

    server: bytes
    client: bytes
    naming: bytes
    secret: bytes = b""  # What they follow from, if that is not a token.

    def new_name(self) -> bytes:
        """Return a ZeroMQ routing id that only a holder of the token could have made."""
        # Ids that begin with a zero are libzmq's own.
        return self._sign(b"n" + os.urandom(_NONCE_BYTES - 1))

    def made(self, name: bytes) -> bool:
        return hmac.compare_digest(name, self._sign(name[:_NONCE_BYTES]))

    def _sign(self, nonce: bytes) -> bytes:
        return nonce + hashlib.blake2b(nonce, key=self.naming, digest_size=16).digest()


async def derive(token: str | None) -> Keys | None:
    if not token:
        return None
    if len(token) >= _LONG_TOKEN:
        return _derive(token)
    return await asyncio.wrap_future(run_alone(functools.partial(_derive, token), "aiocoll-keys"))


@functools.lru_cache(maxsize=16)
def _derive(token: str) -> Keys:
    secret = token.encode(errors="surrogatepass")
    if len(token) < _LONG_TOKEN:
        secret = hashlib.scrypt(secret, salt=_SALT, n=2**14, r=8, p=1)
    return Keys(*_expand(secret))


def new_secret() -> bytes:
    return os.urandom(_SECRET_BYTES)


def from_secret(secret: bytes) -> Keys:
    server, client, naming = _expand(secret)
    return Keys(server, client, naming, secret)


def is_token(keys: Keys | None) -> bool:
    return keys is not None and not keys.secret


def for_callee(own: Keys | None, secret: bytes) -> Keys | None:
    """Return the keys with which to call a rank that a roster lists with ``secret``."""
    if is_token(own):
        return own
    return from_secret(secret) if secret else None


def _expand(secret: bytes) -> tuple[bytes, ...]:
    root = hashlib.blake2b(secret, salt=_SALT).digest()
    uses = (b"server", b"client", b"naming")
    return tuple(hashlib.blake2b(use, key=root, digest_size=32).digest() for use in uses)
