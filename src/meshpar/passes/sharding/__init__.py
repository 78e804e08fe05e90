"""Rewrites that pay only along a dimension that is split."""
