"""Imports test modules in a rank as pytest does, so that assertions explain themselves."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from types import ModuleType, SimpleNamespace
from typing import cast

import pytest
from _pytest import assertion
from _pytest.config import _prepareconfig
from _pytest.pathlib import import_path

from aiocoll.testing._pytest.messages import Surroundings

_UNWANTED = ("cacheprovider", "faulthandler", "logging", "threadexception", "unraisableexception")


@functools.cache
def _configure(arguments: tuple[str, ...]) -> pytest.Config:
    """A pytest with no plugins, which installs the import hook that rewrites assertions."""
    bare = ["-c", os.devnull, "--noconftest", "--capture=no", *(f"-pno:{p}" for p in _UNWANTED)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        patch.delenv("PYTEST_PLUGINS", raising=False)
        config = _prepareconfig([*bare, *arguments])
        config._do_configure()
    return config


@contextmanager
def imported(surroundings: Surroundings) -> Iterator[ModuleType]:
    """Import the files, and give the last."""
    config = _configure(surroundings.pytest_arguments)
    pytest.register_assert_rewrite(*(set(surroundings.rewritten_modules) - sys.modules.keys()))
    item = cast(pytest.Item, SimpleNamespace(config=config, ihook=config.hook))
    with closing(assertion.pytest_runtest_protocol(item)) as comparisons:
        next(comparisons)
        path = sys.path.copy()
        modules = [
            import_path(
                file,
                mode=config.getoption("importmode"),
                root=surroundings.root,
                consider_namespace_packages=config.getini("consider_namespace_packages"),
            )
            for file in surroundings.files
        ]
        sys.path[:] = path  # pytest's way of importing would undo a fixture's order.
        yield modules[-1] if modules else sys.modules["__main__"]
