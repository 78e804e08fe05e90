"""A traced step as a small graph of values, ops and regions, free of JAX's version differences."""
