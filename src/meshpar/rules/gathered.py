"""Why an op has no rule, and so runs on every device with replicated operands."""

_WRAP = "wrap the function that calls it in mp.shard_op(fn, rule=...)"
UNKNOWN = f"meshpar has no rule for it; give it one with mp.register_rule, or {_WRAP}"
UNREADABLE = f"it calls code that meshpar cannot read; {_WRAP}, which traces it again at each device's shapes"
_REASONS = {
    "it has no dimension to split": (
        "after_all create_token platform_index dim_as_value dimension_size empty2 axis_index"
    ),
    "its offsets are those of the global operands; use all_to_all": "ragged_all_to_all",
    "JAX did not turn its reference into values; pass arrays in and out to split them": (
        "new_ref empty_ref get swap addupdate freeze free_ref run_state"
    ),
    "XLA's generator cannot draw a part of its stream; threefry keys can": "rng_bit_generator",
    "it exists only while JAX differentiates or removes dead code": "custom_lin dce_sink",
    UNREADABLE: "ffi_call call_exported cudnn_fusion compute_on xla_metadata_call",
}
_BY_NAME = {name: why for why, names in _REASONS.items() for name in names.split()}


def reason(name: str) -> str | None:
    """For the primitive of this name; None if meshpar has a rule for it, or has never heard of it."""
    return _BY_NAME.get(name)


def is_kernel(name: str) -> bool:
    """Whether it is code from outside JAX's own ops, which may well be most of a step's work."""
    return reason(name) in (None, UNREADABLE)
