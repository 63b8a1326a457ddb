"""Keeps torch.compile out of a package's code: a call is a graph break, and runs as it is written.

``torch.compiler.disable`` would import the compiler, and add a wrapper to every call. This sets the
marks that the compiler reads on the functions themselves, and only once something else imports it.
"""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

_COMPILER = "torch._dynamo"

_packages: set[str] = set()


def exclude_from_compile(package: str) -> None:
    """Have torch.compile break its graph at every function of a package. It imports no torch.

    Args:
        package: Its name, such as ``__name__`` at the end of its ``__init__.py``.

    Raises:
        ValueError: No package of that name has been imported.
    """
    if not isinstance(package, str) or package not in sys.modules:
        raise ValueError(f"package must be the name of an imported package, not {package!r}")
    if _COMPILER in sys.modules:
        return _mark_package(package)
    if not _packages:
        sys.meta_path.insert(0, _ImportWatcher)
    _packages.add(package)


class _ImportWatcher:
    """An import hook that finds no module, and only notices the compiler's import."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == _COMPILER:
            for package in _packages.copy():
                _mark_package(package)


def _mark_package(package: str) -> None:
    try:
        frames = sys.modules["torch._C"]._dynamo.eval_frame
        # For the function's own frame, and for all that it calls.
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    except (AttributeError, KeyError):  # A torch that lacks these must still import its compiler.
        return
    classes: set[type] = set()
    for name, module in sys.modules.copy().items():
        if _is_in(package, name) and module is not None:
            for code in _mark_members(package, module, classes):
                frames.set_code_exec_strategy(code, skip)


def _mark_members(package: str, owner: object, classes: set[type]) -> Iterator[CodeType]:
    """Forbid inlining its functions, and give their code, which a skipped caller could enter."""
    for each in list(vars(owner).values()):
        member = each.__func__ if type(each) in (staticmethod, classmethod) else each
        kind = type(member)
        if issubclass(kind, type):
            if _is_in(package, getattr(member, "__module__", None)) and member not in classes:
                classes.add(member)
                yield from _mark_members(package, member, classes)
        elif kind is FunctionType or kind is property:
            function = member.fget if kind is property else getattr(member, "__wrapped__", member)
            if _is_in(package, getattr(function, "__globals__", {}).get("__name__")):
                if kind is not property:  # Reading `group.rank` breaks no graph.
                    member._torchdynamo_disable = True
                yield from _with_inner_code(function.__code__)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _is_in(package: str, module: object) -> bool:
    return f"{module}.".startswith(f"{package}.")
