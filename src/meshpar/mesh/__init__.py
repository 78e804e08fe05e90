"""Ranks arranged along named axes, and the groups they form."""

from meshpar.mesh.default import default_mesh, use_default_mesh
from meshpar.mesh.group import Group
from meshpar.mesh.process_mesh import ProcessMesh, as_mesh
from meshpar.mesh.topology import Topology

__all__ = ["Group", "ProcessMesh", "Topology", "as_mesh", "default_mesh", "use_default_mesh"]
