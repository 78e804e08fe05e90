"""The examples train as one device does. GPT-2 is a tiny random one, stored as the published ones are."""

import json
import re

import batch_norm
import experts
import gpt2
import jax
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from helpers import normal

WORDS, WIDTH, POSITIONS, LAYERS = 13, 16, 8, 2
CONFIG = {"vocab_size": WORDS, "n_positions": POSITIONS, "n_layer": LAYERS, "n_head": 4, "layer_norm_epsilon": 1e-5}


@pytest.fixture(autouse=True)
def running_jax():
    """Once JAX has started, an example cannot change the number of devices that other tests see."""
    jax.devices()


@pytest.mark.parametrize("example", [experts, batch_norm], ids=["experts", "batch_norm"])
def test_short_example_trains_as_one_device_does(example):
    losses, state, step = example.main(steps=4), jax.jit(example.init)(jax.random.key(0)), jax.jit(example.train_step)
    for number, loss in enumerate(losses):
        *state, expected = step(*state, example.batch_at(number))
        assert loss == pytest.approx(float(expected), rel=1e-3)
    assert losses[-1] < losses[0]


@pytest.fixture
def folder(tmp_path):
    layer = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH), "ln_2": (WIDTH,)}
    layer |= {"mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
    modules = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()} | {"ln_f": (WIDTH,)}
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (POSITIONS, WIDTH), "h.0.attn.bias": (1, 1, 8, 8)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {f"transformer.{name}": normal(*shape, seed=i) / 2 for i, (name, shape) in enumerate(shapes.items())}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text("w1 w2 w3 " * 10)
    return tmp_path


def options(folder, extra):
    return ["--model", str(folder), "--text", str(folder / "text"), "--context", "6", "--prompt", "w1", *extra.split()]


def test_gpt2_learns_a_text_on_three_axes(folder, capsys):
    gpt2.main(options(folder, "--steps 40 --learning-rate 0.03"))
    output = capsys.readouterr().out
    ours, theirs = map(float, re.search(r"loss (\S+) \(on one device: (\S+)\)", output).groups())
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert "After: w1 w2 w3 w1 w2 w3 w1" in output


def test_gpt2_plans_for_the_hardware_that_is_named(folder, capsys):
    gpt2.main(options(folder, "--steps 1 --pp 1 --hardware v5e"))
    assert "v5e" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("extra", "damaged", "content", "message"),
    [
        ("--context 9", None, None, "--context is 9, but the model has 8 positions"),
        ("--prompt=", None, None, "--prompt has 0 tokens"),
        ("--text missing", None, None, "No such file"),
        ("", "text", "", "the text 0 tokens"),
        ("", "model.safetensors", "", "cannot load"),
        ("", "config.json", json.dumps(CONFIG | {"model_type": "bert"}), "its model_type is 'bert'"),
    ],
)
def test_gpt2_explains_bad_input_in_one_line(extra, damaged, content, message, folder):
    if damaged:
        (folder / damaged).write_text(content)
    with pytest.raises(SystemExit, match=rf"\Agpt2\.py: .*{message}.*\Z"):
        gpt2.main(options(folder, extra))
