"""States as flat dicts of tensors. docs/checkpoints.md defines the format, which is frozen."""
