"""Running a case fused, beside eager steps."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import pytrees
from funcopt._core.dispatch import eager
from funcopt._core.step import step
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import compiler
from funcopt._engine.backends.triton import launch
from funcopt._engine.runtime.fused import fuse
from funcopt.testing._catalogue import Case
from funcopt.testing._paths import own_code
from funcopt.testing._trial import copied, each, expect, expect_close, expect_equal, normal_like

WRONG_KERNEL = "gave wrong values"  # what the engine says of a kernel that fails its own trial


def ways(fused: Any, device: torch.device) -> list[str]:
    """The back end of the last call on `device`, and each fallback with its reason."""
    pattern = rf"^(?:  |Scalars: )(.+) on {device}[:.]|^(fallback: .+)\."
    return [way or remark for way, remark in re.findall(pattern, fused.explain(), re.MULTILINE)]


def expect_sound(fused: Any) -> None:
    expect(WRONG_KERNEL not in fused.explain(), "A kernel failed the engine's own trial.")


def compiled(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call` as one graph, through Inductor if that has a compiler for the device."""

    @functools.cache
    def on(device: torch.device) -> Any:
        whole = own_code(lambda *trees: call(*trees))
        backend = "inductor" if _has_compiler(device) else "aot_eager"
        return torch.compile(whole, fullgraph=True, backend=backend)

    return lambda params, *rest: on(pytrees.leaves(params)[0].device)(params, *rest)


def _has_compiler(device: torch.device) -> bool:
    if device.type == "cpu":
        return compiler.find() is not None
    try:
        launch.require(device)
    except Unavailable:
        return False
    return True


def _untipped(found: Tensor, wanted: Tensor) -> Tensor:
    """A last place that differs may tip the rounding of a code, so a few codes may differ."""
    is_codes = found.dtype == wanted.dtype == torch.uint8 and found.shape == wanted.shape
    return wanted if is_codes and (found != wanted).sum() <= 1 + found.numel() // 1000 else found


def compare(case: Case, device: torch.device, backend: str, ran: list[str]) -> str:
    """Raise at the first step that is wrong. How each one ran is added to `ran`.

    Each eager step starts from the fused run's values, so rounding does not build up.
    """
    for donate in (True,) if case.through else (True, False):
        params = case.empty(device)
        each(torch.Tensor.copy_, params, normal_like(params, seed=0))
        state, fused = case.tx.init(params), fuse(case.tx, donate=donate, backend=backend)
        call = case.through(fused) if case.through else fused
        double = all(p.dtype == torch.float64 for p in pytrees.leaves(params))
        precision = torch.float64 if double else torch.float32
        for index in range(case.steps):
            when = f"At step {index + 1} with donate={donate}"
            given = {"params": params, "grads": case.grads(params, index), "state": state}
            kept = {"grads": given["grads"]} if donate else given
            before = copied(kept)
            with eager():
                wanted = step(case.tx, *copied(list(given.values())), **case.extra)
            params, state = call(*given.values(), **case.extra)
            ran += ways(fused, device)
            expect_sound(fused)
            expect_close(params, wanted[0], "params", when, 1.0, precision)
            expect_close(
                each(_untipped, state, wanted[1]), wanted[1], "state", when, 1.0, precision
            )
            expect_equal(kept, before, "the input", when)
            if donate:
                expect_equal(given["params"], params, "the donated params", when)
    return "ok"


def compare_compiled(case: Case, device: torch.device, backend: str, ran: list[str]) -> str:
    """A pure step under `torch.compile`. With no back end named, it is `funcopt.step`."""
    params, fused = normal_like(case.empty(device), seed=0), fuse(case.tx, backend=backend)
    call = compiled((lambda *trees: step(case.tx, *trees)) if backend == "auto" else fused)
    state = case.tx.init(params)
    for index in range(case.steps):
        given = params, case.grads(params, index), state
        with eager():
            wanted = step(case.tx, *given)
        before, (params, state) = copied(given), call(*given)
        when = f"At step {index + 1}, compiled"
        expect_close((params, state), wanted, "results", when, 1.0, torch.float32)
        expect_equal(given, before, "the input", when)
    ran += ways(fused, device)
    return "ok"


def compare_transformed(case: Case, device: torch.device, backend: str, ran: list[str]) -> str:
    """A pure step under `vmap` and `grad`. With no back end named, it is `funcopt.step`'s too."""
    empty = each(lambda x: x.expand(2, *x.shape), case.empty(device))
    params, grads = normal_like(empty, seed=0), case.grads(empty, 0)
    state = torch.vmap(case.tx.init)(params)

    def outcome(call: Any) -> Any:
        def size(*trees: Any) -> Any:
            moved, new = call(*trees)
            return sum(x.square().sum() for x in moved.values()), (moved, new)

        return torch.vmap(torch.func.grad(size, has_aux=True))(params, grads, state)

    fused, pure = fuse(case.tx, backend=backend), functools.partial(step, case.tx)
    with eager():
        wanted = outcome(pure)
    for call in (fused, pure) if backend == "auto" else (fused,):
        expect_close(outcome(call), wanted, "results", "Under vmap and grad", 1.0, torch.float32)
    ran += ways(fused, device)
    return "ok"
