"""A short eager run of a stage, which the checks inspect and repeat in other ways."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core.dispatch import eager
from funcopt._core.protocol import GradientTransformation
from funcopt._core.step import step


class Call(NamedTuple):
    """The arguments of one step, and the `(params, state)` that it returned."""

    params: Tree
    grads: Tree
    state: Tree
    extra: dict[str, Any]
    result: tuple[Tree, Tree]


@dataclass
class Trial:
    tx: GradientTransformation
    params: Tree
    grads: Callable[[Tree, int], Tree]
    extras: Callable[[Tree, Tree, int], Mapping[str, Any]]
    steps: int
    slack: float
    backend: str
    _runs: dict[Any, list[Call]] = field(default_factory=dict)

    @property
    def step(self) -> Callable[..., tuple[Tree, Tree]]:
        return functools.partial(step, self.tx)

    def arguments(self, params: Tree, index: int) -> tuple[Tree, dict[str, Any]]:
        grads = self.grads(params, index)
        return grads, dict(self.extras(params, grads, index))

    @eager()
    def run_from(self, params: Tree) -> list[Call]:
        calls, state = [], self.tx.init(params)
        for index in range(self.steps):
            grads, extra = self.arguments(params, index)
            result = self.step(copied(params), copied(grads), copied(state), **copied(extra))
            calls.append(Call(params, grads, state, extra, result))
            params, state = result
        return calls

    def run(self, dtype: torch.dtype | None = None) -> list[Call]:
        """The run on the given parameters, or on a cast of them. It is made once."""
        if dtype not in self._runs:
            self._runs[dtype] = self.run_from(cast(self.params, dtype))
        return self._runs[dtype]

    def expect_close(self, result: Any, wanted: tuple[Tree, Tree], when: str) -> None:
        precision = numerics.record_dtype(pytrees.leaves(wanted[0]))
        for name, a, b in zip(("params", "state"), result, wanted):
            expect_close(a, b, name, when, self.slack, precision)


def named(tree: Tree, name: str) -> dict[str, Any]:
    """The leaves by their paths."""
    paths = [pytrees.describe(name, keys) for keys in pytrees.key_paths(tree)]
    return dict(zip(paths, pytrees.leaves(tree)))


def each(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Map over the tensors of a tree, and keep its other leaves."""
    leaves, spec = pytrees.flatten(tree)
    rows = zip(leaves, *[pytrees.line_up(spec, other, "tree") for other in rest])
    return pytrees.unflatten(spec, [fn(*r) if isinstance(r[0], Tensor) else r[0] for r in rows])


def copied(tree: Tree) -> Tree:
    return each(lambda x: x.detach().clone(), tree)


def cast(tree: Tree, dtype: torch.dtype | None) -> Tree:
    return copied(each(lambda x: x.to(dtype) if dtype and x.is_floating_point() else x, tree))


def normal_like(tree: Tree, seed: int) -> Tree:
    """Seeded draws that leave the global generator alone. Integer leaves get None."""
    generator = torch.Generator().manual_seed(seed)

    def draw(x: Tensor) -> Tensor | None:
        if not numerics.is_inexact(x):
            return None
        dtype = torch.complex128 if x.is_complex() else torch.float64
        return torch.randn(x.shape, dtype=dtype, generator=generator).to(x.device, x.dtype)

    return each(draw, tree)


def expect(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def pairs(tree: Tree, wanted: Tree, name: str, when: str) -> Iterator[tuple[str, Any, Any]]:
    """Each path with its two leaves, once they agree in structure, dtype, shape and device."""
    found, expected = named(tree, name), named(wanted, name)
    specs = pytrees.flatten(tree)[1], pytrees.flatten(wanted)[1]
    if specs[0] != specs[1]:
        raise AssertionError(f"{when}, the structure of {name} is {specs[0]}, not {specs[1]}.")
    for path, x in found.items():
        kinds = _kind(x), _kind(expected[path])
        expect(kinds[0] == kinds[1], f"{when}, {path} is {kinds[0]}, not {kinds[1]}.")
        if isinstance(x, Tensor):
            yield path, x.detach(), expected[path].detach()


def _kind(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
    return f"a {type(x).__name__}"


def expect_alike(tree: Tree, wanted: Tree, name: str, when: str) -> None:
    list(pairs(tree, wanted, name, when))


def expect_equal(tree: Tree, wanted: Tree, name: str, when: str) -> None:
    for path, a, b in pairs(tree, wanted, name, when):
        expect(((a == b) | ((a != a) & (b != b))).all(), f"{when}, {path} differs.")


def expect_same_move(
    found: Sequence[Tensor], wanted: Sequence[Tensor], start: Sequence[Tensor], slack: float
) -> None:
    """Two runs end apart by at most `slack` of the way that the second has gone."""
    apart, way = (
        sum(float((x.detach().float() - y.detach()).square().sum()) for x, y in zip(own, wanted))
        ** 0.5
        for own in (found, start)
    )
    expect(apart <= slack * way, f"It ends {apart:.2g} from torch's, which has moved by {way:.2g}.")


def largest(x: Tensor) -> float:
    """The largest finite magnitude."""
    sizes = x.abs().cpu().double()  # not every device has float64
    return float(sizes.nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def expect_close(
    tree: Tree, wanted: Tree, name: str, when: str, slack: float, precision: torch.dtype
) -> None:
    """Agreement to rounding, relative to the largest element of the leaf or of one like it."""
    rows = list(pairs(tree, wanted, name, when))
    # A leaf of one element may be small by cancellation, so its neighbours set its scale too.
    scale = max([largest(b) for _, _, b in rows if b.numel() > 1 and numerics.is_inexact(b)] + [0])
    for path, a, b in rows:
        if not numerics.is_inexact(a):
            expect_equal(a, b, path, when)
            continue
        relative = slack * max(
            1e-10 if precision == torch.float64 else 2e-5, 2 * torch.finfo(a.dtype).eps
        )
        limit = relative * max(largest(b), 0.01 * min(scale, 1) if b.numel() == 1 else 0)
        error = torch.where(a == b, 0, (a - b).abs())
        expect(
            (error <= limit).all(),
            f"{when}, {path} is off by {error.max() if a.numel() else 0:.2g}; "
            f"rounding explains {limit:.2g}.",
        )
