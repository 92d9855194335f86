"""`add_noise`: the Gaussian mechanism, as a stage."""

import math
import secrets
import zlib
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from funcopt import tree
from funcopt._base import checks, compat, numerics, pytrees, secrecy
from funcopt._base.checks import NonNegative, Positive, Scalar
from funcopt._base.compat.privacy import is_batched
from funcopt._base.descriptions import Field, describe
from funcopt._base.pytrees import Params, Tree, Updates
from funcopt._core import Stage
from funcopt._core.properties import Properties
from funcopt._core.protocol import GradientTransformation
from funcopt._core.recipes import factory, frozen
from funcopt._core.sums import Draws
from funcopt._distributed import groups, layout
from funcopt.privacy._inputs import is_frozen
from funcopt.tree._norms import across

_REFUSED = -1  # in place of a digest


@describe(draws=Draws("counter", rewinds=False), noise_key="key")
class KeyedNoiseState(NamedTuple):
    """The noise's key, and how many times it has been drawn from."""

    draws: Tensor
    noise_key: Tensor

    def __repr__(self) -> str:
        return f"PrivateNoiseState(draws={self.draws!r}, noise_key=<secret>)"


@describe(noise_key=Field("key", secret=True))
class SecretNoiseState(KeyedNoiseState):
    """The same, with a key from the operating system."""

    __slots__ = ()


# A checkpoint's keys are made of this name. Pickles go by `__qualname__`.
KeyedNoiseState.__name__ = SecretNoiseState.__name__ = "PrivateNoiseState"


class PrivateNoiseState:
    """What the pickles of funcopt 0.1 name. They hold the key, and do not say whose it is.

    One with two words of zeros was chosen. Any other is taken for a secret, and a stage that has a
    key of its own makes that again.
    """

    def __new__(cls, draws: Tensor, noise_key: Tensor) -> Any:
        if not noise_key[..., 2:].any():
            return KeyedNoiseState(draws, noise_key)
        return secrecy.redrawn(SecretNoiseState(draws, noise_key))


@frozen
class PrivateNoise(Stage):
    max_norm: Scalar
    noise_multiplier: Scalar
    expected_batch_size: Scalar
    key: int | Tensor | None
    group: Any
    State = KeyedNoiseState

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return Properties(
            keeps_bound=True,  # what it passes on is private already
            keeps_updates=False,
            needs_sum=True,
            fills_none=True,
            differs_by_rank=self.key is None
            and (self.group is None or self.group is groups.LEFT_OUT),
        )

    def init(self, params: Params) -> Any:
        leaves, spec = pytrees.flatten(params)
        group = None if self.group is groups.LEFT_OUT else self.group
        device = numerics.device_of(leaves)
        for index, leaf in enumerate(leaves):
            if problem := self._problem(leaf, group):
                if group is not None:  # whose other ranks may have found none, and are waiting
                    _exchanged(_secret_key(device), _REFUSED, group)
                raise ValueError(f"{pytrees.leaf_name('params', spec, index)} {problem}")
        self._check_group()
        key = _secret_key(device) if self.key is None else numerics.as_key(self.key, device)
        # Stages that have one key and other leaves, as in a partition, must not share noise.
        digest = _digest(params)
        key = key ^ numerics.as_key(digest, device)
        if group is not None:
            key = _shared(key, digest, group)
        State = SecretNoiseState if self.key is None else self.State
        return State(numerics.zero_count(device), key)

    def _check_group(self) -> Any:
        if self.key is not None:  # which is the same on all ranks already
            return None
        why = "Each would draw its own noise in privacy.add_noise, and replicas would drift apart."
        return groups.given_group("group", self.group, why)

    def _key(self, state: Any, updates: Updates) -> Tensor:
        key, group = state.noise_key, self._check_group()
        if not isinstance(state, SecretNoiseState):
            return key
        if self.key is not None:
            device = key.device
            return numerics.as_key(self.key, device) ^ numerics.as_key(_digest(updates), device)
        # Loading draws a key on each rank, and knows no group. The first rank's is the one.
        return key if group is None else across(key * int(group.rank() == 0), "sum", group)

    def _problem(self, leaf: Any, group: Any) -> str | None:
        if is_frozen(leaf) and numerics.is_inexact(leaf):
            return (
                "has requires_grad=False, but add_noise moves every leaf that it is given. Pass "
                "{name: p for name, p in model.named_parameters() if p.requires_grad}."
            )
        if self.key is None and is_batched(leaf):
            return (
                "is under vmap, where every member would get the same noise key. Call init once "
                "for each member, and stack the states."
            )
        if layout.is_sharded(leaf) and (self.key is None or group is not None):
            ranks = [] if group is None else torch.distributed.get_process_group_ranks(group)
            if not set(leaf.device_mesh.mesh.flatten().tolist()) <= set(ranks):
                return (
                    "is a DTensor, whose ranks must all have one noise key. Pass add_noise a "
                    "`group` that holds its whole mesh."
                )
        return None

    def update(self, updates: Updates, state: Any, params: Params) -> tuple[Updates, Any]:
        sums, spec = pytrees.flatten(updates)
        if any(x is None for x in sums):
            sums = self._with_zeros(sums, params)
        scales = (self.max_norm * self.noise_multiplier, 1 / self.expected_batch_size)

        def privatized(total: Tensor, noise: Tensor) -> Tensor:
            deviation, share = (numerics.scalar_for(scale, total) for scale in scales)
            if total.is_complex():  # Each of its two parts needs the whole deviation.
                deviation = deviation * math.sqrt(2)
            return (total + deviation * noise) * share

        key = self._key(state, updates if params is None else params)
        noise = tree.random_like(key, sums, draw=state.draws)
        updates = pytrees.unflatten(spec, tree.map(privatized, sums, noise, elementwise=True))
        return updates, type(state)(state.draws + 1, state.noise_key)

    def _with_zeros(self, sums: list[Any], params: Tree) -> list[Any]:
        """Zeros for each missing gradient, since whether one is missing can depend on the data."""
        if params is None:
            raise ValueError(
                "add_noise gives noise to a None gradient too, and needs its shape. "
                "Call update(grads, state, params)."
            )
        missing = [
            p if x is None and numerics.is_inexact(p) else None
            for x, p in zip(sums, pytrees.leaves(params))
        ]
        zeros = tree.map(lambda p: torch.zeros_like(numerics.promote(p)), missing, elementwise=True)
        return pytrees.overlay(zeros, sums)


def _secret_key(device: torch.device | str) -> Tensor:
    """Word by word, since torch.compile mangles an int of 128 bits that varies between calls."""
    words = [secrets.randbits(32) - 2**31 for _ in range(4)]
    return torch.tensor(words, dtype=torch.int32, device=device)


def _digest(params: Tree) -> int:
    """32 bits that tell trees apart by their paths and shapes."""
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in pytrees.leaves(params)]
    return _checksum(tuple(map(pytrees.dotted, pytrees.key_paths(params))), tuple(shapes))


@compat.constant_result
def _checksum(*description: Any) -> int:
    return zlib.crc32(repr(description).encode())


def _exchanged(key: Tensor, digest: int, group: Any) -> list[Tensor]:
    own = torch.cat([key.long(), key.new_tensor([digest], dtype=torch.int64)])
    return groups.all_gather(own, group)


def _shared(key: Tensor, digest: int, group: Any) -> Tensor:
    """The first rank's key. Ranks with different leaves would put one draw on two parameters."""
    everyone = _exchanged(key, digest, group)
    if refusing := [rank for rank, other in enumerate(everyone) if other[-1] == _REFUSED]:
        raise ValueError(
            f"Ranks {refusing} of add_noise's `group` refused their parameters, and say why."
        )
    if any(other[-1] != digest for other in everyone):
        raise ValueError(
            "The ranks of add_noise's `group` hold different parameters. Pipeline stages and "
            "hand-made shards are not supported: pass ranks that each hold the whole model."
        )
    return everyone[0][:-1].int()


@factory
def add_noise(
    max_norm: Positive,
    noise_multiplier: NonNegative,
    expected_batch_size: Positive,
    key: Annotated[int | Tensor, checks.random_key] | None = None,
    group: Any = groups.LEFT_OUT,
) -> GradientTransformation:
    """Make a sum of clipped gradients private, and turn it into a mean.

    The update is (sum + N(0, (`noise_multiplier` · `max_norm`)²)) / `expected_batch_size`. A leaf
    whose gradient is None gets noise too. Put it first in the chain, and inside
    `accumulate(..., loss="sum")` if a batch is spread over micro-batches or ranks. Only stages
    whose `Properties` say that they keep the bound may come before it.

    Args:
        max_norm: The bound that `clipped_grad` was given. A sum that it clipped to a larger one
            is refused, as is a gradient from `backward()`.
        noise_multiplier: As `calibrate_noise` gives it.
        expected_batch_size: The sample rate times the number of examples, over all ranks.
        key: An int, for repeatable noise. Whoever knows it can take the noise off. Each
            `init` on the same tree starts the same sequence. By default, each `init` draws 128
            bits from the operating system, which are never saved: loading draws others.
        group: Ranks that hold the same logical parameters. They share the first one's key, so
            replicas get the same noise. It does not sum gradients: `accumulate` does. With
            no `key` in a job of several ranks it must be given. None means this rank alone.

    >>> tx = fo.privacy.add_noise(2.0, noise_multiplier=1.0, expected_batch_size=4)
    >>> sums = [torch.zeros(100_000)]
    >>> round(tx.update(sums, tx.init(sums))[0][0].std().item(), 1)
    0.5
    """
    return PrivateNoise(
        max_norm, noise_multiplier, expected_batch_size, key, groups.checked_group("group", group)
    )
