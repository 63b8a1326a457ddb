"""The types that travel in objects by name: those that users register, and some standard ones."""

import dataclasses
import datetime as dt
import enum
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

import numpy as np

from aiocoll._core.errors import ResultError

T = TypeVar("T")
_Function = Callable[[Any], Any]

_MAIN = b"__main__"
_METADATA = (None, "_metadata")  # A key that no module gives to a tensor.
_CONTAINERS = (list, tuple, dict, set, frozenset)
_BUILT_IN = (type(None), bool, int, float, complex, str, bytes, bytearray, np.ndarray, *_CONTAINERS)


class ObjectType(NamedTuple):
    """How instances are turned into a state, which is an object, and back."""

    name: bytes
    encode: _Function
    decode: _Function
    has_fields: bool = False
    """Whether the state is a dict of attributes."""


by_class: dict[type, ObjectType] = {}
_by_name: dict[bytes, ObjectType] = {}


def register_type(
    cls: type[T],
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Let instances of ``cls`` travel in objects. Call it in every process that sends or gets them.

    A process builds only the types that it has registered, which it knows by their module and
    name. A subclass, and the type of a field, each need their own call.

    Args:
        cls: The class. Dataclasses, named tuples, enums and pydantic models need no functions.
            They arrive as a copy would: ``__init__`` and validators do not run again.
        encode: Gives an object that stands for an instance. It may hold arrays.
        decode: Makes an instance from that object. It runs on any thread, and must not block.

    Returns:
        ``cls``, so that this also works as a decorator.

    Raises:
        TypeError: ``cls`` is not a class, or it lacks a function that it needs.
        ValueError: ``cls`` is one of the types that need no registering.

    Example::

        @aiocoll.register_type
        @dataclass
        class Query:
            text: str
            vector: np.ndarray

        aiocoll.register_type(PosixPath, str, PosixPath)
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, not an instance of {type(cls).__name__}")
    if cls in _BUILT_IN or cls in _STANDARD:
        raise ValueError(f"{cls.__name__} travels already, in a way that cannot be changed")
    # multiprocessing gives the main script another name in its children.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    name = f"{module}:{cls.__qualname__}".encode()
    if encode is None and decode is None:
        if (functions := default_functions(cls)) is None:
            raise TypeError(
                f"{cls.__name__} is not a plain dataclass, a named tuple, an enum or a pydantic "
                "model, so it needs an encode and a decode function"
            )
        found = ObjectType(name, *functions, has_fields=not issubclass(cls, enum.Enum))
    elif callable(encode) and callable(decode):
        found = ObjectType(name, encode, decode)
    else:
        raise TypeError("encode and decode must both be functions, or both be left out")
    by_class[cls] = _by_name[name] = found
    return cls


def build(name: bytes, state: object) -> object:
    """Make an instance of the type that another rank knows by that name."""
    found = _by_name.get(name) or _find_in_script(name)
    try:
        return found.decode(state)
    except Exception as error:
        raise ResultError(
            f"the {_spell(name)} that arrived cannot be built: {type(error).__name__}: {error}"
        ) from error


def default_functions(cls: Any) -> tuple[_Function, _Function] | None:
    """The encode and decode functions of a class that needs none from the user."""
    if issubclass(cls, enum.Flag):  # A combination has no name.
        return lambda flag: flag.value, cls
    if issubclass(cls, enum.Enum):
        return lambda member: member._name_, cls.__getitem__
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls._asdict, partial(_build_tuple, cls)
    if issubclass(cls, getattr(sys.modules.get("pydantic.main"), "BaseModel", ())):
        return _model_state, partial(_build_model, cls)
    if dataclasses.is_dataclass(cls) and not issubclass(cls, _CONTAINERS):  # type: ignore[arg-type]
        names = dict.fromkeys(field.name for field in dataclasses.fields(cls))
        return partial(_dataclass_state, names), partial(_build_dataclass, cls, names)
    return None


def _find_in_script(name: bytes) -> ObjectType:
    """A file that one process runs as its script may be a module that another has imported."""
    module, _, qualified = name.partition(b":")
    if module == _MAIN:
        alike = [each for each in list(_by_name) if each.endswith(b":" + qualified)]
    else:
        alike = [_MAIN + b":" + qualified]
    if len(alike) == 1 and alike[0] in _by_name:
        return _by_name[alike[0]]
    raise ResultError(
        f"a {_spell(name)} arrived, which the sender has registered and this process has not. "
        "Call aiocoll.register_type for it here too"
    )


def _spell(name: bytes) -> str:
    return name.decode(errors="replace").replace(":", ".")


def _require_fields(sent: dict[str, Any], names: Collection[str]) -> None:
    if len(sent) != len(names) or not all(map(sent.__contains__, names)):
        raise TypeError(f"its fields are {list(sent)} at the sender, and {list(names)} here")


def _build_tuple(cls: Any, state: dict[str, Any]) -> object:
    _require_fields(state, cls._fields)
    return cls._make(map(state.__getitem__, cls._fields))


def _dataclass_state(names: Collection[str], instance: object) -> dict[str, Any]:
    state = {name: getattr(instance, name) for name in names}
    attributes = getattr(instance, "__dict__", state)
    if not attributes.keys() <= state.keys():  # Such as those that __post_init__ has added.
        state["__dict__"] = {
            name: value
            for name, value in attributes.items()
            if name not in names
            and name != "__orig_class__"
            and not isinstance(getattr(type(instance), name, None), cached_property)
        }
    return state


def _build_dataclass(cls: Any, names: Collection[str], state: dict[str, Any]) -> object:
    instance = cls.__new__(cls)
    if others := state.pop("__dict__", None):
        vars(instance).update(others)
    _require_fields(state, names)
    for name in names:
        object.__setattr__(instance, name, state[name])  # It may be frozen.
    return instance


def _model_state(model: Any) -> dict[str, Any]:
    state = model.__getstate__()
    values = state.pop("__dict__")
    return {**{name: values[name] for name in type(model).model_fields}, **state}


def _build_model(cls: Any, state: dict[str, Any]) -> object:
    inner = {name: state.pop(name) for name in list(state) if name.startswith("__pydantic_")}
    _require_fields(state, cls.model_fields)
    model = cls.__new__(cls)
    model.__setstate__({**inner, "__dict__": state})
    return model


def _clock_state(value: dt.time | dt.datetime) -> tuple[str, int, object]:
    zone: Any = value.tzinfo
    if zone is not None and type(zone) not in by_class:
        named: Any = getattr(sys.modules.get("zoneinfo"), "ZoneInfo", ())
        if isinstance(zone, named) and zone.key:
            zone = zone.key
        else:
            zone = None if (offset := value.utcoffset()) is None else dt.timezone(offset)
    return value.replace(tzinfo=None).isoformat(), value.fold, zone


def _build_clock(cls: Any, state: tuple[str, int, object]) -> object:
    text, fold, zone = state
    if isinstance(zone, str):
        from zoneinfo import ZoneInfo  # Few programs need it.

        zone = ZoneInfo(zone)
    return cls.fromisoformat(text).replace(fold=fold, tzinfo=zone)


_STANDARD: dict[type, tuple[_Function, _Function]] = {
    # As the keys of a dict, so that the same values are allowed.
    set: (dict.fromkeys, set),
    frozenset: (dict.fromkeys, frozenset),
    dt.date: (dt.date.toordinal, dt.date.fromordinal),
    dt.time: (_clock_state, partial(_build_clock, dt.time)),
    dt.datetime: (_clock_state, partial(_build_clock, dt.datetime)),
    dt.timedelta: (lambda it: (it.days, it.seconds, it.microseconds), lambda it: dt.timedelta(*it)),
    dt.timezone: (lambda zone: zone.__getinitargs__(), lambda state: dt.timezone(*state)),
    UUID: (lambda uuid: uuid.bytes, lambda state: UUID(bytes=state)),
    Decimal: (str, Decimal),
}


def _state_dict_state(given: Any) -> dict[Any, Any]:
    return {**given, _METADATA: given._metadata}


def _build_state_dict(state: dict[Any, Any]) -> object:
    built: Any = OrderedDict(state)
    built._metadata = built.pop(_METADATA)
    return built


STATE_DICT = ObjectType(b"state_dict", _state_dict_state, _build_state_dict)
"""An OrderedDict with a ``_metadata``, from which torch learns the version of each module."""

by_class.update({cls: ObjectType(cls.__name__.encode(), *two) for cls, two in _STANDARD.items()})
_by_name.update({each.name: each for each in (*by_class.values(), STATE_DICT)})
