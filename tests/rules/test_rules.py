"""Each rule against the unsharded op, under options that cover all its choices. `make fuzz` tries every combination."""

import jax
import pytest

from rule_cases import CASES, WIDE
from rule_checks import check_padding, check_rules


@pytest.mark.parametrize("name", CASES)
def test_rule_gives_the_unsharded_result(name):
    check_rules(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_padding_never_shows(name):
    check_padding(*CASES[name], dim=1)


@pytest.mark.parametrize("name", WIDE)
def test_rule_with_64_bit_types(name):
    with jax.enable_x64():
        check_rules(*WIDE[name])
        check_padding(*WIDE[name], dim=1)


@pytest.mark.parametrize("name", ["slicing: roll", "shapes: reverse", "windows: overlapping max pool"])
def test_exchange_inside_a_stage_uses_no_ppermute(name):
    check_rules(*CASES[name], in_branch=True)
