"""How objects, and the listings of long calls, are encoded."""

import base64
import datetime as dt
import random
import threading
import zlib

import pytest
from operations_helpers import records
from waiting import results

from aiocoll import _native
from aiocoll._arrays import abridging
from aiocoll._core.errors import ResultError
from aiocoll._ops import codec


def test_a_large_object_is_decoded_in_pieces_on_another_thread(ranks, monkeypatch):
    first, second = ranks(2)
    decode, pieces = _native.decode_some, []

    def counting(*args):
        pieces.append((decode(*args), threading.get_ident()))
        return pieces[-1][0]

    monkeypatch.setattr(_native, "decode_some", counting)
    value = dict(enumerate(records(20_000)))
    assert results([first.broadcast_object(value), second.broadcast_object(None)])[1] == value
    assert max(size for size, _ in pieces) < sum(size for size, _ in pieces) / 3
    assert threading.get_ident() not in {thread for _, thread in pieces}


def test_damaged_objects_are_errors():
    rng = random.Random(0)
    sound = _native.encode_object([records(3), {(1, 2): 2**62}], None, {}, [], 1000, 8)
    for _ in range(5000):
        damaged = sound[: rng.randint(1, len(sound))]
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            used = _native.decode_some(memoryview(damaged), [], bytes, slice)
        except (ValueError, TypeError):
            continue
        assert used == len(damaged)


def test_a_damaged_object_is_built_or_refused_with_a_result_error():
    encoded, _ = codec.encode(None, [1, "x", {2}, dt.date.min, 2**80, (3, (4,))])
    refused = 0
    for place in range(len(encoded) - 4):
        for byte in (*range(16), 127, 255):
            try:
                codec.Parcel(
                    memoryview(encoded[:place] + bytes([byte]) + encoded[place + 1 :])
                ).decode()
            except ResultError:
                refused += 1
    assert refused > len(encoded)


@pytest.mark.parametrize(
    "packed",
    [
        zlib.compress(b"0 " + b"[" * 5_000_000),
        zlib.compress(b"0 float32[4]")[:-3],
        zlib.compress(b"-9 float32[4]"),
        zlib.compress(b"999 float32[4]"),
        zlib.compress(b"float32[4]"),
        b"junk",
    ],
    ids=["huge", "cut", "negative", "too far", "no number", "junk"],
)
def test_a_damaged_listing_is_left_out(packed):
    digest = f"digest {'0' * 32}"
    signature = f"allreduce([{digest}\x02{base64.b64encode(packed).decode()}\x03], sum)"
    assert abridging.unabridge(signature)[:200] == f"allreduce([{digest}], sum)"
