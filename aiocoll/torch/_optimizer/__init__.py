"""Data-parallel training: the optimizer that averages gradients, and the broadcasts of state."""
