"""The plan as users read it."""
