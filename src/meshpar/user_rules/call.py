"""The primitive that carries a `Kernel` through JAX's transformations, whole."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from meshpar import compat
from meshpar.annotate.trees import is_array
from meshpar.errors import ShardingError, ShardingWarning
from meshpar.independence.reading import calls_out, is_opaque, read
from meshpar.independence.source import Source, refusing_nnx_changes
from meshpar.user_rules.kernel import Forward, Kernel, Mapped, Tangent
from meshpar.user_rules.notation import factors_of

kernel_p = Primitive("shard_op")
kernel_p.multiple_results = True


class Types(NamedTuple):
    """JAX's abstract values, at the shapes of the step."""

    operands: tuple[Any, ...]
    results: tuple[Any, ...]


def call_with_rule(fn: Callable[..., Any], rule: Any, args: Any, kwargs: Mapping[str, Any], subject: str) -> Any:
    """`fn(*args, **kwargs)` as one op, if it holds a kernel, and else as its own ops.

    The rule covers the arrays in `args`; those in `kwargs` are never split.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if is_array(leaf)]
    operands, by_position = [leaves[i] for i in places], sum(map(is_array, jax.tree.leaves(args)))
    # The function gets a NumPy scalar as it is, since it may be a size.
    static = {i: leaf for i, leaf in enumerate(leaves) if not is_array(leaf) or isinstance(leaf, np.generic)}
    changes_arguments = False

    def nested(*arrays: Any) -> Any:
        nonlocal changes_arguments
        given = dict(zip(places, arrays)) | static
        own_args, own_kwargs = copies = structure.unflatten(given[i] for i in range(len(given)))
        before = jax.tree.flatten(copies)
        made = fn(*own_args, **own_kwargs)
        after = jax.tree.flatten(copies)
        changes_arguments |= after[1] != before[1] or any(map(operator.is_not, after[0], before[0]))
        return made

    with refusing_nnx_changes(subject, "pass it as an argument"):
        jaxpr, results = jax.make_jaxpr(nested, return_shape=True)(*operands)
    source = Source(lambda *arrays: jax.tree.leaves(nested(*arrays)), jaxpr, subject)
    if changes_arguments:
        _set_rule_aside(source)
        return fn(*args, **kwargs)
    shapes = [aval.shape for aval in jaxpr.in_avals]
    text = rule(*shapes[:by_position]) if callable(rule) else rule
    left, right = factors_of(text, shapes[:by_position], [aval.shape for aval in jaxpr.out_avals], subject)
    left += [factors_of("_ " * len(shape) + "->", [shape], [()], subject)[0][0] for shape in shapes[by_position:]]
    made = _bind(Kernel(source, left, right), operands, jaxpr.out_avals) if _needs_rule(source) else source(*operands)
    return jax.tree.unflatten(jax.tree.structure(results), made)


def _calls_out(source: Source) -> bool:
    return compat.any_equation(lambda eqn: calls_out(eqn.primitive.name), compat.open_jaxpr(source.jaxpr)[0])


def _set_rule_aside(source: Source) -> None:
    """A function that changes its arguments has changed only copies so far, so it is to be called on the originals."""
    if not source.is_repeatable:
        raise ShardingError(
            f"{source.subject} changes its arguments, and computes something else each time that it is traced; return "
            "the new values instead."
        )
    if _calls_out(source):
        warnings.warn(
            f"{source.subject} changes its arguments, so the rule is set aside and its kernel is not split; give the "
            "rule to a function of just the kernel.",
            ShardingWarning,
            stacklevel=2,
        )


def _needs_rule(source: Source) -> bool:
    """Only a kernel does. Other ops are planned by their own rules, which cannot be untrue."""
    jaxpr, subject = source.jaxpr, source.subject
    if compat.named_axes(jaxpr) - set(jax.sharding.get_abstract_mesh().manual_axes):
        return False  # It reads along an axis of a `vmap` around it, of which the rule cannot speak.
    if source.closes_over_step:
        if _calls_out(source):
            raise ShardingError(
                f"{subject} closes over a value of the step, which its rule cannot speak of; pass that as an argument."
            )
        return False
    ops = [op for own in (jaxpr, *source.custom_derivatives()) for op in read(own).walk()]
    kernel = next(filter(is_opaque, ops), None)
    effect = next((op for op in ops if op.effectful and not op.regions and not is_opaque(op)), None)
    if kernel and effect:
        warnings.warn(
            f"{subject}: {effect} must happen once, on whole values, so the rule is set aside and {kernel} is not "
            "split; move that call out of the function.",
            ShardingWarning,
            stacklevel=2,
        )
    return kernel is not None and effect is None


def _bind(kernel: Kernel, operands: Sequence[Any], results: Sequence[Any], saving: bool = True) -> list[Any]:
    types = Types(tuple(map(jax.typeof, operands)), tuple(results))
    return kernel_p.bind(*operands, kernel=kernel, types=types, saving=saving)


def _run(*operands: Any, kernel: Kernel, types: Types, saving: bool, **_: Any) -> list[Any]:
    return kernel.run(operands, [result.shape for result in types.results], saving)


def _jvp(primals: Any, tangents: Any, *, kernel: Kernel, types: Types, saving: bool) -> Any:
    if not kernel.is_plain:  # A higher derivative has no rule, and is split as its own ops allow.
        results = kernel_p.bind(*primals, kernel=kernel, types=types, saving=saving)
        given = tuple(map(ad.instantiate_zeros, tangents))
        return results, jax.jvp(lambda *xs: _run(*xs, kernel=kernel, types=types, saving=False), (*primals,), given)[1]
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    forward, count = Forward(kernel, types.operands, types.results, moving), len(types.results)
    results = _bind(forward, primals, [*types.results, *forward.blocks.values()])
    known = [*primals, *(results[i] for i in forward.kept), *results[count:]]
    tangent_types = [result.to_tangent_aval() for result in types.results]
    operands = known + [tangents[i] for i in moving]
    found = dict(zip(forward.inexact, _bind(Tangent(forward), operands, [tangent_types[i] for i in forward.inexact])))
    return results[:count], [found.get(i, ad.Zero(aval)) for i, aval in enumerate(tangent_types)]


def _transpose(cotangents: Any, *operands: Any, kernel: Kernel, types: Types, saving: bool) -> list[Any]:
    transposed, count = kernel.transposed(), len(operands) - kernel.linear
    known = [*operands[:count], *map(ad.instantiate_zeros, cotangents)]
    gradients = _bind(transposed, known, [operand.to_ct_aval() for operand in types.operands[count:]])
    return [None] * count + [g if ad.is_undefined_primal(x) else None for g, x in zip(gradients, operands[count:])]


def _batch(axis: Any, operands: Any, dims: Any, *, kernel: Kernel, types: Types, saving: bool, **_: Any) -> Any:
    if all(dim is None for dim in dims):
        return _bind(kernel, operands, types.results, saving), [None] * len(types.results)
    # The transpose gives each linear operand a mapped cotangent, so each must be mapped.
    mapped = [dim is not None or i >= len(dims) - kernel.linear for i, dim in enumerate(dims)]
    stacked = [batching.bdim_at_front(x, d, axis.size) if m else x for x, d, m in zip(operands, dims, mapped)]
    results = [compat.reshaped(result, (axis.size, *result.shape)) for result in types.results]
    return _bind(Mapped(kernel, mapped, axis.size), stacked, results, saving), [0] * len(results)


kernel_p.def_impl(_run)
kernel_p.def_abstract_eval(lambda *_, types, **__: types.results)
mlir.register_lowering(kernel_p, mlir.lower_fun(_run))
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
batching.fancy_primitive_batchers[kernel_p] = _batch
