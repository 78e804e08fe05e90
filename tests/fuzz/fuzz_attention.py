"""Many more random calls of `mp.attention`, for `make fuzz`. Its name keeps it out of the ordinary suite."""

import jax
import pytest

from random_attention import LONG, SHORT, check_lowering, check_values, draw

SEEDS = range(100, 600)

pytestmark = pytest.mark.usefixtures("h100")


@pytest.fixture(autouse=True)
def free_compiled_programs():
    yield
    jax.clear_caches()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_attention_is_lowered(seed):
    check_lowering(draw(seed, LONG))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_attention_equals_the_plain_form(seed):
    check_values(draw(seed, SHORT))
