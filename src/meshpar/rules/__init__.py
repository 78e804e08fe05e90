"""How each op may be split. A rule is data; a few ops add the form that they take on one device."""

from meshpar.rules import (  # noqa: F401  (importing a family registers its rules)
    attention,
    contractions,
    effects,
    elementwise,
    indexing,
    linalg,
    manual,
    mapped,
    masks,
    partitioned,
    ragged,
    random,
    reductions,
    shapes,
    slicing,
    windows,
)
from meshpar.rules.registry import Rules
from meshpar.rules.rule import Local, Rule, Unsupported, make_rule

__all__ = ["Local", "Rule", "Rules", "Unsupported", "make_rule"]
