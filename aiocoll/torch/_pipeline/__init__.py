"""Pipeline-parallel training and serving."""
