"""What SOAP and Shampoo share: a factor for each side of a matrix, and their refresh."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics
from funcopt._base.checks import Scalar
from funcopt._base.pytrees import Params, Updates
from funcopt._core import Field, Stage, describe
from funcopt._core.recipes import frozen
from funcopt._stages.adam import Adam
from funcopt._stages.common import PER_LEAF, statistic
from funcopt._stages.matrices import MatrixRule
from funcopt._stages.orthogonal import gram_of
from funcopt._stages.refreshes import needs_of, stamps_like

COUNT, FACTORS = Field("counter", on_cpu=True), Field("slot", exact=True, spread=True)
MU, NU = Field("slot", unbiased=True, spread=True), Field("slot", spread=True)

# torch's solver raises when it fails. Only within an operation can every path catch that.
_LIBRARY = torch.library.Library("funcopt", "FRAGMENT")
_LIBRARY.define("eigh_or_nan(Tensor x) -> (Tensor, Tensor)")


def _unsolved(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_full(x.shape[:-1], math.nan), x.new_full(x.shape, math.nan)


def _solved(x: Tensor) -> tuple[Tensor, Tensor]:
    with contextlib.suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(x)
        return values.contiguous(), vectors.contiguous()
    return _unsolved(x)


def _batched(info: Any, dims: Any, x: Tensor) -> Any:
    return torch.ops.funcopt.eigh_or_nan(x.movedim(dims[0], 0)), (0, 0)


_LIBRARY.impl("eigh_or_nan", _solved, "CompositeExplicitAutograd")
_LIBRARY.impl("eigh_or_nan", _unsolved, "Meta")
torch.library.register_vmap("funcopt::eigh_or_nan", _batched, lib=_LIBRARY)


def eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rising eigenvalues of symmetric matrices, and their vectors. A failure gives NaN."""
    return torch.ops.funcopt.eigh_or_nan(x)  # type: ignore[no-any-return]


def are_finite(x: Tensor) -> Tensor:
    """A flag for each matrix, shaped to broadcast against it."""
    return (x * 0).sum((-2, -1), keepdim=True) == 0


def identity_like(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def normalized(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Constants for a solver: the matrices over their largest entries, and those entries.

    A matrix that is not finite becomes zero.
    """
    factor = torch.where(are_finite(factor), factor, 0).detach()
    largest = factor.abs().amax((-2, -1), keepdim=True)
    return factor / largest.masked_fill(largest == 0, 1), largest


@describe(count=COUNT, mu=MU, nu=NU, factors=FACTORS, solved=FACTORS)
class _Slots(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any
    factors: Any
    solved: Any  # the bases or the roots
    failures: Any


@frozen
class Kronecker(MatrixRule):
    """`first` and `due` are the lists of `Needs`, and in a leaf's copy, that leaf's flags."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    factor_decay: Scalar
    every: int
    max_factor_size: int
    first: Any = field(default=None, kw_only=True, repr=False)
    due: Any = field(default=None, kw_only=True, repr=False)
    State = _Slots
    needs_real = True

    def flags_of(self, index: int) -> dict[str, Any]:
        return {} if self.due is None else {"first": self.first[index], "due": self.due[index]}

    def adam(self) -> Adam:
        return Adam(self.b1, self.b2, self.eps, 0.0, None, False)

    def sides(self, shape: Sequence[int]) -> list[int]:
        """Of a leaf's matrices, the axes that have a factor: -2 for the rows, -1 the columns."""
        sizes = self.layout.shape(shape)
        return [s for s in (-2, -1) if sizes[s] <= self.max_factor_size and math.prod(sizes) > 0]

    def cost(self, shape: torch.Size) -> float:
        *batch, rows, columns = sizes = self.layout.shape(shape)
        products = [
            sizes[s] * (rows * columns + sizes[s] ** 2 / self.every) for s in self.sides(shape)
        ]
        return float(math.prod(batch) * sum(products))

    def init_slot(self, name: str, param: Tensor) -> Any:
        if name in ("mu", "nu"):
            return super().init_slot(name, param)
        if name == "failures":
            return torch.zeros((), dtype=torch.int32, device=param.device)
        sizes = self.layout.shape(param.shape)
        zeros = [statistic(param, *sizes[:-2], sizes[s], sizes[s]) for s in self.sides(param.shape)]
        return zeros if name == "factors" else [x + identity_like(x) for x in zeros]

    def grams(self, matrices: Tensor, sides: list[int]) -> list[Tensor]:
        return [gram_of(matrices if side == -2 else matrices.mT) for side in sides]

    def accumulated(
        self, factors: list[Tensor], matrices: Tensor, sides: list[int]
    ) -> list[Tensor]:
        pairs = zip(factors, self.grams(matrices, sides))
        return [numerics.moving_average(old, new, self.factor_decay) for old, new in pairs]


@frozen
class Refreshing(Stage):
    """Runs the rule, and keeps beside its slots when each matrix was refreshed."""

    rule: Kronecker
    layout: Any = None

    @property
    def properties(self) -> Any:  # type: ignore[override]
        return replace(PER_LEAF, replicas=self.rule.group)

    def init(self, params: Params) -> Any:
        slots = replace(self.rule, layout=self.layout).init(params)
        return self.State(*slots, stamps_like(slots.failures))

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        needs = needs_of(updates, state.refreshed, state.count, self.rule.every)
        rule = replace(self.rule, layout=self.layout, first=needs.first, due=needs.due)
        updates, slots = rule.update(updates, _Slots(*state[:-1]), params)
        return updates, self.State(*slots, needs.refreshed)


def on_sides(x: Tensor, sides: list[int], squares: list[Tensor], back: bool = False) -> Tensor:
    """Aᵀ·X·B, or with `back`, A·X·Bᵀ. A side with no factor is left as it is."""
    for side, square in zip(sides, squares):
        # Not `.mT`, which torch.compile would pass to a branch as a second, aliased input.
        square = square.transpose(-2, -1) if back == (side == -1) else square
        x = square @ x if side == -2 else x @ square
    return x


def settled(
    factors: list[Tensor], old: list[Tensor], new: list[Tensor], failures: Tensor
) -> tuple[list[Tensor], list[Tensor], list[Tensor], Tensor]:
    """After a refresh: the factors, what to use, which matrices got the new, and the failures.

    A factor that is not finite would stay so, and starts again from zero.
    """
    sound = [are_finite(factor) for factor in factors]
    taken = [flag & are_finite(x) for flag, x in zip(sound, new)]
    for flag in taken:
        failures = failures + (~flag).sum().to(failures.dtype)
    factors = [torch.where(flag, factor, 0) for flag, factor in zip(sound, factors)]
    return factors, [torch.where(*row) for row in zip(taken, new, old)], taken, failures
