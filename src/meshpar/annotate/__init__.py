"""What users say about their tensors and ops, and how it gets into a jaxpr."""
