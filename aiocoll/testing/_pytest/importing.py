"""Imports test modules in a rank as pytest does, so that assertions explain themselves."""

import functools
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import cast

import pytest
from _pytest import assertion
from _pytest.config import _prepareconfig
from _pytest.pathlib import import_path

from aiocoll._launch.processes.pickling import pack

_UNWANTED = ("cacheprovider", "faulthandler", "logging", "threadexception", "unraisableexception")


class Surroundings:
    """What a rank needs of pytest's configuration. It is made in pytest's own process.

    ``files`` are imported first, since values may refer to them and `sys.path` may not lead there.
    """

    def __init__(self, config: pytest.Config, files: list[Path]) -> None:
        self._root, self._files = config.rootpath, files
        self._arguments = (
            f"--import-mode={config.getoption('importmode')}",
            f"--assert={config.getoption('assertmode')}",
            f"--verbosity={config.get_verbosity()}",
            f"--rootdir={config.rootpath}",
            f"-opython_files={' '.join(config.getini('python_files'))}",
            f"-oconsider_namespace_packages={config.getini('consider_namespace_packages')}",
        )
        # pytest marks every package of a distribution that has a plugin, so ours too.
        marked = getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", ())
        self._rewritten = {name for name in marked if not name.startswith("aiocoll")}
        self._filters = []
        for each in warnings.filters:
            with suppress(TypeError):
                self._filters.append(pack(each, "A filter"))

    @contextmanager
    def entered(self) -> Iterator[list[ModuleType]]:
        """In a rank: import the files, and then filter warnings as pytest's process did."""
        config, path = _configure(self._arguments), sys.path.copy()
        pytest.register_assert_rewrite(*(self._rewritten - sys.modules.keys()))
        item = cast(pytest.Item, SimpleNamespace(config=config, ihook=config.hook))
        mode, spaces = config.getoption("importmode"), config.getini("consider_namespace_packages")
        with closing(assertion.pytest_runtest_protocol(item)) as comparisons:
            next(comparisons)
            modules = [
                import_path(file, mode=mode, root=self._root, consider_namespace_packages=spaces)
                for file in self._files
            ]
            sys.path[:] = path  # pytest's way of importing would undo a fixture's order.
            with warnings.catch_warnings():
                warnings.resetwarnings()
                for each in self._filters:
                    with suppress(Exception):  # A category that cannot be imported is not raised.
                        warnings.filters.append(pickle.loads(each))  # type: ignore[attr-defined]
                yield modules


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
