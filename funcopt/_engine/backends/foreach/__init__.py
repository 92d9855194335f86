"""The `torch` back end: a program as torch's own operations, on lists of tensors."""
