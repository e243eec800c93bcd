"""Lend and move slots of bytes. They know nothing of tensors."""
