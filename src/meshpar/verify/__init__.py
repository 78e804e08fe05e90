"""Checks a step against one device."""
