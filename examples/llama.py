"""Fine-tunes a published Llama on packed text, with data, tensor and pipeline splits: `python examples/llama.py`."""

import itertools
import math
import re
import sys

import fine_tuning
import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import optax
from flax import nnx

import meshpar as mp
from meshpar.demo.cli import choose_hardware, choose_mesh
from meshpar.demo.data import printable, python_manual

# The first dimension of a layer's weight is the stack of layers, so "pp" there gives each stage its own.
SPECS = {
    "batch/*": ["dp", None],
    "model/layers/query/*": ["pp", None, "tp", None],
    "model/layers/up/*": ["pp", None, "tp"],
    "model/layers/*": ["pp", ...],
    "model/[eh]*": ["tp", None],  # These are `embed` and, in an untied model, `head`.
}
SAMPLE_TOKENS = 32


def loss_fn(model, batch, dtype):
    logits = model(batch["tokens"], batch["positions"], batch["segments"], dtype)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def exact_loss(model, batch):
    with jax.default_matmul_precision("highest"):  # Accelerators round float32 matmuls coarsely by default.
        return loss_fn(model, batch, jnp.float32)


def train_step(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(loss_fn)(model, batch, jnp.bfloat16)
    optimizer.update(model, grads)
    return loss


def sample(model, prompts, key):
    return llama_model.generate(llama_model.cast(model, jnp.bfloat16), prompts, key, SAMPLE_TOKENS)


def read_documents(path):
    """The texts between blank lines."""
    if path is None:
        return python_manual().decode().splitlines()
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    return [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]


def packed_batches(documents, end_token, rows, context):
    """Endless batches of shuffled documents, laid end to end with no padding.

    A document's last target is `end_token`, never the next document's start. Rows of 4 for `a b c` and `d e`:

        tokens     a b c d | e ...
        targets    b c $ e | $
        segments   0 0 0 1 | 1
        positions  0 1 2 0 | 0
    """
    rng = np.random.default_rng(0)
    shuffled = (documents[i] for _ in itertools.count() for i in rng.permutation(len(documents)))
    stream = ((*pair, i) for i, ids in enumerate(shuffled) for pair in itertools.pairwise([*ids, end_token]))
    while True:
        chunk = np.array(list(itertools.islice(stream, rows * context)), np.int32)
        tokens, targets, segments = chunk.T.reshape(3, rows, context)
        positions = np.array([np.arange(context) - np.searchsorted(row, row) for row in segments], np.int32)
        yield {"tokens": tokens, "targets": targets, "segments": segments, "positions": positions}


def fine_tune(model, batches, write, mesh, hardware, options):
    def with_optimizer(model):
        adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(options.learning_rate))
        return model, nnx.Optimizer(model, adamw, wrt=nnx.Param)

    pipeline, first = mp.Pipeline(options.microbatches), next(batches)
    specs = SPECS | {"optimizer": mp.Spread("dp")}
    step = mp.jit(train_step, mesh, specs=specs, pipeline=pipeline, hardware=hardware, donate_argnums=(0, 1))
    plan = step.plan(*nnx.eval_shape(with_optimizer, model), first)
    print(f"\n{plan}\n", flush=True)

    on_one_device = float(jax.jit(exact_loss)(model, first))
    model, optimizer = plan.create(with_optimizer, *plan.place(model))
    on_mesh = float(mp.jit(exact_loss, mesh, specs=SPECS, pipeline=pipeline, hardware=hardware)(model, first))
    print(f"First float32 loss: {on_mesh:.6f} on the mesh, {on_one_device:.6f} on one device", flush=True)
    if not math.isclose(on_mesh, on_one_device, rel_tol=1e-4):
        raise SystemExit("llama.py: the first loss is not one device's")

    write("Before:", model)
    for number, batch in zip(range(options.steps), itertools.chain([first], batches)):
        print(f"step {number + 1}  loss {float(step(model, optimizer, batch)):.4f}", flush=True)
    write("After:", model)


def run(options):
    mesh = choose_mesh({"pp": options.pp, "dp": options.dp, "tp": options.tp})
    texts = read_documents(options.text)
    model, tokenizer = fine_tuning.load(options.model, llama_model.FILES, llama_model.load)
    config = model.config
    if options.context > config.positions:
        raise ValueError(f"--context is {options.context}, but the model has {config.positions} positions")
    documents = [encoded.ids for encoded in tokenizer.encode_batch(texts) if encoded.ids]
    if not documents:
        raise ValueError(f"{options.text} has no text")
    prompt = tokenizer.encode(options.prompt).ids
    if not 0 < len(prompt) <= config.positions - SAMPLE_TOKENS:
        raise ValueError(f"--prompt has {len(prompt)} tokens; give 1 to {config.positions - SAMPLE_TOKENS}")
    if (largest := max(map(max, [prompt, config.end_tokens, *documents]))) >= config.words:
        raise ValueError(
            f"token {largest} is not among the model's {config.words} words; are its files from one model?"
        )
    print(f"Training on {sum(map(len, documents)):,} tokens in {len(documents):,} documents.")
    hardware, prompts = choose_hardware(mesh, options.hardware), np.int32([prompt] * options.dp)
    # The weights need no spec here, since they arrive split. Each index of "dp" writes a sample of its own.
    sampler = mp.jit(sample, mesh, specs={"prompts": ["dp", None]}, hardware=hardware)

    def write(label, model):
        for row in sampler(model, prompts, jax.random.key(0)).tolist():
            tokens = itertools.takewhile(lambda token: token not in config.end_tokens, row)
            text = " ".join(tokenizer.decode([*prompt, *tokens]).split())
            print(label, printable(text.encode(), sys.stdout.encoding), flush=True)

    batches = packed_batches(documents, config.end_tokens[0], options.batch, options.context)
    fine_tune(model, batches, write, mesh, hardware, options)


def main(argv=None):
    counts = {"steps": 10, "batch": 4, "context": 128, "microbatches": 2, "pp": 2, "dp": 2, "tp": 3}
    with fine_tuning.errors_in_one_line("llama.py"):
        run(fine_tuning.parse(argv, __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", counts))


if __name__ == "__main__":
    main()
