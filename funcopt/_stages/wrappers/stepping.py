"""The check that a stage which a wrapper reads step by step does step at every call."""

from typing import Any

from funcopt._core import GradientTransformation
from funcopt._core.protocol import check_stage


def stepping_stage(name: str, value: Any, wrapper: str) -> GradientTransformation:
    stage = check_stage(name, value)
    if stage.properties.accumulates:
        raise ValueError(
            f"`{name}` is {stage!r}, which holds gradients back, but {wrapper} needs a step for "
            f"each gradient. Put the accumulation outside {wrapper}."
        )
    return stage
