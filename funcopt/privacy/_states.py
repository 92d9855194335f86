"""The state of `add_noise`. Pickles name these classes."""

from typing import NamedTuple

from torch import Tensor

from funcopt._base.descriptions import Field, describe


@describe(draws=Field("counter", rewinds=False), noise_key="key")
class PrivateNoiseState(NamedTuple):
    """The noise's key, and how many times it has been drawn from."""

    draws: Tensor
    noise_key: Tensor

    def __repr__(self) -> str:
        return f"PrivateNoiseState(draws={self.draws!r}, noise_key=<secret>)"


@describe(noise_key=Field("key", secret=True))
class SecretNoiseState(PrivateNoiseState):
    """The same, with a key from the operating system."""

    __slots__ = ()


SecretNoiseState.__name__ = PrivateNoiseState.__name__  # of which a checkpoint's keys are made
