"""The public objects: groups, the ways into one, and the registry of those that are open."""
