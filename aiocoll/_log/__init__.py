"""A rank's end of the group's log: the Python side of the native matcher."""
