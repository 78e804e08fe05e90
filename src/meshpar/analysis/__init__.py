"""Facts about a graph that passes, the planner, the search and reports share."""
