"""Running a piece of a loop again as it ran at first."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcopt._base.compat import transforms


class Generators(TorchFunctionMode):
    """Notes each generator that is passed to torch, and the state in which it first came."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[torch.Generator, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and (own := kwargs.get("generator")) is not None and own not in self.states:
            with transforms.no_levels():
                self.states[own] = own.get_state()
        return func(*args, **kwargs or {})


class Moment:
    """The generators' states and autocast's settings, as they are when it is made."""

    def __init__(self, devices: set[torch.device], generators: Any) -> None:
        self.devices = [x for x in devices if x.type not in ("cpu", "meta")]
        with transforms.no_levels():
            self.states = {x: x.get_state() for x in (torch.default_generator, *generators)}
            self.on_devices = [torch.get_device_module(x).get_rng_state(x) for x in self.devices]
        kinds = {"cpu", *[x.type for x in self.devices]}
        self.casts = [(x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in kinds]

    def _restore(self) -> None:
        for generator, state in self.states.items():
            generator.set_state(state)
        for device, state in zip(self.devices, self.on_devices):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(Moment(set(self.devices), self.states)._restore)
            self._restore()
            stack.enter_context(transforms.draws_allowed())
            for kind, dtype, is_on in self.casts:
                stack.enter_context(torch.autocast(kind, dtype, is_on))
            yield


def fingerprint(olds: list[Any], news: list[Any]) -> list[Tensor]:
    """How far each plain tensor has moved, on average over the members of any `vmap`."""
    pairs = [(old, new) for old, new in zip(olds, news) if type(new) is Tensor and new.numel()]
    pairs = [(old, new) for old, new in pairs if new.is_floating_point() and new.itemsize > 1]
    with torch.no_grad():
        sizes = [(new - old).abs().float().mean() for old, new in pairs]
    with transforms.no_levels():
        return [transforms.bare(x).mean() for x in sizes]


def differ(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether most of what moved has moved otherwise than rounding would explain."""
    with transforms.no_levels():
        pairs = [(a.item(), b.item()) for a, b in zip(first, second) if not a.is_meta]
    return 2 * sum(abs(a - b) > 0.01 * a for a, b in pairs) > sum(a > 0 for a, _ in pairs)
