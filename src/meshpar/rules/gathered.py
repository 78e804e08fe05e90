"""Why an op has no rule, and so runs on every device with whole operands."""

_REASONS = {
    "it has no dimension to split": "after_all create_token platform_index dim_as_value dimension_size empty2",
    "it is a collective, which has a meaning only inside a shard_map": (
        "all_gather all_to_all axis_index pmax pmin ppermute psum ragged_all_to_all"
    ),
    "a mutable reference is held whole; pass arrays in and out to split them": (
        "new_ref empty_ref get swap addupdate freeze free_ref run_state"
    ),
    "XLA's generator cannot draw a part of its stream; threefry keys can": "rng_bit_generator",
    "it exists only while JAX differentiates or removes dead code": "custom_lin dce_sink",
    "it calls code that meshpar cannot read; wrap it in jax.shard_map, or give it a rule with mp.register_rule": (
        "ffi_call pallas_call custom_partitioning call_exported cudnn_fusion compute_on xla_metadata_call "
        "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper"
    ),
}
_BY_NAME = {name: why for why, names in _REASONS.items() for name in names.split()}


def reason(name: str) -> str | None:
    """For the primitive of this name; None if meshpar has a rule for it, or has never heard of it."""
    return _BY_NAME.get(name)
