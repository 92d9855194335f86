"""A step inside `torch.compile`."""

from typing import Any

from funcopt._core.dispatch import Function, Trees


def call(function: Function, tx: Any, trees: Trees) -> Any:
    return function.run(tx, *trees)
