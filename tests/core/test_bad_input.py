"""Each mistake gets an error with the path or argument and the remedy, and changes nothing."""

import math

import numpy as np
import optree
import pytest
import torch

import funcopt as fo
from tests.support.pure import eager_step

TX = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1))


def tree(**changes):
    return {"a": torch.ones(2), "layer": {"w": torch.ones(2, 3), **changes}}


def cyclic():
    loop = {"a": torch.ones(2)}
    loop["layer"] = loop
    return loop


def nested(depth):
    deep = torch.ones(1)
    for _ in range(depth):
        deep = [deep]
    return deep


W = r"grads\['layer.w'\]"
BAD_GRADIENTS = {
    "missing key": ({"a": torch.ones(2)}, "lacks 'layer'.*None for a leaf that has no gradient"),
    "extra key": (tree(v=torch.ones(1)), r"grads\['layer'\].*also has 'v'"),
    "list for dict": ([torch.ones(2), torch.ones(2, 3)], "is a list, but params is a dict"),
    "leaf for subtree": ({"a": torch.ones(2), "layer": torch.ones(2)}, r"grads\['layer'\] is a"),
    "subtree for leaf": (tree(w=[torch.ones(2, 3)]), f"{W} is a list, not a tensor"),
    "None for all": (None, "grads is a NoneType"),
    "shape": (tree(w=torch.ones(3, 2)), rf"{W} has shape \(3, 2\), but params.*\(2, 3\)"),
    "shape that broadcasts": (tree(w=torch.ones(3)), rf"{W} has shape \(3,\)"),
    "dtype": (tree(w=torch.ones(2, 3).double()), f"{W} is torch.float64.*Cast it"),
    "integers": (tree(w=torch.ones(2, 3).long()), f"{W} is torch.int64"),
    "complex": (tree(w=torch.ones(2, 3) * 1j), f"{W} is torch.complex64"),
    "device": (tree(w=torch.ones(2, 3, device="meta")), f"{W} is on meta, but params.* on cpu"),
    "sparse": (tree(w=torch.ones(2, 3).to_sparse()), f"{W} is sparse.*to_dense"),
    "number": (tree(w=1.0), f"{W} is a float, not a tensor"),
    "array": (tree(w=np.ones((2, 3))), f"{W} is a ndarray.*as_tensor"),
    "cyclic": (cyclic(), "lacks 'w'|contains itself"),
    "deep": (tree(w=nested(5000)), f"{W} is a list|nested more than"),
}
BAD_STATES = {
    "another rule": (fo.chain(fo.clip(1.0), fo.sgd(0.1)).init(tree()), "another chain's"),
    "another length": (fo.adamw(0.1).init(tree()), "another chain's"),
    "with a third buffer": (
        fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1, amsgrad=True)).init(tree()),
        "expects ScaleByAdamState, but got ScaleByAmsgradState",
    ),
    "other names": (TX.init({"b": torch.ones(2)}), "lacks 'a'"),
    "other shapes": (TX.init(tree(w=torch.ones(1, 3))), r"mu\['layer.w'\] has shape \(1, 3\)"),
    "other dtypes": (TX.init(tree(w=torch.ones(2, 3).double())), r"mu\['layer.w'\] is.*float64"),
    "other devices": (TX.init(tree(w=torch.ones(2, 3, device="meta"))), "is on meta"),
    "None": (None, "got NoneType"),
    "the gradients": (tree(), "got dict"),
}


@pytest.fixture(params=["step", "donated"])
def step(request):
    """A step that has run once, so that any plan it keeps is put to the test."""
    run = fo.fuse(TX, donate=True) if request.param == "donated" else lambda *a: eager_step(TX, *a)
    run(tree(), tree(), TX.init(tree()))
    return run


@pytest.mark.parametrize("name", BAD_GRADIENTS)
def test_bad_gradients(step, name):
    grads, words = BAD_GRADIENTS[name]
    params, state = tree(), TX.init(tree())
    with pytest.raises((TypeError, ValueError), match=words):
        step(params, grads, state)
    torch.testing.assert_close((params, state), (tree(), TX.init(tree())), rtol=0, atol=0)


@pytest.mark.parametrize("name", BAD_STATES)
def test_bad_state(step, name):
    state, words = BAD_STATES[name]
    params = tree()
    with pytest.raises((TypeError, ValueError), match=f"{words}.*this chain's `init`"):
        step(params, tree(), state)
    torch.testing.assert_close(params, tree(), rtol=0, atol=0)


def test_integer_leaves_take_only_none(step):
    params = tree(seen=torch.tensor([7]))
    with pytest.raises(ValueError, match=r"grads\['layer.seen'\].*int64.*Pass None"):
        step(params, tree(seen=torch.ones(1)), TX.init(params))
    assert step(params, tree(seen=None), TX.init(params))[0]["layer"]["seen"].item() == 7


def test_missing_params(step):
    with pytest.raises(ValueError, match=r"add_decayed_weights.* needs `params`"):
        TX.update(tree(), TX.init(tree()))
    with pytest.raises(ValueError, match="`params`"):
        step(None, tree(), TX.init(tree()))


BASE = torch.ones(6)
BAD_PARAMS = {
    "tied": ({"a": BASE, "b": BASE}, r"params\['a'\] and params\['b'\] share memory.*once"),
    "overlapping": ([BASE[:4], BASE[3:]], r"params\['0'\] and params\['1'\] share memory"),
    "module": (torch.nn.Linear(1, 1), "is a Linear.*named_parameters"),
    "generator": (torch.nn.Linear(1, 1).parameters(), "is a generator.*named_parameters"),
    "text": ({"name": "x"}, r"params\['name'\] is a str"),
    "sparse": ([BASE.to_sparse()], "is sparse"),
    "cyclic": (cyclic(), "`params` contains itself"),
    "deep": (nested(400), "nested more than 100 levels.*flat tree"),
    "absurdly deep": (nested(5000), "nested more than 100 levels"),
}


@pytest.mark.parametrize("name", BAD_PARAMS)
def test_bad_params(name):
    params, words = BAD_PARAMS[name]
    with pytest.raises((TypeError, ValueError), match=words):
        TX.init(params)


def test_the_deepest_tree_allowed_works():
    tx = fo.apply_if_finite(fo.adamw(0.1, weight_decay=0, mask=fo.match("*")))
    params, state = fo.step(tx, nested(100), nested(100), tx.init(nested(100)))
    assert optree.tree_leaves(params)[0].item() == pytest.approx(0.9)
    assert fo.tree.get(state, "count") == 1


def test_interleaved_and_neighbouring_views_are_apart():
    for params in ([BASE[::2], BASE[1::2]], [BASE[:3], BASE[3:]]):
        assert len(fo.tree.get(TX.init(params), "mu")) == 2


BAD_ARGUMENTS = {
    "negative bound": (lambda: fo.clip_by_global_norm(-1), "`max_norm` is -1.0.*at least 0"),
    "negative clip": (lambda: fo.clip(-1), "`max_delta`"),
    "norm type": (lambda: fo.clip_by_global_norm(1, norm_type=0), "`norm_type`.*above 0"),
    "text": (lambda: fo.adam("1e-3"), "`learning_rate` is the text.*learning_rate=0.001"),
    "injected text": (lambda: fo.inject_hyperparams(fo.adam)("1e-3"), "`learning_rate` is the t"),
    "text in a schedule": (lambda: fo.linear_schedule("1e-3", 0, 10), "`init_value` is the text"),
    "lr": (lambda: fo.adam(lr=1e-3), "no argument `lr`. Write learning_rate="),
    "injected lr": (lambda: fo.inject_hyperparams(fo.adam)(lr=1), "Write learning_rate="),
    "betas": (lambda: fo.adamw(1e-3, betas=(0.9, 0.99)), "Write b1= and b2="),
    "betas in place": (lambda: fo.adam(1e-3, (0.9, 0.99)), "`b1` is .*a tuple"),
    "parameters first": (lambda: fo.adam([BASE], 1e-3), "`learning_rate` is .*a list"),
    "no rate": (lambda: fo.sgd(None), "`learning_rate` is None"),
    "negative rate": (lambda: fo.sgd(-0.1), "`learning_rate`.*at least 0"),
    "NaN": (lambda: fo.adam(math.nan), "`learning_rate` is nan"),
    "NaN bound": (lambda: fo.clip_by_global_norm(math.nan), "`max_norm` is nan"),
    "infinite": (lambda: fo.scale(math.inf), "`step_size`.*finite"),
    "b2 of 1": (lambda: fo.adam(0.1, b2=1), "`b2`.*below 1"),
    "injected b2": (lambda: fo.inject_hyperparams(fo.adam)(0.1, b2=1), "`b2`.*below 1"),
    "NumPy": (lambda: fo.adam(0.1, eps=np.float32(-1)), "`eps`.*at least 0"),
    "negative decay": (lambda: fo.adamw(0.1, weight_decay=-1), "`weight_decay`"),
    "momentum": (lambda: fo.sgd(0.1, momentum=9), "`momentum`.*at most 1"),
    "lone nesterov": (lambda: fo.sgd(0.1, nesterov=True), "`nesterov` needs momentum"),
    "flag as text": (lambda: fo.adam(0.1, amsgrad="false"), "`amsgrad`.*True or False"),
    "vector": (lambda: fo.sgd(0.1, torch.ones(2)), r"shape \(2,\).*vmap"),
    "dtype": (lambda: fo.adam(0.1, mu_dtype="bf16"), "`mu_dtype`.*torch.bfloat16"),
    "uncalled": (lambda: fo.chain(fo.adam), r"Call it first, as in adam\("),
    "list of stages": (lambda: fo.chain([TX, TX]), r"unpack a list of them with \*"),
    "names twice": (lambda: fo.named_chain(("a", TX), ("a", TX)), "Give each stage its own"),
    "no names": (lambda: fo.named_chain(TX), "Pass pairs"),
    "mask as text": (lambda: fo.adamw(0.1, mask="*.w").init(tree()), r"match\("),
    "mask of names": (lambda: fo.freeze(["a"]).init(tree()), "`mask` the structure of the param"),
    "mask of numbers": (lambda: fo.freeze({"a": 1, "layer": 0}).init(tree()), r"mask\['a'\]"),
    "pattern typo": (lambda: fo.freeze(fo.match("*.bais")).init(tree()), r"'\*.bais'.*'layer.w'"),
    "no patterns": (lambda: fo.match(["a"]), "Pass strings"),
    "label": (
        lambda: fo.partition({"x": TX}, {"a": "x", "layer": "y"}).init(tree()),
        r"param_labels\['layer.w'\] is 'y'.*Add a stage",
    ),
    "extra": (lambda: TX.update(tree(), TX.init(tree()), tree(), cuont=1), "the extra 'cuont'"),
    "record": (lambda: fo.tree.set(TX.init(tree()), learning_rate=1), "inject_hyperparams"),
    "schedule's value": (lambda: fo.sgd(lambda t: "0.1").init(tree()), "the schedule's value"),
    "static_args": (lambda: fo.inject_hyperparams(fo.adam, "lr"), "`static_args`.*learning_rate"),
    "updates": (lambda: fo.apply_updates(tree(), tree(w=BASE)), r"updates\['layer.w'\] has shape"),
}


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_bad_arguments(name):
    call, words = BAD_ARGUMENTS[name]
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (lambda u, s, p: u, r"must return the pair \(updates, state\)"),
        (lambda u, s, p: (s, u), "the updates that a stage returned"),
        (lambda u, s, p: (fo.tree.map(torch.sum, u), s), r"\['a'\] has shape \(\)"),
        (lambda u, s: (u, s), "Add `params=None`"),
    ],
)
def test_faulty_user_stage(update, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tx = fo.chain(fo.GradientTransformation(lambda p: (), update), fo.add_decayed_weights(0.1))
        fo.step(tx, tree(), tree(), tx.init(tree()))


@pytest.mark.slow
def test_compiled_steps_report_the_path_too():
    torch.compiler.reset()
    step = torch.compile(lambda *args: fo.step(TX, *args), backend="eager")
    with pytest.raises(ValueError, match=rf"{W} has shape \(3,\)"):
        step(tree(), tree(w=torch.ones(3)), TX.init(tree()))


def test_a_rule_that_uses_what_it_did_not_ask_for():
    class Greedy(fo.Rule):
        def update_leaf(self, grad, param, shared):
            return 0.1 * param

    with pytest.raises(TypeError, match=r"needs_params = True.*`State`: \[\]"):
        fo.step(Greedy(), [torch.ones(1)], [torch.ones(1)], fo.EmptyState())
