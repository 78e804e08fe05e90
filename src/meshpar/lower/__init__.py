"""Emits a program as one fully manual `shard_map` with explicit collectives."""
