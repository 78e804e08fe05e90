"""How each op may be split. A rule is data; a few ops add the form that they take on one device."""

from meshpar.rules import (  # noqa: F401  (importing a family registers its rules)
    contractions,
    effects,
    elementwise,
    indexing,
    linalg,
    ragged,
    random,
    reductions,
    shapes,
    slicing,
    windows,
)
from meshpar.rules.registry import Rules, register_rule
from meshpar.rules.rule import Local, Rule, Unsupported, make_rule

__all__ = ["Local", "Rule", "Rules", "Unsupported", "make_rule", "register_rule"]
