"""Each operation, written as a generator of the steps that it takes.

A plan checks all of its arguments before its first step, which runs in the caller. It then yields
a `Call` for the backend, or a function too slow for an event loop, and is sent what came of it.
"""
