"""Completes the annotations: propagation finds the options, cost chooses among them."""
