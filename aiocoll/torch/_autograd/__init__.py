"""Differentiable collectives, sends and receives."""
