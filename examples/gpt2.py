"""Fine-tunes GPT-2 from its published weights, with data, tensor and pipeline splits: `python examples/gpt2.py`."""

import math
from functools import partial

import fine_tuning
import gpt2_model as model
import jax
import numpy as np
import optax

import meshpar as mp
from meshpar.demo.cli import choose_hardware, choose_mesh
from meshpar.demo.data import python_manual

# The fused q|k|v weight needs no spec. The split of the heads reaches it from `attn/c_proj`: it is stored whole
# along `tp`, and each device multiplies by its own heads' columns of each third.
SPECS = {
    "batch": ["dp", None],
    "params/wte/weight": ["tp", None],
    "params/h/*/c_proj/weight": ["tp", None],
    "params/h/*/mlp/c_fc/weight": [None, "tp"],
    "opt_state": mp.Spread("dp"),
}
SAMPLE_TOKENS = 32


def loss_fn(config, params, batch):
    with jax.default_matmul_precision("highest"):  # so that accelerators, too, can be compared with one device
        logits = model.logits(params, model.features(config, params, batch[:, :-1]))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def fine_tune(config, params, batch_at, mesh, options):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(options.learning_rate))

    def train_step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(partial(loss_fn, config))(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    pipeline = mp.Pipeline(options.microbatches)  # with no mp.stage, the model is cut into parts of equal cost
    hardware = choose_hardware(mesh, options.hardware)
    step = mp.jit(train_step, mesh, specs=SPECS, pipeline=pipeline, hardware=hardware, donate_argnums=(0, 1))
    plan = step.plan(params, jax.eval_shape(optimizer.init, params), batch_at(0))
    print(f"\n{plan}\n", flush=True)
    on_one_device = float(jax.jit(partial(loss_fn, config))(params, batch_at(0)))

    params, opt_state = plan.create(lambda params: (params, optimizer.init(params)), *plan.place(params))
    for number in range(options.steps):
        params, opt_state, loss = step(params, opt_state, batch_at(number))
        compared = "" if number else f" (on one device: {on_one_device:.6f})"
        print(f"step {number + 1}  loss {float(loss):.6f}{compared}", flush=True)
        if number == 0 and not math.isclose(loss, on_one_device, rel_tol=1e-4):
            raise SystemExit("gpt2.py: the first loss is not one device's")
    return jax.device_get(params)


def run(options):
    mesh = choose_mesh({"pp": options.pp, "dp": options.dp, "tp": options.tp})
    text = options.text.read_text("utf-8", "replace") if options.text else python_manual().decode()
    (config, params), tokenizer = fine_tuning.load(options.model, model.FILES, model.load)
    tokens, prompt = (np.array(tokenizer.encode(part).ids, np.int32) for part in (text, options.prompt))
    if options.context > min(config.n_positions, len(tokens) - 1):
        raise ValueError(
            f"--context is {options.context}, but the model has {config.n_positions} positions "
            f"and the text {len(tokens)} tokens"
        )
    if not 0 < len(prompt) < config.n_positions:
        raise ValueError(f"--prompt has {len(prompt)} tokens; give 1 to {config.n_positions - 1}")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, options.context + 1)
    generate = jax.jit(partial(model.generate, config, min(len(prompt) + SAMPLE_TOKENS, config.n_positions)))

    def batch_at(number):
        return windows[np.random.default_rng(number).integers(len(windows), size=options.batch)]

    def sample(params):
        return " ".join(tokenizer.decode(generate(params, prompt, jax.random.key(0)).tolist()).split())

    print("Before:", sample(params), flush=True)
    print("After:", sample(fine_tune(config, params, batch_at, mesh, options)))


def main(argv=None):
    counts = {"steps": 10, "batch": 8, "context": 32, "microbatches": 2, "pp": 2, "dp": 2, "tp": 2}
    with fine_tuning.errors_in_one_line("gpt2.py"):
        run(fine_tuning.parse(argv, __doc__, "distilbert/distilgpt2", counts))


if __name__ == "__main__":
    main()
