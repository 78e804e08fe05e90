import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

from meshpar.errors import ShardingError
from meshpar.pipeline.segment import segment

MODEL = [nn.Embed(4, 4), *[nn.Dense(4), jax.nn.relu] * 4, nn.LayerNorm()]


@pytest.mark.parametrize(
    ("count", "stages", "bounds"),
    [(8, 4, [0, 2, 4, 6, 8]), (10, 4, [0, 2, 4, 7, 10]), (3, 3, [0, 1, 2, 3]), (5, 1, [0, 5])],
)
def test_uniform_gives_the_last_stages_what_is_over(count, stages, bounds):
    assert segment(range(count), stages) == bounds


@pytest.mark.parametrize(
    ("stages", "method", "bounds"),
    [
        (1, "layer:Dense", [0, 10]),
        (2, "layer:Dense", [0, 4, 10]),
        (4, "layer:dense", [0, 2, 4, 6, 10]),
        (2, "layer:relu", [0, 5, 10]),
        (2, "layer:Embed|Norm", [0, 1, 10]),
        (3, [0, 1, 4], [0, 1, 4, 10]),
        (3, (0, 1, 4, 10), [0, 1, 4, 10]),
        (2, np.array([0, 9]), [0, 9, 10]),
    ],
)
def test_by_name_and_by_boundaries(stages, method, bounds):
    assert segment(MODEL, stages, method) == bounds


def test_classes_partials_and_subclasses_have_names():
    class Fp8Dense(nn.Dense):
        pass

    assert segment([nn.Dense, functools.partial(nn.Dense, 4), Fp8Dense(4)], 3, "layer:Dense") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((12, 2), r"not 12; for n layers, range\(n\)"),
        (([], 1), "0 layers cannot fill 1 stages"),
        ((MODEL, 11), "10 layers cannot fill 11 stages"),
        ((MODEL, 0), "into 0 stages"),
        ((MODEL, 2.0), "into 2.0 stages"),
        ((MODEL, 2, "even"), "unknown method 'even'"),
        ((MODEL, 2, None), "unknown method None"),
        ((MODEL, 2, [0, 1.5]), "integer boundaries"),
        ((MODEL, 2, "layer:Conv"), "no layer is named 'Conv'; choose among 'Embed', 'Dense', 'relu', 'LayerNorm'"),
        ((MODEL, 2, "layer:"), "no layer is named ''"),
        ((MODEL, 2, "layer:("), "not a regular expression"),
        ((MODEL, 3, "layer:Dense"), "4 layers are named 'Dense', and 3 stages"),
        ((MODEL, 3, [0, 5]), "2 boundaries.*3 stages"),
        ((MODEL, 2, [1, 5]), "must rise from 0 to 10"),
        ((MODEL, 2, [0, 10]), "must rise"),
        ((MODEL, 2, [0, 5, 9]), "must rise"),
    ],
)
def test_refusals_give_the_line_and_the_cause(arguments, message):
    with pytest.raises(ShardingError, match=rf"test_segment\.py:\d+: .*{message}"):
        segment(*arguments)
