"""Registered and standard types in objects, and what a refusal says."""

import collections
import dataclasses
import datetime as dt
import enum
import functools
import re
import threading
import uuid
import zoneinfo
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pydantic
import pytest
import torch
from waiting import assert_usable, raised, results

import aiocoll
from aiocoll.testing import Ranks

T = TypeVar("T")


@aiocoll.register_type
class Color(enum.Enum):
    RED = object()
    BLUE = 2


@aiocoll.register_type
class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


@aiocoll.register_type
class Point(NamedTuple):
    x: Any
    y: Any


@aiocoll.register_type
@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Name:
    text: str


@aiocoll.register_type
@dataclasses.dataclass
class Query(Generic[T]):
    payload: Any
    scale: dataclasses.InitVar[int] = 2
    hits: list = dataclasses.field(init=False, default_factory=list)

    def __post_init__(self, scale):
        self.hits.append("made")
        self.derived = 10 * scale

    @functools.cached_property
    def lock(self):
        return threading.Lock()


@aiocoll.register_type
class Request(pydantic.BaseModel, extra="allow"):
    size: int = pydantic.Field(alias="n")
    data: Any = None
    at: dt.datetime | None = None
    _secret: int = 0

    @pydantic.field_validator("size")
    @classmethod
    def doubled(cls, value):
        return 2 * value


aiocoll.register_type(PurePosixPath, str, PurePosixPath)


def sent(groups, value):
    first, second = groups
    return results([first.send_object(value, 1), second.recv_object(0)])[1]


def test_values_arrive_as_they_were(ranks):
    groups = ranks(2)
    paris = zoneinfo.ZoneInfo("Europe/Paris")
    for value in [
        *(Color.RED, Mode.READ | Mode.WRITE, Mode(0), Point(1, Point(2, [Color.BLUE]))),
        *(Name(text="a"), PurePosixPath("/a/b"), set(), {1}, frozenset({(1, frozenset("a"))})),
        *(dt.date.max, dt.datetime.min, dt.time(1, 2, 3, 4), dt.timedelta.min, dt.UTC),
        dt.datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=paris),
        dt.datetime(2025, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-5), "EST")),
        dt.time(1, tzinfo=paris),
        *(uuid.uuid4(), Decimal("1.10"), Decimal("-0"), Decimal("NaN"), Decimal("1" * 50)),
        {Color.BLUE: 1, Point(1, 2): 2, Name(text="b"): 3, dt.date.min: {uuid.UUID(int=1)}},
        [Point(n, Name(text=str(n))) for n in range(2000)],
    ]:
        result = sent(groups, value)
        assert type(result) is type(value) and repr(result) == repr(value)


def test_an_instance_is_copied_and_not_made_again(ranks):
    groups = ranks(2)
    query = Query[int]({"v": np.arange(3)}, scale=5)
    assert query.lock
    request = Request(n=4, data=torch.ones(2), at="2025-01-01T00:00+02:00", other="x")
    request._secret = 7
    got_query, got = results(g.broadcast_object([query, request]) for g in groups)[1]
    assert (got_query.hits, got_query.derived) == (["made"], 50)
    assert got_query.payload["v"].tolist() == [0, 1, 2]
    assert (type(got), got.size, got.other, got._secret) == (Request, 8, "x", 7)
    assert got.at == request.at and got.at.utcoffset() == dt.timedelta(hours=2)
    assert got.model_fields_set == request.model_fields_set and torch.equal(got.data, request.data)


def test_a_state_dict_keeps_its_order_and_metadata(ranks):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    state = model.state_dict()
    state.move_to_end("0.weight")
    result = sent(ranks(2), {"model": state})["model"]
    assert type(result) is collections.OrderedDict and list(result) == list(state)
    assert result._metadata == state._metadata and result._metadata["1"]["version"] == 2
    assert all(torch.equal(result[key], state[key]) for key in state)


def test_a_refusal_gives_the_path_and_advice_that_works(ranks):
    @dataclasses.dataclass
    class Plain:
        x: int

    class Child(Query):
        pass

    class Opaque:
        pass

    groups = first, second = ranks(2)

    def refused(value, kind=TypeError):
        with pytest.raises(kind) as caught:
            first.send_object(value, 1)
        raised(second.recv_object(0), aiocoll.WithdrawnError)
        return str(caught.value)

    value = {"a": [0, Query(Point(1, {"b": Plain(1)}))]}
    assert re.match(r"o\['a'\]\[1\]\.payload\.y\['b'\] .*register_type\(Plain\)", refused(value))
    aiocoll.register_type(Plain)
    assert sent(groups, value) == value
    assert "Send its name" in refused([print])
    assert "register_type(Child)" in refused(Child(1))
    assert re.match(r"o.data .*\(Opaque, encode, decode\)", refused(Request(n=1, data=Opaque())))
    assert re.match(r"o\[0\] .* dtype object .*tolist", refused([np.array([None])]))
    aiocoll.register_type(Opaque, lambda it: 1 / 0, Opaque)
    assert re.match(r"o\[0\] .*ZeroDivisionError", refused([Opaque()]))
    aiocoll.register_type(Opaque, lambda it: Opaque(), Opaque)
    assert "64 levels" in refused(Opaque(), ValueError)
    loop = Query(None)
    loop.payload = loop
    assert re.match(r"o(\.payload)+\.\.\.(\.payload)+ .*no cycles", refused(loop, ValueError))
    doubling = Query(0)
    for _ in range(60):
        doubling = Query.__new__(Query), doubling
        vars(doubling[0]).update(payload=doubling[1], hits=doubling[1])
        doubling = doubling[0]
    assert "256 MiB" in refused(doubling, ValueError)
    assert_usable(groups)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((Point(1, 2),), TypeError, "must be a class"),
        ((threading.Thread,), TypeError, "needs an encode and a decode"),
        ((Point, tuple), TypeError, "both"),
        ((dict, list, dict), ValueError, "travels already"),
        ((Decimal, float, Decimal), ValueError, "travels already"),
    ],
)
def test_bad_registrations(arguments, error, words):
    with pytest.raises(error, match=words):
        aiocoll.register_type(*arguments)


def test_a_script_and_a_module_share_their_types(forked_ranks):
    def exchange():  # Local, so that the ranks do not import this module, and torch with it.
        with aiocoll.join() as group:
            for name, modules in ("One", ["__main__", "app"]), ("Two", ["app", "__mp_main__"]):
                cls = dataclasses.make_dataclass(name, ["x"])
                cls.__module__ = modules[group.rank]
                aiocoll.register_type(cls)
                assert group.broadcast_object(cls(group.rank)).wait() == cls(0)

    Ranks.run(exchange, 2)


def test_what_the_receiver_cannot_build_fails_only_that_call(job):
    source = """
        import dataclasses

        @dataclasses.dataclass
        class Secret:
            x: object

        Changed = dataclasses.make_dataclass("Changed", "xy"[: group.rank + 1])
        aiocoll.register_type(Changed)
        if group.rank == 0:
            aiocoll.register_type(Secret)
        for value, words in [
            (Secret(np.ones(100_000)), "__main__.Secret arrived, which the sender has registered"),
            ([Secret(0)] * 10_000, "register_type"),
            (group.rank or Changed(1), "fields are ['x'] at the sender, and ['x', 'y'] here"),
        ]:
            message = group.recv_object(0) if group.rank else group.send_object(value, 1)
            everyone = group.allgather_object(None if group.rank else value)
            for future in message, group.broadcast_object(value), everyone:
                try:
                    future.wait()
                    assert group.rank == 0
                except aiocoll.CollectiveError as error:
                    assert group.rank == 1 and words in str(error), error
            assert group.allreduce(np.ones(1)).wait() == 2
    """
    job(2, source)
