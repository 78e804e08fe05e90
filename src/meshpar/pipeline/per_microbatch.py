"""`per_microbatch`: for losses whose examples are coupled."""

import functools
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from meshpar.annotate.scopes import labelled
from meshpar.annotate.trees import is_array, is_key, is_under, parameter_names, path_text
from meshpar.errors import ShardingError
from meshpar.mesh.checks import is_flag, is_integer
from meshpar.nnx_objects import is_changed_in_another_trace, kept_unchanged
from meshpar.pipeline.config import Batch, checked_batch
from meshpar.pipeline.slicing import BatchLeaf, Slicer
from meshpar.source import Line, calling_line


@dataclass(frozen=True)
class Slices:
    count: int
    line: Line


def per_microbatch(
    loss_fn: Callable[..., Any], n: int, *, batch: Batch = -1, reduce: str = "mean", has_aux: bool = False
) -> Callable[..., Any]:
    """The mean (or `"sum"`) of `loss_fn` over `n` contiguous slices of the batch. It equals

        sum(loss_fn(params, part) for part in jnp.split(batch, n)) / n

    Batch norm and the like then see one slice, as they must in a pipeline; `n` is a multiple of its
    microbatch count. This is plain JAX, and means the same without meshpar. With `has_aux`, the aux of
    the slices is stacked. A key in `batch` is folded with the slice's index. An array there that does not seem
    to be by example is refused.
    """
    line = calling_line()
    subject = f"per_microbatch at {line}"
    if not callable(loss_fn):
        raise ShardingError(
            f"{subject}: loss_fn is {reprlib.repr(loss_fn)}; give a function, as in per_microbatch(loss_fn, 4)."
        )
    chosen = checked_batch(batch, subject)
    if not is_integer(n) or n < 1:
        raise ShardingError(f"{subject}: n is {n!r}; give an integer of at least 1.")
    if not isinstance(reduce, str) or reduce not in ("mean", "sum"):
        raise ShardingError(f"{subject}: reduce is {reduce!r}; give 'mean' or 'sum'.")
    if has_aux is not None and not is_flag(has_aux):
        raise ShardingError(f"{subject}: has_aux is {has_aux!r}; give True or False.")

    @functools.wraps(loss_fn, updated=())
    def sliced(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        places = [_find(loss_fn, one, len(args), kwargs, subject) for one in chosen]
        keys = list(dict.fromkeys(key for key, _ in places))
        _refuse_fp8_state(given, subject)
        _refuse_sparse([given[key] for key in keys], subject)
        pairs, structure = jax.tree.flatten_with_path([given[key] for key in keys])
        prefixes = [f"{keys.index(key)}{rest}" for key, rest in places]
        in_batch = {
            i: BatchLeaf(leaf, path_text(path[1:]) or f"argument {keys[path[0].idx]!r}", max(groups, key=len))
            for i, (path, leaf) in enumerate(pairs)
            if _varies(leaf) and (groups := [prefix for prefix in prefixes if is_under(path_text(path), prefix)])
        }
        if not in_batch:
            raise ShardingError(f"{subject}: argument {chosen[0]!r} has no array to cut; name the batch with `batch=`.")

        def one(parts: dict[int, Any]) -> Any:
            leaves = (parts.get(i, leaf) for i, (_, leaf) in enumerate(pairs))
            values = {**given, **dict(zip(keys, structure.unflatten(leaves)))}
            lost = (
                f"{subject}: the loss changes NNX state in the batch, such as an Rngs count, and the change would "
                "be lost; put a key in the batch, and make the Rngs from it inside the loss."
            )
            with kept_unchanged([values[key] for key in keys], lost):
                return loss_fn(*(values[i] for i in range(len(args))), **{key: values[key] for key in kwargs})

        stacks = Slicer(one, in_batch, int(n), subject).stacks()
        try:
            with labelled("per_microbatch", Slices(int(n), line)):
                results = _mapped(one, stacks)
        except Exception as error:
            if not is_changed_in_another_trace(error):
                raise
            raise ShardingError(
                f"{subject}: the loss changes NNX state, such as batch statistics or an Rngs count, and each slice "
                "would change it differently; or it gives a model to a transform such as nnx.scan, which writes it "
                "back. Inside the loss work on nnx.clone(model), return what changed as aux, and put the dropout key "
                "in the batch."
            ) from error
        if has_aux and not (isinstance(results, tuple | list) and len(results) == 2):
            raise ShardingError(f"{subject}: with has_aux=True the loss must return a pair, (loss, aux).")
        loss = jax.tree.map(lambda x: x.mean(0) if reduce == "mean" else x.sum(0), results[0] if has_aux else results)
        return (loss, results[1]) if has_aux else loss

    return sliced


def _mapped(fn: Callable[..., Any], stacks: Any) -> Any:
    try:
        return jax.vmap(fn)(stacks)
    except NotImplementedError:  # JAX cannot batch some ops, such as `ragged_dot`.
        return lax.map(fn, stacks)


def _find(
    fn: Callable[..., Any], which: int | str, count: int, kwargs: dict[str, Any], subject: str
) -> tuple[int | str, str]:
    """The argument's key, and the rest of the path."""
    names, rest = parameter_names(fn), ""
    if isinstance(which, str):
        name, slash, inside = which.partition("/")
        which, rest = int(name) if name.isdigit() else name, slash + inside
    passed: list[int | str] = [*range(count), *(name for name in names[count:] if name in kwargs)]
    if which in kwargs or which in names[:count]:
        return which if which in kwargs else names.index(str(which)), rest
    if isinstance(which, str) or not -len(passed) <= which < len(passed):
        raise ShardingError(
            f"{subject}: batch={which!r}, but the loss is called with {names[: len(passed)] or passed}."
        )
    return passed[which], rest


def _varies(leaf: Any) -> bool:
    return is_array(leaf) and (bool(leaf.shape) or is_key(leaf.dtype))


def _refuse_sparse(batch: Any, subject: str) -> None:
    def is_sparse(x: Any) -> bool:  # Importing that package would slow everyone's start.
        return type(x).__module__.startswith("jax.experimental.sparse")

    for part in jax.tree.leaves(batch, is_sparse):
        if is_sparse(part):
            raise ShardingError(
                f"{subject}: the batch holds a {type(part).__name__}, whose arrays are not its rows; pass its data and "
                "indices with a row for each example (n_batch=1), and build it from them inside the loss."
            )


def _refuse_fp8_state(arguments: Any, subject: str) -> None:
    """Flax returns the next FP8 scales as gradients, and those of the slices would be added up."""
    for path, _ in jax.tree.leaves_with_path(list(arguments.values())):
        if "_overwrite_with_gradient" in path_text(path):
            raise ShardingError(
                f"{subject}: {path_text(path)} is Flax's FP8 state, which the slices would sum. A pipeline handles "
                "it by itself, so remove per_microbatch, or else the FP8 ops."
            )
