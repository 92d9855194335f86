"""One leaf's gradient for every example of a batch, kept as factors where those are smaller.

The leaf is seen as a matrix, with its first axis for rows. Example b's gradient is a sum of

- products, `left[b].T @ right[b]`, from linear layers and convolutions;
- lookups, which add `right[b, t]` to row `ids[b, t]`, from embeddings;
- a dense part, from everything else.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics

Pair = tuple[Tensor, Tensor]

# Tokens' gradients can cancel, so errors go by S, the sum of the norms of their own gradients.
# A Gram sum of n terms is off by at most n · eps · S², in any order of adding, which is too much to
# allow for in float32. So it is taken in float64. The weighted sum rounds each token's gradient
# too, and for that, clipping adds this many eps · S² to the squared norm.
ROUNDING_MARGIN = 8

_WIDE_ELEMENTS = 2**18  # in float64 at one time, which fit in a CPU's cache


class ExampleGradients:
    """The gradients of one leaf. The forward pass announces uses; the backward pass adds them."""

    def __init__(self, leaf: Tensor, always_factor: bool = False) -> None:
        self.shape = leaf.shape
        self.dtype = numerics.working_dtype(leaf.dtype)
        self.always_factor = always_factor
        self.uses: list[str] = []
        self.tokens = 0
        self.factor_size = 0
        self.products: list[Pair] = []
        self.lookups: list[Pair] = []
        self.dense: Tensor | None = None

    @property
    def reached(self) -> bool:
        return bool(self.products or self.lookups) or self.dense is not None

    @property
    def worth_factoring(self) -> bool:
        """Whether the factors, and their Gram matrices, are smaller than the gradient."""
        return self.always_factor or max(self.factor_size, 2 * self.tokens**2) <= self.shape.numel()

    def announce(self, use: str, tokens: int) -> None:
        rows, columns = self.shape[0], self.shape[1:].numel()
        self.uses.append(use)
        self.tokens += tokens
        self.factor_size += tokens * (columns + (1 if use == "embedding" else rows))

    def add_product(self, left: Tensor, right: Tensor) -> None:
        self.products.append((left.to(self.dtype), right.to(self.dtype)))
        self._form_early()

    def add_lookup(self, ids: Tensor, right: Tensor) -> None:
        self.lookups.append((ids.long(), right.to(self.dtype)))
        self._form_early()

    def add_dense(self, gradients: Tensor) -> None:
        gradients = gradients.to(self.dtype).reshape(len(gradients), self.shape.numel())
        self.dense = gradients if self.dense is None else self.dense + gradients

    def close(self) -> str:
        """Settle on factors or a dense gradient, and say which."""
        if not self.reached:
            return "unused by the loss"
        if self.dense is not None or not self.worth_factoring:
            self._form()
        self.products, self.lookups = _joined(self.products), _joined(self.lookups)
        how = "ghost" if self.dense is None else "per example"
        if not self.uses:
            return how
        times = f", used {len(self.uses)} times" if len(self.uses) > 1 else ""
        return f"{how} ({' and '.join(sorted(set(self.uses)))}{times})"

    def squared_norms(self) -> tuple[Tensor, Tensor | None]:
        """Each example's squared norm, and what to add to be sure of an upper bound, if any."""
        if self.dense is not None:
            return _squared_rows(self.dense), None
        pairs = self.products + self.lookups
        if self.tokens == 1:
            left, right = pairs[0]
            squares = _squared_rows(right[:, 0])
            return squares * _squared_rows(left[:, 0]) if _is_real(left) else squares, None
        first = pairs[0][1]
        size = _examples(first, self.tokens**2)
        parts = [
            _gram_sums([(left[i : i + size], right[i : i + size]) for left, right in pairs])
            for i in range(0, len(first), size)
        ]
        squares, spread = (torch.cat(column) for column in zip(*parts))
        terms = self.shape[0] + self.shape[1:].numel() + self.tokens**2
        margin = ROUNDING_MARGIN * torch.finfo(self.dtype).eps
        margin += terms * torch.finfo(squares.dtype).eps
        return squares.clamp(min=0), margin * spread**2

    def weighted_sum(
        self, weights: Tensor, clean: Callable[[Tensor], Tensor], is_coarse: bool
    ) -> Tensor:
        """Σ weights[b] · gradient[b]. `clean` zeroes the examples that may hold a NaN."""
        product = _wide_product if is_coarse else torch.matmul
        if self.dense is not None:
            return product(weights.to(self.dense), clean(self.dense)).view(self.shape)
        total = None
        for left, right in self.products:
            left, right, scale = clean(left), clean(right), weights.to(right)[:, None, None]
            if left.shape[2] < right.shape[2]:
                left = left * scale
            else:
                right = right * scale
            total = product(left.flatten(0, 1).T, right.flatten(0, 1))
        for ids, right in self.lookups:
            if total is None:
                total = right.new_zeros(self.shape[0], right.shape[2])
            right = clean(right) * weights.to(right)[:, None, None]
            total.index_add_(0, ids.flatten(), right.flatten(0, 1))
        assert total is not None
        return total.view(self.shape)

    def _form_early(self) -> None:
        """Let go of factors that are too large as soon as the last has come."""
        if len(self.products) + len(self.lookups) == len(self.uses) and not self.worth_factoring:
            self._form()

    def _form(self) -> None:
        for left, right in _joined(self.products):
            self.add_dense(left.mT @ right)
        for ids, right in _joined(self.lookups):
            table = right.new_zeros(len(right), self.shape[0], right.shape[2])
            self.add_dense(table.scatter_add_(1, ids[..., None].expand_as(right), right))
        self.products, self.lookups = [], []


def _joined(pairs: list[Pair]) -> list[Pair]:
    """Several uses as one with all their tokens, whose Gram sum then holds the cross terms."""
    if len(pairs) < 2:
        return pairs
    lefts, rights = zip(*pairs)
    return [(torch.cat(lefts, 1), torch.cat(rights, 1))]


def _is_real(factor: Tensor) -> bool:
    return factor.is_floating_point()


def has_coarse_products(device: torch.device) -> bool:
    """Whether a float32 product may round its factors to bfloat16 or TF32, and so lengthen them."""
    backend: Any = torch.backends.mkldnn if device.type in ("cpu", "xpu") else torch.backends.cuda
    if backend.matmul.fp32_precision not in ("none", "ieee"):
        return True
    if device.type != "cpu":
        return False
    # The environment can ask oneDNN for it too. Smaller products never go there.
    x = torch.full((32, 32), 1 + 2**-15, dtype=torch.float32, device=device)
    with torch.autocast("cpu", enabled=False):
        return (x @ x)[0, 0].item() == 32


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    wide = torch.promote_types(b.dtype, numerics.widest_dtype(b.device))
    columns = b.split(max(1024, _budget(b) // len(b)), 1)
    a = a.to(wide)
    return torch.cat([(a @ x.to(wide)).to(b.dtype) for x in columns], -1)


def _budget(x: Tensor) -> int:
    """An accelerator gains more from few launches."""
    return _WIDE_ELEMENTS if x.is_cpu else 64 * _WIDE_ELEMENTS


def _examples(x: Tensor, each: int) -> int:
    """How many to take at a time, if each has so many elements. A CPU's threads share them out."""
    threads = torch.get_num_threads() if x.is_cpu else 1
    return max(1, _budget(x) // (each * threads)) * threads if each <= _budget(x) else 1


def _gram_sums(pairs: list[Pair]) -> Pair:
    """Each example's squared norm, and its S."""
    terms = [_gram(left, left).mul(_gram(right, right)) for left, right in pairs]
    squares = torch.stack([term.sum((1, 2)) for term in terms]).sum(0)
    spread = torch.cat([term.diagonal(dim1=1, dim2=2) for term in terms], 1).sqrt().sum(1)
    if len(pairs) == 2:
        (left, right), (ids, looked_up) = pairs
        squares = squares + 2 * (_gram(left, ids) * _gram(right, looked_up)).sum((1, 2))
    return squares, spread


def _gram(a: Tensor, b: Tensor) -> Tensor:
    """Inner products of each token of `a` with each of `b`. An id stands for a one-hot row."""
    if _is_real(b):
        size = _examples(a, max(1, a[0].numel(), b[0].numel()))
        return torch.cat(
            [_wide_gram(x, x if a is b else y) for x, y in zip(a.split(size), b.split(size))]
        )
    if _is_real(a):
        return a.gather(2, b[:, None].expand(-1, a.shape[1], -1))
    return a[:, :, None] == b[:, None]


def _squared_rows(rows: Tensor) -> Tensor:
    """Σ |x|² for each row. One norm over a long float32 row drifts, so it goes by blocks."""
    block = math.gcd(rows.shape[1], 1024)
    if block >= 32:
        rows = torch.linalg.vector_norm(rows.unflatten(1, (-1, block)), dim=2)
    return numerics.abs2(rows).sum(1)


def _wide_gram(a: Tensor, b: Tensor) -> Tensor:
    width, total = max(256, _budget(a) // a.shape[1]), None
    for x, y in zip(a.split(width, 2), b.split(width, 2)):
        x = numerics.widen(x)
        y = x if a is b else numerics.widen(y)
        total = x @ y.mT if total is None else total.baddbmm_(x, y.mT)
    assert total is not None
    return total
