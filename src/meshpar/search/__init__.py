"""`search`: from an unannotated step to the mesh, specs and pipeline that take the least time."""
