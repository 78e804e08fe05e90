"""Rules that users write for code that meshpar cannot read: `shard_op(rule=...)` and `register_rule`."""
