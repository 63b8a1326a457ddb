"""Foundations that know nothing of groups: errors, futures, threads and timers."""
