"""Pads what the axes do not divide, so that every layout is even."""
