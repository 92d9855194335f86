"""Public names, gathered into the package."""

__all__: list[str] = []
