"""Collectives built from an engine's simpler moves. No I/O is done here."""
