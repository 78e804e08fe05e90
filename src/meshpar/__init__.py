"""Annotate a few tensors of a JAX program; meshpar completes the sharding by cost and runs it on a mesh."""

from meshpar.annotate.shard import shard_tensor
from meshpar.annotate.spread import Spread
from meshpar.errors import ShardingError, ShardingWarning
from meshpar.hardware.hardware import Hardware
from meshpar.jit import jit
from meshpar.layout.dist_attr import DistAttr
from meshpar.layout.spec import ANY
from meshpar.mesh import Group, ProcessMesh, Topology
from meshpar.ops.attention.api import attention
from meshpar.ops.experts.api import experts
from meshpar.pipeline.config import Pipeline
from meshpar.pipeline.partition.labels import stage
from meshpar.pipeline.per_microbatch import per_microbatch
from meshpar.pipeline.schedule.schedule import Schedule
from meshpar.pipeline.segment import segment
from meshpar.report.plan import Plan
from meshpar.search.api import search
from meshpar.user_rules.rule import register_rule
from meshpar.user_rules.shard_op import shard_op
from meshpar.verify.compare import verify

__all__ = [
    "ANY",
    "DistAttr",
    "Group",
    "Hardware",
    "Pipeline",
    "Plan",
    "ProcessMesh",
    "Schedule",
    "ShardingError",
    "ShardingWarning",
    "Spread",
    "Topology",
    "attention",
    "experts",
    "jit",
    "per_microbatch",
    "register_rule",
    "search",
    "segment",
    "shard_op",
    "shard_tensor",
    "stage",
    "verify",
]
