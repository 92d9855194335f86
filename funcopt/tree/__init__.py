"""Functions on trees of tensors, and on the named fields of a state."""

from funcopt.tree._fields import get, get_all_with_path, set
from funcopt.tree._map import map

__all__ = ["get", "get_all_with_path", "map", "set"]
