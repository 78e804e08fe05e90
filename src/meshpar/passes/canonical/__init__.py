"""Rewrites that need no mesh. They run once for each trace."""
