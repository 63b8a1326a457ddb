"""What one rank holds of each tensor."""

from typing import TypeAlias

Layout: TypeAlias = bytes
"""One rank's names, dtypes, shapes, shards and ties. Equal layouts are equal bytes."""
