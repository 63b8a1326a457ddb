"""Statistics, stall warnings and traces."""
