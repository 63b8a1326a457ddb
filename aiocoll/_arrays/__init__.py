"""Sees every kind of array in one way, and makes new ones of the kind that users expect."""
