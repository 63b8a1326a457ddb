import pytest
from components import require
from engines import no_bypass  # noqa: F401


@pytest.fixture(autouse=True)
def _needs_ucc():
    require("ucc")
