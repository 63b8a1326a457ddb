"""What aiocoll.torch offers, and what it may use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import aiocoll

CORE = Path(aiocoll.__file__).parent
SOURCES = sorted((CORE / "torch").rglob("*.py"))
EXPORTS = """
    DistributedOptimizer Pipeline StageError allgather allreduce alltoall broadcast
    broadcast_optimizer_state broadcast_parameters gather recv reduce reduce_scatter scatter send
"""


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def private_attributes(path):
    names = {node.attr for node in nodes(path) if isinstance(node, ast.Attribute)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_the_export_list():
    module = pytest.importorskip("aiocoll.torch")
    public = {name for name in vars(module) if not name.startswith("_")}
    assert sorted(module.__all__) == sorted(public) == EXPORTS.split()
    assert all(getattr(module, name).__doc__ for name in public)


def test_importing_aiocoll_imports_neither_it_nor_torch():
    script = "import aiocoll, sys; print({'torch', 'aiocoll.torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60).strip() == b"set()"


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_uses_no_private_attribute_of_the_core(path):
    """`make lint` checks what it imports."""
    ours = set()
    for node in nodes(path):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.attr)
    theirs = {name for name in vars(aiocoll) if name.startswith("_")}
    for cls in *aiocoll.Group.__mro__[1:-1], aiocoll.Group.withdraw, aiocoll.Future.done:
        theirs |= private_attributes(Path(sys.modules[cls.__module__].__file__))
    assert not (private_attributes(path) - ours) & theirs
