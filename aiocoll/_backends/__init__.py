"""Finding backends, opening one on every rank, and driving it."""
