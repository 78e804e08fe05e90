"""Draws plain data as HTML and SVG, with no scripts. It imports nothing else of meshpar, so any module may use it."""
