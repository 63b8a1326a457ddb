"""Sees every kind of array in one way, and makes new ones of the kind that users expect."""

from aiocoll._arrays.adapter import Array, Description, adapt, library_of, new_array, present
from aiocoll._arrays.dtypes import ReduceOp, check_reduction, numpy_dtype, storage_of
from aiocoll._arrays.fusion import Bundle, abridge, bundle, require_apart
from aiocoll._arrays.libraries import ON_CUDA, imported, makers

__all__ = [
    "ON_CUDA",
    "Array",
    "Bundle",
    "Description",
    "ReduceOp",
    "abridge",
    "adapt",
    "bundle",
    "check_reduction",
    "imported",
    "library_of",
    "makers",
    "new_array",
    "numpy_dtype",
    "present",
    "require_apart",
    "storage_of",
]
