"""One rank at work: its life in a group, and its operations from the call to the future."""
