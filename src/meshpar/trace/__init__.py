"""From a Python call to a graph: arguments, what is said about them, and which results are state."""
