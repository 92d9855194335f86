"""What all schedules share, and how a stage reads one."""

from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, compat, numerics
from funcopt._core.recipes import Recipe
from funcopt.tree import _leafwise


class Schedule(Recipe):
    """A built-in schedule: a formula on a float64 tensor of steps, which can be traced."""

    def at(self, steps: Tensor) -> Tensor:
        raise NotImplementedError

    def parts(self) -> tuple[Any, ...]:
        """The schedules that this one calls, through `value_at`."""
        return ()

    def __call__(self, count: Any) -> Any:
        """The value at step `count`: a float64 tensor for a tensor, and a float for a number."""
        if isinstance(count, Tensor):
            return self.at(numerics.widen(count))
        try:
            steps = torch.as_tensor(count, dtype=torch.float64, device="cpu")
        except (TypeError, AttributeError) as error:
            raise TypeError(
                f"{self!r} was called on a {type(count).__name__}. Pass an int or a tensor. In "
                "JAX, convert the whole stage with to_optax, or use optax's schedule."
            ) from error
        value = self.at(steps)
        plain = value.ndim == 0 and not value.requires_grad
        return _as_number(value) if plain else value


def _as_number(value: Tensor) -> Any:
    return value.item() if compat.is_readable(value) else value


def is_user_code(value: Any) -> bool:
    if isinstance(value, Schedule):
        return any(is_user_code(part) for part in value.parts())
    return callable(value)


class ReadsSchedules:
    """Marks a stage whose fields may be a user's functions, which a trace cannot stand for."""

    @property
    def _as_written(self) -> list[str]:
        return [name for name, value in vars(self).items() if callable(value)]

    def _shown(self) -> dict[str, Any]:
        shown = super()._shown()  # type: ignore[misc]
        calls = any([is_user_code(value) for value in compat.attributes(self).values()])
        return {**shown, "calls_user_code": calls}


def value_at(value: Any, count: Tensor, *, any_shape: bool = False) -> Any:
    """A hyperparameter at a step: a schedule's value as a float64 tensor, or the constant."""
    if isinstance(value, Schedule):
        return value(count)
    if not callable(value):
        return value

    def call(count: Tensor) -> Tensor:
        try:
            result = value(count.to(torch.int32))
        except TypeError as error:
            error.add_note(
                "A schedule is called with one int32 tensor, the step. Write it with torch, and "
                "replace one of optax's with funcopt's of the same name."
            )
            raise
        if not isinstance(result, Tensor) or not (any_shape or result.ndim == count.ndim):
            result = checks.number("the schedule's value", result)
        return numerics.as_scalar(result, numerics.widest_dtype(count.device), count.device)

    return _leafwise.callback("", call, count)
