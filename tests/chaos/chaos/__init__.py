"""Seeded rounds of faults among real processes.

``plan`` turns a seed into a round, ``rank`` plays it, ``processes`` keeps the processes, ``rounds``
strikes and recovers, and ``judge`` says which outcomes the contract allows.
"""
