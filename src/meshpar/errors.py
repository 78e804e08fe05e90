"""What meshpar raises and warns about."""


class ShardingError(ValueError):
    """User input that meshpar refuses. The message gives the cause and a fix."""


class ShardingWarning(UserWarning):
    """A plan that is right but probably not what was meant."""
