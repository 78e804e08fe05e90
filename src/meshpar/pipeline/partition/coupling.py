"""Says why a matmul on the batch cannot run a microbatch at a time, and what `per_microbatch` would do to the loss."""

from meshpar.errors import ShardingError
from meshpar.graph.ir import COND, WHILE, Op

_REGROUPING = ("sort", "top_k", "gather", "scatter", "dynamic_", "ragged_", "cum")


def coupled(cause: Op, matmul: Op, is_total: bool, slices: int) -> ShardingError:
    """`cause` is the first op on the way to `matmul` that needs several microbatches. It may make a total of them."""
    needed = "" if cause is matmul else f", and {matmul} needs its result"
    wrapped = f"mp.per_microbatch(loss_fn, {slices})"
    if cause.regions and cause.effectful:
        return ShardingError(
            f"{cause} holds a callback, which would run once for each microbatch{needed}; move the callback out of it."
        )
    if cause.name in (WHILE, COND):
        return ShardingError(
            f"{cause} decides by all the examples of the batch at once{needed}. Write it for one example under vmap, "
            f"or wrap the loss in {wrapped}: that keeps it if the test only skips needless work, and changes it "
            "otherwise."
        )
    if is_total and cause.name in ("reduce_max", "reduce_min"):
        return ShardingError(
            f"{cause} takes the extreme of the whole batch{needed}. Take it for each example, or wrap the loss in "
            f"{wrapped}: that keeps it if the extreme cancels, as in a softmax, and changes it otherwise."
        )
    if is_total:
        return ShardingError(
            f"{cause} combines the examples of the batch{needed}, so microbatches would give another answer. If each "
            f"microbatch may stand alone, as batch norm usually does, wrap the loss in {wrapped}, which changes it in "
            "just that way; otherwise remove the pipeline."
        )
    if cause.regions:
        return ShardingError(
            f"{cause} goes through the batch's rows in turns that meshpar cannot part into {slices} microbatches"
            f"{needed}. Wrap the loss in {wrapped}: that keeps it if no turn depends on another, and changes it "
            "otherwise."
        )
    if cause.name == "reshape":
        return ShardingError(
            f"{cause} makes {list(cause.outputs[0].unpadded_shape)} of {list(cause.inputs[0].unpadded_shape)}, in "
            f"groups that {slices} microbatches cannot share out{needed}. Choose a number of microbatches that "
            f"divides theirs. {wrapped} would form other groups, which changes the loss if the rows of a group meet."
        )
    if cause.title.startswith(_REGROUPING):
        return ShardingError(
            f"{cause} orders or picks the batch's rows across microbatches{needed}. Wrap the loss in "
            f"{wrapped}: that keeps it if the rows are only regrouped and put back, as a dropless mixture of experts "
            "does, and changes it otherwise."
        )
    return ShardingError(
        f"{cause} takes the batch's rows by their place, across microbatches{needed}. Put rows that belong together "
        f"side by side, as in s[::2] - s[1::2] or s.reshape(-1, group). {wrapped} runs it too, but on each slice "
        "of the batch alone, which changes the loss if other rows then meet, as in s[:n] - s[n:]."
    )
