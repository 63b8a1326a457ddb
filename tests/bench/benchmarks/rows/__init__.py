"""One module for each table. A module added here is found, and ``--only`` takes its name.

Its docstring is printed above the table. ``RANKS`` is the size of its job, and every rank runs
``async def measure(bench: Bench)``, which yields ``Row`` objects; rank 0's are shown. It may have
``ENVIRONMENT``, more variables for the job, and ``CORES``, how many cores the ranks must share.

A module whose name starts with ``hosts_`` needs network namespaces, and is left out without them.
It may have ``HOSTS``, each rank's host, and ``RATE``, a cap on what each host sends.
"""

import importlib
import pkgutil
from types import ModuleType


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
