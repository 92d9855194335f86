"""`state_dict` and `load_state_dict` in one process."""

import enum
import functools
import io
import itertools
from collections import OrderedDict
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import funcopt as fo
from tests import registry
from tests.support.checkpoints import assert_same, stepped

VERSION = "funcopt_format_version"


def through_torch_save(flat):
    file = io.BytesIO()
    torch.save(flat, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(flat):
    return safetensors.torch.load(safetensors.torch.save(flat))


def keys_of(tx, params):
    return [key for key in fo.state_dict(tx.init(params)) if key != VERSION]


@pytest.mark.parametrize("entry", registry.entries(), ids=str)
def test_every_stage_resumes_bit_for_bit_after_any_step(entry):
    tx, start = entry.make(), entry.params()
    run = list(entry.run(functools.partial(fo.step, tx), start, tx.init(start)))
    params, state = start, tx.init(start)
    for i, expected in enumerate(run):
        tx = entry.make()
        flat = (through_torch_save, through_safetensors)[i % 2](fo.state_dict(state))
        loaded = fo.load_state_dict(tx.init(start), dict(reversed(flat.items())))
        assert_same(loaded, state)
        ((params, state),) = entry.run(functools.partial(fo.step, tx), params, loaded, [i])
        assert_same((params, state), expected)


@pytest.mark.slow
def test_donated_steps_resume_bit_for_bit_in_a_new_fused_step():
    rate = fo.warmup_cosine_decay_schedule(0.0, 0.1, 3, 40, 0.01)
    inner = fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate)))
    tx, entry = fo.accumulate(inner, 2), registry.Entry("", None, steps=40)
    params = entry.params()
    run = entry.run(fo.fuse(tx, donate=True), params, tx.init(params))
    saved = [(fo.tree.map(torch.clone, params), fo.state_dict(state)) for params, state in run]
    for i, ((params, flat), expected) in enumerate(itertools.pairwise(saved), 1):
        params, state = fo.tree.map(torch.clone, params), fo.load_state_dict(tx.init(params), flat)
        ((params, state),) = entry.run(fo.fuse(tx, donate=True), params, state, [i])
        assert_same((params, fo.state_dict(state)), expected)


def test_keys_name_the_stage_the_field_and_the_parameter():
    tx = fo.chain(
        fo.trace(0.5),
        fo.named_chain(("late", fo.masked(fo.trace(0.5), fo.match("head.*")))),
        fo.apply_if_finite(fo.trace(0.5)),
    )
    assert keys_of(tx, {"head.bias": torch.ones(1), "layers": [torch.ones(1)]}) == [
        "trace.0/trace/head.bias",
        "trace.0/trace/layers/[0]",
        "late/trace.0/trace/head.bias",
        "apply_if_finite.0/notfinite_count",
        "apply_if_finite.0/last_finite",
        "apply_if_finite.0/total_notfinite",
        "trace.1/trace/head.bias",
        "trace.1/trace/layers/[0]",
    ]


def test_stateless_stages_nesting_and_hyperparameters_do_not_matter():
    params = {"w": torch.ones(2)}
    state = stepped(fo.adam(0.1), params)
    other = fo.chain(fo.clip(1.0), fo.chain(fo.adamw(lambda t: 0.1 * t, b1=0.5)))
    loaded = fo.load_state_dict(other.init(params), fo.state_dict(state))
    assert_same(fo.tree.get(loaded, "mu"), fo.tree.get(state, "mu"))


@pytest.mark.parametrize("nothing", [None, (), {}, [None]])
def test_a_users_stateless_stage_takes_no_ordinal(nothing):
    state = (nothing, torch.ones(1))
    assert list(fo.state_dict(state)) == [VERSION, "custom.0"]
    assert_same(fo.load_state_dict(state, fo.state_dict(torch.ones(1))), state)


@pytest.mark.parametrize("members", [2, 3])
def test_an_ensemble_in_an_open_window(members):
    tx = fo.dynamic_loss_scale(fo.accumulate(fo.adam(0.1), 2))
    params = {"a": torch.randn(members, 2), "b": torch.randn(members)}
    state = torch.vmap(lambda p: fo.step(tx, p, p | {"b": None}, tx.init(p))[1])(params)
    flat = through_safetensors(fo.state_dict(state))
    assert flat["accumulate.0/seen/a"].tolist() == [True] * members
    assert_same(fo.load_state_dict(torch.vmap(tx.init)(params), flat), state)


def test_exports_and_loaded_states_are_copies():
    tx, params = fo.adam(0.1), {"w": torch.zeros(1)}
    state, like = tx.init(params), tx.init(params)
    first = fo.state_dict(state)
    updates, state = tx.update({"w": torch.ones(1)}, state, params)
    torch.testing.assert_close(updates["w"], torch.tensor([-0.1]))
    second = fo.state_dict(state)
    assert (first["scale_by_adam.0/count"], second["scale_by_adam.0/count"]) == (0, 1)
    torch.testing.assert_close(second["scale_by_adam.0/mu/w"], torch.tensor([0.1]))
    loaded = fo.load_state_dict(like, second)
    for tensor in second.values():
        tensor.fill_(7)
    assert_same(loaded, state)
    assert_same(like, tx.init(params))
    assert state[0].count == 1


def test_dtypes_and_memory_formats_are_kept():
    params = {
        "half": torch.randn(3, dtype=torch.bfloat16),
        "double": torch.randn(3, dtype=torch.float64),
        "complex": torch.randn(3, dtype=torch.complex64),
        "conv": torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "empty": torch.randn(0, 2),
    }
    tx = fo.adam(0.1)
    state = stepped(tx, params)
    loaded = fo.load_state_dict(tx.init(params), through_safetensors(fo.state_dict(state)))
    assert_same(loaded, state)
    assert loaded[0].mu["conv"].stride() == params["conv"].stride()


def test_a_differentiable_state_is_saved_without_its_graph():
    tx, params = fo.adam(0.1), [torch.ones(1, requires_grad=True)]
    flat = fo.state_dict(tx.update([params[0] * 2], tx.init(params), params)[1])
    assert not any(tensor.requires_grad for tensor in flat.values())


class Label(enum.Enum):
    A = "a"


class Pair(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor


def test_awkward_names_never_collide():
    names = [
        "a/b",
        "a.b",
        "a%2Fb",
        "0",
        0,
        "[0]",
        "%5B0]",
        (0,),
        "(0)",
        "",
        "w@1",
        "w",
        None,
        "None",
    ]
    names += [Label.A, "Label.A", 0.5, "ü", "module.w", "module", "module.module.w"]
    params = OrderedDict((name, torch.randn(1)) for name in names)
    params["a"] = {"b": torch.randn(1), 0: torch.randn(1), "c": Pair(*torch.randn(2, 1))}
    tx = fo.accumulate(fo.trace(0.5), 2)
    state = stepped(tx, params, 3)
    assert_same(fo.load_state_dict(tx.init(params), fo.state_dict(state)), state)


def test_keys_with_no_lasting_name_are_refused():
    with pytest.raises(TypeError, match="object as a key.*named_parameters"):
        fo.state_dict(fo.trace(0.5).init({object(): torch.ones(1)}))


@pytest.mark.parametrize("inner", ["body", "module"])
def test_names_that_wrappers_have_prefixed(inner):
    model = nn.ModuleDict({"0": nn.Linear(1, 2), inner: nn.ModuleDict({"0": nn.Linear(2, 3)})})
    tx, plain = fo.adam(0.1), dict(model.named_parameters())
    state = stepped(tx, plain)
    if inner == "body":
        model["body"] = checkpoint_wrapper(torch.compile(model["body"]))
    wrapped = dict(torch.compile(nn.ModuleDict({"module": model})).named_parameters())
    assert all(name.startswith("_orig_mod.module.") for name in wrapped)
    loaded = fo.load_state_dict(tx.init(wrapped), fo.state_dict(state))
    assert_same(list(loaded[0].mu.values()), list(state[0].mu.values()))
    assert_same(fo.load_state_dict(tx.init(plain), fo.state_dict(loaded)), state)


@pytest.mark.parametrize("masked", [False, True])
def test_an_open_window_remembers_gradients_by_name(masked):
    tx = fo.accumulate(fo.adamw(0.1, weight_decay=0.1), 2)
    tx = fo.masked(tx, ~fo.match("left out")) if masked else tx
    params = OrderedDict({"left out": torch.ones(1), "steps": torch.tensor(3)})
    params.update(a=torch.ones(1), b=torch.ones(1))
    nothing = dict.fromkeys(params)
    state = fo.step(tx, params, nothing | {"a": torch.ones(1)}, tx.init(params))[1]
    params = OrderedDict(reversed(params.items()))
    state = fo.load_state_dict(tx.init(params), fo.state_dict(state))
    params = fo.step(tx, params, nothing, state)[0]
    torch.testing.assert_close((params["a"].item(), params["b"].item()), (0.89, 1.0))


@pytest.mark.parametrize(
    "state",
    [
        torch.ones(2),
        {"steps": 3, "rate": 0.1, "warm": True, "unused": None, "mu": {"w": torch.ones(1)}},
        (torch.ones(1), [torch.ones(2)], Pair(torch.ones(1), fo.TraceState([torch.ones(1)]))),
        (),
    ],
)
def test_a_state_of_the_users_own_making(state):
    like = fo.tree.map(lambda x: x * 0 if torch.is_tensor(x) else type(x)(), state)
    assert_same(fo.load_state_dict(like, through_safetensors(fo.state_dict(state))), state)


def test_a_number_assigned_to_a_hyperparameter():
    tx, params = fo.inject_hyperparams(fo.sgd)(0.1), [torch.ones(1)]
    state = tx.init(params)
    state.hyperparams["learning_rate"] = 0.3
    loaded = fo.load_state_dict(tx.init(params), fo.state_dict(state))
    assert_same(loaded.hyperparams["learning_rate"], torch.tensor(0.3))


def test_one_error_lists_all_that_differs():
    tx = fo.trace(0.5)
    saved = {name: torch.ones(2) for name in ("good", "gone", "shape", "dtype")}
    params = {"good": torch.ones(2), "new": torch.ones(2), "shape": torch.ones(3)}
    params["dtype"] = torch.ones(2, dtype=torch.float64)
    like = tx.init(params)
    with pytest.raises(ValueError) as error:
        fo.load_state_dict(like, fo.state_dict(stepped(tx, saved)))
    for line in (
        "lacks 'trace.0/trace/new'",
        "also has 'trace.0/trace/gone'",
        "'trace.0/trace/shape' has shape (2,), but (3,)",
        "'trace.0/trace/dtype' is torch.float32, but torch.float64",
    ):
        assert line in str(error.value)
    assert_same(like, tx.init(params))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda flat: flat | {VERSION: torch.tensor(3)}, ValueError, "version 3.*Upgrade"),
        (lambda flat: {}, ValueError, "has no tensor 'funcopt_format_version'"),
        (lambda flat: {"optimizer": flat}, ValueError, r"Pass flat\['optimizer'\]"),
        (lambda flat: {"state": {}, "param_groups": []}, ValueError, "from_torch_optim"),
        (lambda flat: "state.pt", TypeError, "`flat` is a str"),
        (lambda flat: flat | {"accumulate.0/mini_step": 1}, ValueError, "int, not a tensor"),
        (lambda flat: flat | {7: torch.ones(1)}, ValueError, "also has 7"),
        (lambda flat: flat | {"trace.0/trace/w": torch.ones(1).to("meta")}, ValueError, "meta"),
        (
            lambda flat: {k: v for k, v in flat.items() if "acc_grads" not in k},
            ValueError,
            "lacks 'accumulate.0/acc_grads/w'",
        ),
        (
            lambda flat: fo.state_dict(fo.scale_by_adam().init({"w": torch.ones(1)})),
            ValueError,
            "(?s)lacks .*'trace.0/trace/w'.*also has 'scale_by_adam.0/count'",
        ),
    ],
)
def test_bad_checkpoints(change, error, message):
    like = fo.accumulate(fo.trace(0.5), 2).init({"w": torch.ones(1)})
    with pytest.raises(error, match=message):
        fo.load_state_dict(like, change(fo.state_dict(like)))


def test_bad_states():
    with pytest.raises(TypeError, match="Pass the state"):
        fo.state_dict(fo.adam(0.1))
    with pytest.raises(TypeError, match="holds a str at 'custom.0/mode'"):
        fo.state_dict({"mode": "fast"})
    with pytest.raises(TypeError, match="`check_across` is 'world'"):
        fo.state_dict((), check_across="world")
