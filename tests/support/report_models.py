"""Plans for the tests of reports and pictures."""

import inspect
import runpy

import jax
import jax.numpy as jnp
import optax

import meshpar as mp

DP_TP = mp.ProcessMesh.grid(dp=2, tp=4)
HOSTILE = {
    "key": "<i id=key>[bold]:smile:\x1b[2J\n",
    "axis": '"><i id=axis>[red]',
    "file": "<i id=file>&amp;'.py",
    "comment": "</code></table><i id=source>$x$[/]",
    "name": "</title><i id=name>",
}


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def line_of(fn, text):
    """The number of the first line in the body of `fn` that has `text`."""
    source, first = inspect.getsourcelines(fn)
    return next(first + i for i, line in enumerate(source) if i and text in line)


def mlp_loss(params, x):
    for layer in params:
        with jax.named_scope("feed_forward"):
            hidden = jnp.tanh(x @ layer["up"])
            x = x + hidden @ layer["down"]
    return jnp.square(x).mean()


def trainer(loss):
    """A step with Adam, and a function from parameters to the shapes of its state."""
    tx = optax.adam(1e-3)

    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    return step, lambda params: jax.eval_shape(tx.init, params)


def layered_plan(layers, specs=None, mesh=DP_TP, pipeline=None, rows=32, width=64, hardware=None):
    step, state = trainer(mlp_loss)
    params = [{"up": shaped(width, 4 * width), "down": shaped(4 * width, width)}] * layers
    specs = specs or {"x": ["dp", None], "params/*/up": [None, "tp"]}
    step = mp.jit(step, mesh, specs=specs, pipeline=pipeline, donate_argnums=(0, 1), hardware=hardware)
    return step.plan(params, state(params), shaped(rows, width))


def hostile_plan(folder):
    """Markup in every kind of name that a user can give."""
    path = folder / HOSTILE["file"]
    path.write_text(f"def step(params, x):\n    return x @ next(iter(params.values()))  # {HOSTILE['comment']}\n")
    step = runpy.run_path(str(path))["step"]
    step.__name__ = HOSTILE["name"]
    mesh, specs = mp.ProcessMesh([0, 1], [HOSTILE["axis"]]), {"x": [None, HOSTILE["axis"]]}
    return mp.jit(step, mesh, specs=specs).plan({HOSTILE["key"]: shaped(8, 8)}, shaped(8, 8))
