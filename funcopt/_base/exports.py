"""What a package exports."""

from typing import Any


def list_exports(namespace: dict[str, Any], *lazy: str) -> None:
    """Set a module's `__all__` to its public names, and those that it imports on first use.

    Type checkers see the same names in its `from m import X as X`.
    """
    namespace["__all__"] = sorted({*lazy, *[x for x in namespace if not x.startswith("_")]})
