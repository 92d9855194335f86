"""What the per-element rules share: how their slots begin, and which leaves they accept."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from funcopt import _checks, _numerics, _trees
from funcopt._checks import Scalar
from funcopt._rule import PerElement
from funcopt._trees import Tree


def magnitudes(param: Tensor, value: Scalar = 0.0) -> Tensor:
    """A slot filled with `value`, which is real even for a complex leaf."""
    return _numerics.plus(torch.zeros_like(param, dtype=_numerics.real_dtype(param.dtype)), value)


class Moments(PerElement):
    """A rule with some slots that hold magnitudes, such as second moments."""

    real_slots: ClassVar[tuple[str, ...]] = ()

    def first_magnitude(self) -> Scalar:
        return 0.0

    def init_slot(self, name: str, param: Tensor) -> Tensor:
        if name in self.real_slots:
            return magnitudes(param, self.first_magnitude())
        return super().init_slot(name, param)


class RealRule(PerElement):
    """A rule that compares values with zero, and so has no meaning for a complex leaf."""

    def _init(self, params: Tree) -> Tree:
        leaves, spec = _trees.flatten(params)
        for index, leaf in enumerate(leaves):
            if leaf is not None and leaf.is_complex():
                raise TypeError(
                    f"{_trees.leaf_name('params', spec, index)} is complex, but {self!r} needs "
                    "real leaves. Wrap the optimizer in contrib.split_real_and_imaginary."
                )
        return super()._init(params)


def fraction(name: str, value: Any) -> Any:
    """The rate of a moving average that is not bias-corrected, and so may be 1."""
    return _checks.number(name, value, at_least=0, at_most=1)
