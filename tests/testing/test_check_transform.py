"""`check_transform` catches each kind of faulty stage, and says what is wrong."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch

import funcopt as fo
from funcopt.testing import check_transform

SLOW = ("compile", "fuse")


class Kept(NamedTuple):
    value: Any


def each(fn, *trees):
    return {
        k: None if x is None else fn(x, *[t[k] for t in trees[1:]]) for k, x in trees[0].items()
    }


def zeros(params):
    return Kept(each(torch.zeros_like, params))


def stateless(fn):
    return fo.GradientTransformation(lambda p: (), lambda u, s, p: (each(fn, u), s))


def stateful(init, new_state):
    return fo.GradientTransformation(init, lambda u, s, p: (u, new_state(u, s)))


def hidden_counter():
    calls = []
    return stateless(lambda u: calls.append(1) or u / len(calls))


def one_buffer_twice(params):
    return (zeros(params),) * 2


def half_precision_adam(updates, state, params):
    return each(lambda u, p: u / (u.to(p.dtype) ** 2).sqrt(), updates, params), state


def fills_gaps(updates, state, params):
    return {k: torch.zeros_like(params[k]) if u is None else u for k, u in updates.items()}, state


def decays_all(updates, state):
    return Kept({k: v / 2 + (0 if updates[k] is None else 1) for k, v in state.value.items()})


@dataclass(frozen=True)
class Centred(fo.Rule):
    """It reduces over the leaf, but promises not to."""

    elementwise = True

    def update_leaf(self, grad, param, shared):
        return grad - grad.mean()


FAULTS = {
    "in place": ("purity", stateless(lambda u: u.mul_(2)), r"in place.*grads\['bias'\]"),
    "hidden state": ("purity", hidden_counter(), "outside the state"),
    "global generator": ("purity", stateless(torch.randn_like), "global generator"),
    "python count": ("state", stateful(lambda p: Kept(0), lambda u, s: s), "only tensors"),
    "lazy state": ("state", stateful(lambda p: Kept({}), lambda u, s: Kept(u)), "structure"),
    "drifting dtype": (
        "state",
        stateful(lambda p: Kept(torch.tensor(0)), lambda u, s: Kept(s.value + 0.5)),
        r"state\['value'\] is torch.float32 .*not torch.int64",
    ),
    "graph in the state": (
        "state",
        stateful(lambda p: Kept(each(torch.clone, p)), lambda u, s: s),
        "autograd graph",
    ),
    "keeps the gradient": ("aliasing", stateful(zeros, lambda u, s: Kept(u)), "shares memory"),
    "keeps the parameter": ("aliasing", stateful(Kept, lambda u, s: s), r"with params\['"),
    "one buffer twice": ("aliasing", stateful(one_buffer_twice, lambda u, s: s), r"with state\["),
    "None as zero": ("none", fo.GradientTransformation(zeros, fills_gaps), "is a tensor, though"),
    "state decays": ("none", stateful(zeros, decays_all), r"the state's value\['bias'\] differs"),
    "half squares": ("half", fo.GradientTransformation(zeros, half_precision_adam), "float16"),
    "real only": ("complex", stateless(torch.sign), "complex"),
    "host read": ("device", stateless(lambda u: u / max(1, u.norm().item())), "meta"),
    "branch on a value": ("vmap", stateless(lambda u: u if u.sum() > 0 else -u), "vmap"),
    "cut graph": ("derivatives", stateless(torch.detach), "finite differences give"),
    "graph break": ("compile", stateless(lambda u: u if u.sum() > 0 else -u), "ata.dependent"),
    "not elementwise": ("fuse", Centred(), "elementwise"),
    "lambda": ("pickle", stateless(torch.neg), "pickle"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_catches(fault):
    check, tx, words = FAULTS[fault]
    with pytest.raises(AssertionError, match=f"- {check}: .*{words}"):
        check_transform(tx, only=check)


def test_lists_every_failure_and_how_to_skip_it():
    tx = stateless(lambda u: u.detach().sign())
    with pytest.raises(AssertionError, match=r"(?s)- complex: .*- pickle: .*'complex', 'pickle'\)"):
        check_transform(tx, skip=SLOW)
    check_transform(tx, skip=(*SLOW, "complex", "pickle"))


def gain_init(params):
    return fo.EmptyState()


def gain_update(updates, state, params, *, gain):
    return each(lambda u: -gain * u, updates), state


@pytest.mark.parametrize("extras", [{"gain": 0.1}, lambda p, g, i: {"gain": torch.tensor(i / 4)}])
def test_passes_extras(extras):
    tx = fo.GradientTransformation(gain_init, gain_update)
    check_transform(tx, extras=extras, skip="fuse")
    with pytest.raises(TypeError, match="gain"):
        check_transform(tx)


def test_takes_any_tree_and_leaves_it_alone():
    params = [torch.nn.Parameter(torch.ones(2, 2)), (torch.ones(0), torch.ones(3).double())]
    generator = torch.get_rng_state()
    check_transform(fo.adamw(0.1), params, skip=SLOW)
    assert params[0].eq(1).all() and torch.equal(generator, torch.get_rng_state())


def test_refuses_an_unknown_check():
    with pytest.raises(ValueError, match="`skip` is 'jit'. Pass one of 'purity'"):
        check_transform(fo.sgd(0.1), skip="jit")
