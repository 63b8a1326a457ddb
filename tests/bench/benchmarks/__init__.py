"""aiocoll against its peers, in the same processes. ``make bench`` runs it.

``__main__`` starts one MPI job for each module in ``rows``, ``rank`` is a process of such a job,
``harness`` does the timing, and ``report`` prints the figures.
"""
