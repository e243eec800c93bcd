"""Trees of tensors: reading them, describing them, and making results of the same kind."""
