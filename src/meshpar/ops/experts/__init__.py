"""Dropless routing to a mixture of experts."""
