"""Measurements of meshpar against plain JAX. Run them from the root of the repository."""
