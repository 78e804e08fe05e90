"""Proves from its ops' own rules that a user's function takes rows, or experts, each on their own."""
