"""Every public name has a docstring, which describes exactly the parameters that it has."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

import msgspec
import pytest

# Each module, and the optional package that it needs.
MODULES = {
    "aiocoll": None,
    "aiocoll.backend": None,
    "aiocoll.lowlevel": None,
    "aiocoll.metrics": "prometheus_client",
    "aiocoll.ray": "ray",
    "aiocoll.testing": None,
    "aiocoll.torch": "torch",
    "aiocoll.weights": None,
}
# Users are given these and never make one, so their constructors are private.
GIVEN = {
    *("Channel", "DeviceGroups", "Group", "Join", "Scope", "Service", "Spawn"),
    *("StreamedUpdate", "ThreadScope"),
}


def described(doc):
    """The names in a docstring's ``Args:``, where one entry may have several."""
    section = re.search(r"^Args:\n((?: .*\n?)*)", inspect.cleandoc(doc or ""), re.MULTILINE)
    entries = re.findall(r"^ {4}(\w+(?:, \w+)*): \S", section[1] if section else "", re.MULTILINE)
    return {name for entry in entries for name in entry.split(", ")}


def parameters(function):
    return inspect.signature(function).parameters.keys() - {"self"}


def faults(name, doc, wanted=frozenset(), also_described=frozenset()):
    if not (doc or "").strip():
        yield f"{name} has no docstring"
    found = described(doc) | also_described
    yield from (f"{name} does not describe {each}" for each in sorted(wanted - found))
    yield from (f"{name} describes {each}, which it lacks" for each in sorted(found - wanted))


@functools.cache
def statements(module):
    return ast.parse(Path(importlib.import_module(module).__file__).read_text()).body


def attribute_docs(body):
    """The string after each assignment, which editors show although Python drops it."""
    docs = {}
    for node, after in itertools.pairwise(body):
        if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            for target in getattr(node, "targets", [getattr(node, "target", None)]):
                docs[getattr(target, "id", None)] = after.value.value
    return docs


def home(module, name):
    """The statements of the module that defines a name, which ``__module__`` may not tell."""
    for node in statements(module):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return home(node.module, name)
    return statements(module)


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "aiocoll"


def class_faults(module, name, cls):
    members = {
        attribute: member
        for base in reversed(cls.__mro__)
        if is_ours(base)
        for attribute, member in vars(base).items()
    }
    if name in GIVEN or issubclass(cls, enum.Enum):
        yield from faults(name, cls.__doc__)
    elif dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct):
        # A dataclass with no docstring makes one up, so only the source tells.
        [node] = (each for each in home(module, name) if getattr(each, "name", None) == name)
        fields, documented = parameters(cls), attribute_docs(node.body).keys()
        yield from faults(name, ast.get_docstring(node), fields, documented & fields)
    # A protocol's subclass is given object's when its first instance is made.
    elif (init := members.get("__init__", object.__init__)) is not object.__init__:
        yield from faults(name, cls.__doc__, parameters(init), described(init.__doc__))
    else:
        yield from faults(name, cls.__doc__)
    for attribute, member in members.items():
        if attribute.startswith("_"):
            continue
        if isinstance(member, property | functools.cached_property):
            yield from faults(f"{name}.{attribute}", member.__doc__)
        elif inspect.isroutine(member):
            function = getattr(cls, attribute)
            yield from faults(f"{name}.{attribute}", function.__doc__, parameters(function))


def module_faults(module):
    imported = importlib.import_module(module)
    yield from faults(module, imported.__doc__)
    for name in imported.__all__:
        value = getattr(imported, name)
        if inspect.isclass(value):
            yield from class_faults(module, name, value)
        elif inspect.isfunction(inspect.unwrap(value)):
            yield from faults(name, value.__doc__, parameters(value))
        else:
            yield from faults(name, attribute_docs(home(module, name)).get(name))


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_described(module):
    if needed := MODULES[module]:
        pytest.importorskip(needed)
    found = list(module_faults(module))
    assert not found, "\n".join(found)


def test_no_public_module_is_left_out():
    folder = Path(importlib.import_module("aiocoll").__file__).parent
    paths = [*folder.glob("[a-z]*.py"), *(p.parent for p in folder.glob("[a-z]*/__init__.py"))]
    assert {"aiocoll", *(f"aiocoll.{path.stem}" for path in paths)} == MODULES.keys()


def test_each_kind_of_fault_is_found():
    class Base:
        __module__ = "aiocoll"

        @property
        def bare(self):
            pass

    class Child(Base):
        """A class whose constructor is not described."""

        __module__ = "aiocoll"

        def __init__(self, size):
            pass

        def method(self, first, second, new):
            """A method that has changed. Naming ``new`` here is not enough.

            Args:
                first, second: Two in one entry.
                old: Gone.

            Raises:
                ValueError: No parameter.
            """

    assert list(class_faults("aiocoll", "Child", Child)) == [
        "Child does not describe size",
        "Child.bare has no docstring",
        "Child.method does not describe new",
        "Child.method describes old, which it lacks",
    ]
