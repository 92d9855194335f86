"""Trees, states, extras and masks behave as the manual says."""

import copy
import pickle
import subprocess
import sys
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optree
import pytest
import torch
import torch.utils._pytree as torch_trees

import funcopt as fo
from tests.support.paths import Run, assert_values, tensors
from tests.support.pure import eager_step

TX = fo.chain(fo.clip_by_global_norm(10.0), fo.adamw(0.1, weight_decay=0.1))


class Pair(NamedTuple):
    weight: Any
    bias: Any


@optree.register_pytree_node_class(namespace=optree.registry.__GLOBAL_NAMESPACE)
class Box:
    def __init__(self, content):
        self.content = content

    def tree_flatten(self):
        return [self.content], None, ["content"]

    @classmethod
    def tree_unflatten(cls, metadata, children):
        return cls(*children)


TREES = {
    "tensor": lambda f: f(),
    "unsorted dict": lambda f: {"z": f(), "a": [f(), (f(),)]},
    "mixed keys": lambda f: {2: f(), "a": f()},
    "OrderedDict": lambda f: OrderedDict(z=f(), a=f()),
    "defaultdict": lambda f: defaultdict(list, z=f(), a=f()),
    "named tuple": lambda f: Pair(f(), None),
    "registered class": lambda f: Box({"z": f()}),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", TREES)
def test_results_keep_the_type_and_order_of_params(name, fused):
    tx = fo.adamw(0.1, weight_decay=0.1, mask=fo.match("*"))
    params = TREES[name](lambda: torch.ones(1))
    step = fo.fuse(tx) if fused else lambda *args: eager_step(tx, *args)
    new, _ = step(params, params, tx.init(params))
    assert optree.tree_structure(new) == optree.tree_structure(params)
    assert not isinstance(new, dict) or list(new) == list(params)
    assert all(leaf.item() == pytest.approx(0.89) for leaf in optree.tree_leaves(new))


@pytest.mark.parametrize("path", ["step", "fuse", "compile"])
def test_gradients_may_come_in_other_containers(path):
    run = Run(path, fo.sgd(1.0), {})
    params = OrderedDict(z=[torch.zeros(1), torch.zeros(1)], a=torch.zeros(1))
    grads = {"a": torch.tensor([3.0]), "z": (torch.tensor([1.0]), torch.tensor([2.0]))}
    new, _ = run.step(params, grads, run.state)
    assert type(new) is OrderedDict and type(new["z"]) is list
    assert [*new["z"], new["a"]] == [-1, -2, -3] and list(new) == ["z", "a"]


def test_adam_keeps_two_buffers_and_a_count():
    params = {"w": torch.ones(3, dtype=torch.bfloat16)}
    for amsgrad, buffers in ((False, 2), (True, 3)):
        leaves = optree.tree_leaves(fo.scale_by_adam(amsgrad=amsgrad).init(params))
        assert [x.dtype for x in leaves] == [torch.int32] + [torch.float32] * buffers
    tx = fo.scale_by_adam(mu_dtype=torch.bfloat16)
    updates, state = tx.update(params, tx.init(params))
    assert (state.mu["w"].dtype, updates["w"].dtype) == (torch.bfloat16, torch.float32)


def test_state_is_the_same_for_a_constant_rate_and_a_schedule():
    params = tensors(torch.float64, w=[1])
    rates = (0.5, np.float32(0.5), torch.tensor(0.5), fo.constant_schedule(0.5), lambda t: 0.5)
    results = [fo.step(tx, params, params, tx.init(params)) for tx in map(fo.adam, rates)]
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    assert fo.tree.get(results[0][1], "learning_rate").dtype == torch.float64


def test_state_is_a_tree_to_torch_and_survives_copying():
    state = fo.adamw(0.1, mask=fo.match("a")).init(tensors(a=[1], b=[1]))
    assert len(torch_trees.tree_leaves(state)) == len(optree.tree_leaves(state)) == 7
    torch.testing.assert_close(copy.deepcopy(state), state)


def test_counts_saturate():
    params = tensors(w=[1])
    state = fo.tree.set(TX.init(params), count=2**31 - 1, schedule_count=2**31 - 1)
    params, state = fo.step(TX, params, params, state)
    assert fo.tree.get(state, "count") == fo.tree.get(state, "schedule_count") == 2**31 - 1
    assert params["w"].isfinite().all()


def test_a_leaf_unfrozen_late_shares_the_count():
    run = Run("step", fo.adam(1.0), tensors(a=0, b=0))
    run(tensors(a=1, b=None))
    wanted = (0.1 / (1 - 0.9**2)) / (0.001 / (1 - 0.999**2)) ** 0.5
    assert_values(run(tensors(a=1, b=1)), a=-2, b=-wanted)


def test_prints_and_pickles_as_its_call():
    text = (
        "named_chain(('clip', clip(1.0)), "
        "('step', adamw(cosine_decay_schedule(0.1, 5), mask=~match('*.bias'))))"
    )
    tx = eval(text, vars(fo))
    assert repr(tx) == repr(pickle.loads(pickle.dumps(tx))) == text
    text = "inject_hyperparams(adamw, static_args=('b1',))(0.1, b2=0.9)"
    assert repr(pickle.loads(pickle.dumps(eval(text, vars(fo))))) == text


def test_unpacks_as_init_and_update():
    init, update = fo.scale(2.0)
    assert update([torch.ones(())], init([torch.ones(())]))[0] == [2]


def test_each_stage_gets_the_extras_that_it_takes():
    seen = []

    def named(updates, state, params, *, gain, unused=0):
        return seen.append({"gain": gain}) or (updates, state)

    def everything(updates, state, params, **extra):
        return seen.append(extra) or (updates, state)

    stages = [fo.GradientTransformation(lambda p: (), f) for f in (named, everything)]
    tx = fo.chain(fo.masked(stages[0], True), fo.sgd(0.1), stages[1])
    fo.step(tx, tensors(w=1), tensors(w=1), tx.init(tensors(w=1)), gain=2, other=3)
    assert seen == [{"gain": 2}, {"gain": 2, "other": 3}]


def test_records_and_their_shadows():
    run = Run("step", TX, tensors(w=[0, 0]))
    run(tensors(w=[30, 40]))
    assert fo.tree.get(run.state, "grad_norm") == 50
    with pytest.raises(KeyError, match=r"'0.0.count', '1.0.count'"):
        fo.tree.get(fo.chain(fo.adam(1), fo.adam(1)).init(run.params), "count")
    run = Run("step", fo.inject_hyperparams(fo.sgd)(0.1), tensors(w=0))
    run.state = fo.tree.set(run.state, learning_rate=2)
    assert_values(run(tensors(w=1)), w=-2)
    run.state.hyperparams["learning_rate"] = 0.5  # optax's habit
    assert_values(run(tensors(w=1)), w=-2.5)


def test_match_nests_and_sees_through_wrappers():
    params = {"_orig_mod.head.bias": torch.ones(()), "body": [torch.ones(()), torch.ones(())]}
    assert fo.match("head.*", "body.1")(params) == dict(zip(params, [True, [False, True]]))
    inner = fo.masked(fo.scale(2.0), fo.match("*.bias", "body.0"))
    tx = fo.masked(inner, ~fo.match("*.bias"))
    assert optree.tree_leaves(tx.update(params, tx.init(params))[0]) == [1, 2, 1]


def test_a_mask_may_be_a_prefix():
    params = {"a": [torch.ones(()), torch.ones(())], "b": torch.ones(())}
    tx = fo.freeze({"b": np.True_, "a": False})
    assert tx.update(params, tx.init(params))[0] == {"a": [1, 1], "b": 0}


@dataclass(frozen=True)
class Remember(fo.Rule):
    State = fo.TraceState

    def update_leaf(self, grad, param, shared, last):
        return last, grad


def test_a_rule_that_keeps_its_gradient_keeps_a_copy():
    fo.testing.check_transform(Remember(), skip=("compile", "fuse"))


@pytest.mark.slow
def test_importing_is_light():
    heavy = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "jax", "sympy")
    code = f"import sys, funcopt; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
