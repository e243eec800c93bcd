"""Trees of tensors: the array libraries, containers, and outputs that overlap."""
