"""Prints, callbacks and draws with no key: one device runs them, on replicated values."""

from meshpar.graph.callbacks import CALLBACKS
from meshpar.graph.ir import Op
from meshpar.rules.registry import gathered, rule
from meshpar.rules.rule import Rule


@rule(*CALLBACKS)
def _callback(op: Op) -> Rule:
    """Inside a user's `shard_map`, each device makes its own call."""
    return gathered(op, once=not op.site.manual)
