"""Poisson sampling, which the privacy accounting assumes."""

import secrets
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Sampler, default_collate

from funcopt._base import checks
from funcopt._distributed import groups
from funcopt.privacy import _inputs
from funcopt.privacy._empty import empty_batch

_WHY_A_GROUP = "PoissonSampler would draw from all the data on each, and spend more than `epsilon`."


class PoissonSampler(Sampler[list[int]]):
    """Lists of indices, in which each example appears independently with `sample_rate`.

    A batch has a random size, and may be empty. An empty one must still be stepped on and counted.
    Every pass over the sampler draws new batches.

    Args:
        num_examples: The size of the data set, or the data set.
        sample_rate: The expected batch size divided by `num_examples`.
        steps: Batches in one pass. The default, `round(1 / sample_rate)`, is one epoch.
        key: An int, for repeatable batches. Keep it as secret as the data. The default is 128
            bits from the operating system, which are drawn anew for a pickle.
        start: The batches that a run resumed with the same `key` has already used.
        group: Data-parallel ranks. Each samples from its own share of the examples, so that
            their batches together are one Poisson batch. In a job of several ranks it must be
            given. None means this rank alone.

    Example:
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> data = TensorDataset(torch.randn(100, 3))
        >>> sampler = fo.privacy.PoissonSampler(len(data), sample_rate=0.01, steps=50, key=0)
        >>> loader = DataLoader(data, batch_sampler=sampler, collate_fn=sampler.collate_fn(data))
        >>> min(x.shape for (x,) in loader)
        torch.Size([0, 3])
    """

    _is_secret = _group_left_out = False

    def __init__(
        self,
        num_examples: int | Sized,
        sample_rate: float,
        steps: int | None = None,
        *,
        key: int | None = None,
        start: int = 0,
        group: Any = groups.LEFT_OUT,
    ) -> None:
        if isinstance(num_examples, Sized) and not isinstance(num_examples, str):
            num_examples = len(num_examples)
        self.num_examples = checks.integer("num_examples", num_examples, at_least=1)
        self.sample_rate = _inputs.sample_rate(sample_rate)
        steps = round(1 / self.sample_rate) if steps is None else steps
        self.steps = checks.integer("steps", steps, at_least=0)
        if key is not None and not (isinstance(key, int | np.integer) and key >= 0):
            raise ValueError("`key` must be an int of 0 or more, or None for a secret one.")
        self._key = secrets.randbits(128) if key is None else int(key)
        self._drawn = checks.integer("start", start, at_least=0)
        self._is_secret, self._group_left_out = key is None, group is groups.LEFT_OUT
        group = groups.given_group("group", group, _WHY_A_GROUP)
        self._rank: int = 0 if group is None else group.rank()
        self._ranks: int = 1 if group is None else group.size()

    def __len__(self) -> int:
        return self.steps

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_key": None} if self._is_secret else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_key"] is None:
            self._key = secrets.randbits(128)

    def __iter__(self) -> Iterator[list[int]]:
        if self._group_left_out:  # The ranks may have met since.
            groups.given_group("group", groups.LEFT_OUT, _WHY_A_GROUP)
        share = len(range(self._rank, self.num_examples, self._ranks))
        for _ in range(self.steps):
            seed = np.random.SeedSequence(self._key, spawn_key=(self._rank, self._drawn))
            self._drawn += 1
            # A binomial size and a uniform subset are a coin for each example, at less cost.
            random = np.random.default_rng(seed)
            chosen = random.choice(share, random.binomial(share, self.sample_rate), replace=False)
            yield (np.sort(chosen) * self._ranks + self._rank).tolist()

    @staticmethod
    def collate_fn(dataset: Any, collate: Callable = default_collate) -> Callable[[list], Any]:
        """Wrap `collate` for a `DataLoader`, so that no examples give its usual type, empty."""
        return partial(_collate, dataset, collate)


def _collate(dataset: Any, collate: Callable, examples: list) -> Any:
    return collate(examples) if len(examples) else empty_batch(dataset, collate)
