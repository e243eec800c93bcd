"""The GPU transports. They lend and move slots of bytes, and know nothing of tensors."""
