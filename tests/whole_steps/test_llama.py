"""The Llama example, on a tiny random model that is stored as the published ones are."""

import json
import re

import jax
import jax.numpy as jnp
import llama
import llama_model
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import meshpar as mp
from helpers import normal

WORDS, WIDTH, HIDDEN, LAYERS, HEADS, KEY_HEADS, HEAD_DIM = 24, 16, 40, 2, 4, 2, 6
CONFIG = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "head_dim": HEAD_DIM, "rope_theta": 100}
CONFIG |= {"max_position_embeddings": 40, "rms_norm_eps": 1e-5, "eos_token_id": [0, 9], "tie_word_embeddings": True}
DOCUMENTS = [[1, 2, 3, 4], [5, 6, 7]]
forward = jax.jit(llama_model.Llama.__call__, static_argnums=4)


def tensors(tied=True):
    queries, keys = HEADS * HEAD_DIM, KEY_HEADS * HEAD_DIM
    layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "mlp.down_proj": (WIDTH, HIDDEN)}
    layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH), "self_attn.o_proj": (WIDTH, queries)}
    layer |= {f"self_attn.{name}_proj": (rows, WIDTH) for name, rows in zip("qkv", (queries, keys, keys))}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.norm": (WIDTH,), "model.embed_tokens": (WORDS, WIDTH)}
    shapes |= {} if tied else {"lm_head": (WORDS, WIDTH)}
    drawn = {name: normal(*shape, seed=i) / 3 + (len(shape) == 1) for i, (name, shape) in enumerate(shapes.items())}
    return {f"{name}.weight": value.astype(jnp.bfloat16) for name, value in drawn.items()}


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))


@pytest.fixture
def folder(tmp_path):
    jax.devices()  # Once JAX has started, the example cannot change the number of devices that other tests see.
    save_file(tensors(), tmp_path / "model.safetensors")
    configure(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text("w1 w2\nw3 w4\n\nw5 w6 w7\n")
    return tmp_path


def run(folder, *extra):
    sizes = ["--context", "12", "--tp", "2"]
    llama.main(["--model", str(folder), "--text", str(folder / "text"), "--prompt", "w1", *sizes, *extra])


def logits_of(model, tokens):
    """For one document alone in its row."""
    tokens = np.array([tokens])
    return forward(model, tokens, np.arange(tokens.size)[None], np.zeros_like(tokens), jnp.float32)[0]


def reference_logits(stored, tokens):
    """Llama in NumPy, a head at a time, on the tensors as they are stored. A rotary pair is a complex number."""
    w = {name.removeprefix("model.").removesuffix(".weight"): x.astype(float) for name, x in stored.items()}
    iterations = np.exp(
        1j * np.outer(range(len(tokens)), CONFIG["rope_theta"] ** -np.linspace(0, 1, HEAD_DIM // 2, False))
    )

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * w[name]

    def turned(x):
        return (x[:, : HEAD_DIM // 2] + 1j * x[:, HEAD_DIM // 2 :]) * iterations

    def head(q, k, v):
        weights = np.tril(np.exp((turned(q) @ turned(k).conj().T).real / np.sqrt(HEAD_DIM)))
        return weights / weights.sum(-1, keepdims=True) @ v

    x = w["embed_tokens"][tokens]
    for layer in (f"layers.{i}" for i in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ w[f"{layer}.self_attn.{n}_proj"].T).reshape(len(x), -1, HEAD_DIM) for n in "qkv")
        heads = [head(q[:, i], k[:, i * KEY_HEADS // HEADS], v[:, i * KEY_HEADS // HEADS]) for i in range(HEADS)]
        x = x + np.hstack(heads) @ w[f"{layer}.self_attn.o_proj"].T
        gate, up = (norm(x, f"{layer}.post_attention_layernorm") @ w[f"{layer}.mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "norm") @ w.get("lm_head", w["embed_tokens"]).T


def test_it_learns_packed_documents_on_three_axes(folder, capsys):
    run(folder, "--steps", "40", "--learning-rate", "0.02")
    output = capsys.readouterr().out
    ours, theirs = map(float, re.search(r"(\S+) on the mesh, (\S+) on one device", output).groups())
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert re.search(r"model/layers/key/kernel/value .* \[pp, -, tp, -\]", output)
    assert "Training on 7 tokens in 2 documents." in output
    assert "Before: w1 w2 w3 w4" not in output
    assert output.endswith("After: w1 w2 w3 w4\n" * 2)


def test_a_tied_model_has_the_reference_logits(folder):
    got = logits_of(llama_model.load(folder), DOCUMENTS[0])
    np.testing.assert_allclose(got, reference_logits(tensors(), DOCUMENTS[0]), atol=1e-4)


def test_an_untied_model_in_two_files_has_the_reference_logits(folder):
    stored = tensors(tied=False)
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    configure(folder, tie_word_embeddings=False)
    got = logits_of(llama_model.load(folder), DOCUMENTS[0])
    np.testing.assert_allclose(got, reference_logits(stored, DOCUMENTS[0]), atol=1e-4)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_scaling_keeps_fast_pairs_and_slows_slow_ones(key):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    rope |= {
        "rope_theta": 1000,
        "original_max_position_embeddings": 50 * np.pi,
    }  # The pairs turn 25, 2.5 and 0.25 times.
    frequencies = llama_model.rotary_frequencies({key: rope}, 6)
    assert frequencies == pytest.approx([1, 0.1 * (1 + 1 / 8) / 2, 0.01 / 8])


def test_packing_restarts_positions_and_never_predicts_the_next_document():
    batch = next(llama.packed_batches([[1, 2, 3]], end_token=9, rows=2, context=4))
    assert {name: rows.tolist() for name, rows in batch.items()} == {
        "tokens": [[1, 2, 3, 1], [2, 3, 1, 2]],
        "targets": [[2, 3, 9, 2], [3, 9, 2, 3]],
        "segments": [[0, 0, 0, 1], [1, 1, 2, 2]],
        "positions": [[0, 1, 2, 0], [0, 1, 0, 1]],
    }


def test_packed_documents_do_not_see_each_other(folder):
    model, batch = llama_model.load(folder), next(llama.packed_batches(DOCUMENTS, 0, rows=1, context=7))
    packed = forward(model, batch["tokens"], batch["positions"], batch["segments"], jnp.float32)
    for segment in range(2):
        own = batch["segments"] == segment
        np.testing.assert_allclose(packed[own], reference_logits(tensors(), batch["tokens"][own]), atol=1e-4)


def test_training_multiplies_in_bfloat16(folder):
    batch = next(llama.packed_batches(DOCUMENTS, 0, rows=1, context=7))
    text = jax.jit(llama.loss_fn, static_argnums=2).lower(llama_model.load(folder), batch, jnp.bfloat16).as_text()
    with_weights = re.findall(rf"dot_general.*: \(.*, tensor<(?:{WIDTH}x\S+|\S+x{WIDTH}x)(bf16|f32)>\)", text)
    assert with_weights == ["bf16"] * 8


def test_the_cache_gives_the_full_logits_on_the_mesh(folder):
    def decoded(model, tokens):
        first, cache = model.decode(tokens[:, :3], 0, model.empty_cache(*tokens.shape))
        later = jax.lax.scan(lambda cache, i: model.decode(tokens[:, i, None], i, cache)[::-1], cache, jnp.arange(3, 7))
        return jnp.concatenate([first[None], later[1]])

    tokens = np.arange(14).reshape(2, 7)
    specs = {"tokens": ["dp", None]} | {name: spec for name, spec in llama.SPECS.items() if name.startswith("model")}
    got = mp.jit(decoded, mp.ProcessMesh.grid(pp=2, dp=2, tp=2), specs=specs)(llama_model.load(folder), tokens)
    np.testing.assert_allclose(got, np.stack([reference_logits(tensors(), row)[2:] for row in tokens], 1), atol=1e-4)


def test_sampling_moves_no_weights_for_each_token(folder):
    specs = {"prompts": ["dp", None]} | {name: spec for name, spec in llama.SPECS.items() if name.startswith("model")}
    sampler = mp.jit(llama.sample, mp.ProcessMesh.grid(pp=2, dp=2, tp=2), specs=specs)
    plan = sampler.plan(llama_model.load(folder), np.ones((2, 1), np.int32), jax.random.key(0))
    for_each_token = [np.prod(c.shape) for c in plan.collectives if c.count >= llama.SAMPLE_TOKENS]
    assert 0 < max(for_each_token) <= HIDDEN


def test_documents_are_read_as_windows_saves_them(tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n \r\n\r\nthree\r\n")
    assert llama.read_documents(tmp_path / "text") == ["one\ntwo", "three"]


@pytest.mark.parametrize(
    ("extra", "changes", "message"),
    [
        (["--context", "41"], {}, "--context is 41, but the model has 40 positions"),
        (["--prompt", "w1 " * 9], {}, "--prompt has 9 tokens; give 1 to 8"),
        (["--prompt="], {}, "--prompt has 0 tokens"),
        (["--text", "missing"], {}, "No such file"),
        (["--model", "./no/such/folder"], {}, "there is no such folder"),
        ([], {"text": b" \n\n"}, "has no text"),
        ([], {"text": "w1".encode("utf-16")}, "is not UTF-8"),
        ([], {"model.safetensors": b"damaged"}, "cannot load"),
        ([], {"tokenizer.json": b"{"}, "cannot load"),
        ([], {"model_type": "gemma"}, "its model_type is 'gemma'"),
        ([], {"rope_scaling": {"type": "yarn"}}, "its rope scaling is 'yarn'"),
        ([], {"eos_token_id": None}, "its config.json has no eos_token_id"),
        ([], {"eos_token_id": WORDS}, "token 24 is not among the model's 24 words"),
        ([], {"tie_word_embeddings": False}, "it has no lm_head.weight"),
        ([], {"num_hidden_layers": 1}, "it has model.layers.1"),
        ([], {"intermediate_size": 8}, r"has the shape \(16, 40\), but its config.json implies \(16, 8\)"),
    ],
)
def test_bad_input_is_explained_in_one_line(extra, changes, message, folder):
    files = {name: content for name, content in changes.items() if isinstance(content, bytes)}
    configure(folder, **({} if files else changes))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\Allama\.py: .*{message}.*\Z"):
        run(folder, *extra)
