"""Fits the signature of many fused arrays into a record, and reads it back after a mismatch."""

import binascii
import hashlib
import re
import zlib
from contextlib import suppress
from functools import lru_cache

_MOST_PLAIN_BYTES = 4000
_HEAD_CHARACTERS = 200
# The matcher compares a digest, and skips what lies between these. See native/match/record.hpp.
_OPEN, _CLOSE = "\x02", "\x03"
_MOST_LISTING_BYTES = 6800
# A longer text would take long to compress, and hardly fit.
_MOST_COMPRESSED_BYTES = 2**18
_MOST_UNPACKED_BYTES = _MOST_COMPRESSED_BYTES + 16  # With the number in front.
_BLOCKS = 64
_ABRIDGED = re.compile(f"digest [0-9a-f]{{32}}{_OPEN}([^{_CLOSE}]*){_CLOSE}")


def abridge(text: str, count: int) -> str:
    """What stands between the brackets of a signature for ``count`` fused arrays."""
    if len(text.encode(errors="replace")) <= _MOST_PLAIN_BYTES and _OPEN not in text:
        return text
    return _abridged(text, count)


def unabridge(signature: str) -> str:
    """The signature with all of its arrays, or for very many, with a digest of each block."""
    if (found := _ABRIDGED.search(signature)) is None:
        return signature
    unpacker = zlib.decompressobj()
    with suppress(ValueError, zlib.error):
        listing = unpacker.decompress(binascii.a2b_base64(found[1]), _MOST_UNPACKED_BYTES)
        shown, _, text = listing.decode(errors="replace").partition(" ")
        if unpacker.eof and 0 <= int(shown) <= found.start():
            return signature[: found.start() - int(shown)] + text + signature[found.end() :]
    # Even the blocks did not fit, or the listing is damaged.
    return signature.replace(f"{_OPEN}{found[1]}{_CLOSE}", "")


@lru_cache(maxsize=16)  # A model's arrays come again at every step.
def _abridged(text: str, count: int) -> str:
    encoded = text.encode(errors="replace")
    head = f"{encoded[:_HEAD_CHARACTERS].decode(errors='ignore')}... {count} arrays, "
    listing = _packed(len(head), encoded) or _packed(len(head), _outline(encoded))
    return f"{head}digest {_digest(encoded, 16)}{_OPEN}{listing}{_CLOSE}"


def _packed(shown: int, text: bytes) -> str:
    """Empty if it does not fit. ``shown`` is how much of the signature the text replaces."""
    if len(text) > _MOST_COMPRESSED_BYTES:
        return ""
    packed = binascii.b2a_base64(zlib.compress(b"%d %b" % (shown, text)), newline=False)
    return packed.decode() if len(packed) <= _MOST_LISTING_BYTES else ""


def _outline(text: bytes) -> bytes:
    arrays = text.split(b"], ")
    # A power of two, so that ranks with nearly the same count cut at the same places.
    step = 1 << (len(arrays) // _BLOCKS).bit_length()
    blocks = []
    for start in range(0, len(arrays), step):
        first = (arrays[start].removesuffix(b"]") + b"]")[:70].decode(errors="ignore")
        digest = _digest(b"], ".join(arrays[start : start + step]), 4)
        blocks.append(f"arrays {start} to {start + step - 1}: digest {digest} from {first!r}")
    return ", ".join(blocks).encode()


def _digest(data: bytes, size: int) -> str:
    return hashlib.blake2b(data, digest_size=size).hexdigest()
