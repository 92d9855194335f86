"""The checks that other ways of running a stage agree with ordinary steps."""

import contextlib
import pickle
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._checkpoint.flat import load_state_dict, state_dict
from funcopt._core.step import step as pure_step
from funcopt._engine.runtime import fused
from funcopt.testing._eager import without
from funcopt.testing._trial import (
    Call,
    Trial,
    copied,
    each,
    expect,
    expect_equal,
    normal_like,
)


def vmap(trial: Trial) -> None:
    """Two models under one `vmap` step as each does alone."""
    first = trial.run(torch.float64)
    other = each(lambda p: 0.25 - p / 2 if numerics.is_inexact(p) else p, first[0].params)
    second = trial.run_from(other)
    params = _stacked(first[0].params, other)
    state = torch.func.vmap(lambda p: (trial.tx.init(p), torch.zeros(())))(params)[0]
    for index, (a, b) in enumerate(zip(first, second)):
        grads, extra = _stacked((a.grads, a.extra), (b.grads, b.extra))
        leaves, spec = pytrees.flatten((params, grads, state, extra))

        def step(*leaves: Any, spec: Any = spec) -> tuple[Tree, Tree]:
            params, grads, state, extra = pytrees.unflatten(spec, leaves)
            return trial.step(params, grads, state, **extra)

        dims = tuple([0 if isinstance(x, Tensor) else None for x in leaves])
        params, state = torch.func.vmap(step, in_dims=dims)(*leaves)
        wanted = _stacked(a.result, b.result)
        trial.expect_close((params, state), wanted, f"At step {index + 1} under vmap")


def _stacked(a: Tree, b: Tree) -> Tree:
    return each(lambda x, y: torch.stack([x, y]), a, b)


def derivatives(trial: Trial) -> None:
    """Reverse and forward derivatives through all the steps equal finite differences."""
    calls = trial.run(torch.float64)
    inputs = calls[0].params, [call.grads for call in calls]
    directions = normal_like(inputs, seed=1)
    weights = pytrees.leaves(normal_like(calls[0].params, seed=2))

    def outcome(shift: Tensor) -> Tensor:
        params, grads = each(lambda x, d: x if d is None else x + shift * d, inputs, directions)
        state = trial.tx.init(params)
        for call, grad in zip(calls, grads):
            params, state = trial.step(params, grad, state, **call.extra)
        rows = zip(pytrees.leaves(params), weights)
        return torch.stack([(p * w).sum().real for p, w in rows if w is not None]).sum()

    zero = torch.zeros((), dtype=torch.float64)
    wanted = (outcome(zero + 1e-7) - outcome(zero - 1e-7)) / 2e-7
    found = {
        "grad": torch.func.grad(outcome)(zero),
        "jvp": torch.func.jvp(outcome, (zero,), (zero + 1,))[1],
    }
    for mode, slope in found.items():
        expect(
            abs(slope - wanted) <= 1e-5 * trial.slack * (1 + abs(wanted)),
            f"torch.func.{mode} gives the slope {slope:.8g}; finite differences give {wanted:.8g}.",
        )


def own_code(fn: Any) -> Callable[..., Any]:
    """A copy of a function. Dynamo limits the compilations of one code object."""
    code = fn.__code__.replace(co_name=f"step_{uuid.uuid4().hex}")
    return types.FunctionType(code, fn.__globals__, closure=fn.__closure__)


def compile_(trial: Trial) -> None:
    """`torch.compile(fullgraph=True)` gives the same values, and compiles once."""
    tx, calls = trial.tx, trial.run()

    def step(params: Tree, grads: Tree, state: Tree, extra: dict[str, Any]) -> tuple[Tree, Tree]:
        return pure_step(tx, params, grads, state, **extra)

    compiled = torch.compile(own_code(step), fullgraph=True, backend=trial.backend)
    params, state = calls[0].params, calls[0].state
    seen = []
    for index, call in enumerate(calls):
        constants = each(lambda x: (x.dtype, x.shape), (call.grads, call.extra))
        with contextlib.ExitStack() as stack:
            if constants in seen:
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            params, state = compiled(params, call.grads, state, call.extra)
        seen.append(constants)
        trial.expect_close((params, state), call.result, f"At step {index + 1}, compiled")


def fuse(trial: Trial) -> None:
    """`fuse` gives the same values, and changes its inputs only if they are donated."""
    calls = list(trial.run())
    params, state = calls[-1].result
    grads, extra = trial.arguments(params, trial.steps)
    grads = without(grads, [0])
    calls.append(Call(params, grads, state, extra, trial.step(params, grads, state, **extra)))
    for donate in (False, True):
        step = fused.fuse(trial.tx, donate=donate)
        params, state = copied((calls[0].params, calls[0].state))
        for index, call in enumerate(calls):
            when = f"At step {index + 1} of fuse(donate={donate})"
            given = {"grads": copied(call.grads)}
            kept = given if donate else {**given, "params": params, "state": state}
            before = copied(kept)
            params, state = step(params, given["grads"], state, **copied(call.extra))
            expect_equal(kept, before, "the input", when)
            trial.expect_close((params, state), call.result, when)


def pickle_(trial: Trial) -> None:
    """The stage and its state go through pickle, and the run goes on exactly."""
    tx = pickle.loads(pickle.dumps(trial.tx))
    _resume(trial, tx, lambda state: pickle.loads(pickle.dumps(state)), "After unpickling")


def checkpoint(trial: Trial) -> None:
    """The state goes through `state_dict` and `load_state_dict`, and the run goes on exactly."""
    fresh = trial.tx.init(trial.params)

    def reloaded(state: Tree) -> Tree:
        return load_state_dict(fresh, state_dict(state))

    _resume(trial, trial.tx, reloaded, "After loading")


def _resume(trial: Trial, tx: Any, restored: Callable[[Tree], Tree], when: str) -> None:
    for params, grads, state, extra, wanted in trial.run():
        result = pure_step(tx, params, grads, restored(state), **extra)
        for name, a, b in zip(("params", "state"), result, wanted):
            expect_equal(a, b, name, when)
