from engines import no_bypass  # noqa: F401
