"""A dropless mixture of experts, with the experts split over devices: `python examples/experts.py`.

Two specs say where the tokens and the experts lie. The all-to-alls between them are meshpar's.
"""

import jax
import jax.numpy as jnp
import optax

import meshpar as mp
from meshpar.demo.cli import choose_hardware, choose_mesh

GROUPS, TOKENS, WIDTH, HIDDEN, EXPERTS = 8, 32, 32, 256, 8
OPTIMIZER = optax.adam(3e-3)


def init(key):
    shapes = {"router": (WIDTH, EXPERTS), "up": (EXPERTS, WIDTH, HIDDEN), "down": (EXPERTS, HIDDEN, WIDTH)}
    keys = jax.random.split(key, len(shapes))
    params = {name: jax.random.normal(k, shape) * shape[-2] ** -0.5 for k, (name, shape) in zip(keys, shapes.items())}
    return params, OPTIMIZER.init(params)


def feed_forward(weights, rows, sizes):
    """The rows are sorted by expert, and `sizes` says how many each expert has."""
    hidden = jax.nn.gelu(jax.lax.ragged_dot(rows, weights["up"], sizes))
    return jax.lax.ragged_dot(hidden, weights["down"], sizes)


def mixture(params, x):
    """Each token goes to its two likeliest experts. Also returns a loss that keeps the experts equally busy."""
    likelihoods = jax.nn.softmax(x @ params["router"])
    gates, choices = jax.lax.top_k(likelihoods, 2)
    answers = mp.experts(feed_forward, {name: params[name] for name in ("up", "down")}, x, choices)
    imbalance = EXPERTS * (likelihoods.mean((0, 1)) * jax.nn.one_hot(choices, EXPERTS).mean((0, 1, 2))).sum()
    return x + (gates[..., None] * answers).sum(-2), imbalance


def loss_fn(params, batch):
    y, imbalance = mixture(params, batch)
    return jnp.square(y - jnp.abs(batch)).mean() + 0.01 * imbalance


def train_step(params, opt_state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def batch_at(number):
    return jax.random.normal(jax.random.key(number), (GROUPS, TOKENS, WIDTH))


def main(steps=100):
    specs = {"batch": [("dp", "ep"), None, None], "params/up": ["ep", None, None]}
    mesh = choose_mesh({"dp": 2, "ep": 4})
    step = mp.jit(train_step, mesh, specs=specs, hardware=choose_hardware(mesh), donate_argnums=(0, 1))
    plan = step.plan(*jax.eval_shape(init, jax.random.key(0)), batch_at(0))
    print(plan)
    state, losses = plan.create(init, jax.random.key(0)), []
    for number in range(steps):
        *state, loss = step(*state, batch_at(number))
        losses.append(float(loss))
    print(f"\nLoss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    return losses


if __name__ == "__main__":
    main()
