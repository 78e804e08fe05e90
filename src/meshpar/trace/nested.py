"""A step that is called inside another becomes part of it, and is planned and differentiated with it."""

from collections.abc import Callable
from typing import Any

import jax

from meshpar.annotate.patterns import Pattern
from meshpar.annotate.primitive import Annotation, Role, annotate
from meshpar.annotate.trees import spec_per_leaf
from meshpar.mesh import ProcessMesh, use_default_mesh
from meshpar.source import Line
from meshpar.trace.arguments import leaves_of
from meshpar.trace.arrays import to_arrays
from meshpar.trace.call import Call, is_reference


def inline(
    fn: Callable[..., Any], call: Call, patterns: list[Pattern], out_specs: Any, mesh: ProcessMesh, line: Line
) -> Any:
    """Its specs become annotations. How things are stored, NNX objects included, is for the outer step to say."""
    given = [leaf.annotation for leaf in leaves_of(call, patterns, mesh)]
    arrays = call.structure.unflatten(_annotated(x, a) if a else x for x, a in zip(call.leaves, given))
    with use_default_mesh(mesh):
        result = call.apply(fn, call.form.around(arrays, call.objects))
    if out_specs is None:
        return result
    arrays, form, objects = to_arrays(result)
    leaves, structure = jax.tree.flatten(arrays)
    specs = spec_per_leaf(out_specs, arrays, f"out_specs at {line}", mesh)
    annotated = [annotate(x, Annotation(spec, Role.OUTPUT, line)) if spec else x for x, spec in zip(leaves, specs)]
    return form.around(structure.unflatten(annotated), objects)


def _annotated(leaf: Any, annotation: Annotation) -> Any:
    if not is_reference(leaf):
        return annotate(leaf, annotation)
    leaf[...] = annotate(leaf[...], annotation)
    return leaf
