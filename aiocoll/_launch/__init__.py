"""How ranks are started, and how each learns its place."""
