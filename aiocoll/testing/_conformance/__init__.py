"""The conformance suite: `suite` drives worker processes, and each runs `features`."""
