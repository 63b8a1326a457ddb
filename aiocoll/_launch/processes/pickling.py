"""Functions and values on their way to another process."""

import io
import pickle
from types import CodeType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, keeping the file names of code."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        # cloudpickle blanks the name of the code's file, without which tracebacks show no source.
        build, parts = self.dispatch_table[CodeType](value)
        return build, tuple(
            value.co_filename if isinstance(part, str) and part == "<dynamic-code>" else part
            for part in parts
        )


def pack(value: object, what: str) -> bytes:
    try:
        with io.BytesIO() as file:
            _Pickler(file).dump(value)
            return file.getvalue()
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to another process: {error}. Leave out such things as locks,"
            " open files and groups, and make them in the process that uses them."
        ) from error


def unpack(data: bytes, what: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be rebuilt in another process: {type(error).__name__}: {error}"
        ) from error
