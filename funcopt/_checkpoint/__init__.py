"""States as flat dicts of tensors. docs/checkpoint-format.md defines the format."""
