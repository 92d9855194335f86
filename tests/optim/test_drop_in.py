"""What people do to a torch optimizer, done to `funcopt.optim` and to its twin."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import funcopt as fo
from tests.support.models import assert_same_weights, loss_at, mlp, train
from tests.support.optimizers import (
    decayed_groups,
    drop_in,
    from_factory,
    torchs,
    traces,
)

BOTH = pytest.mark.parametrize("make", [drop_in, from_factory])


def assert_twins(program, make=drop_in):
    """`program(model, make)` trains the model alike with either optimizer."""
    models = mlp(), mlp()
    program(models[0], make)
    program(models[1], torchs)
    assert_same_weights(*models)


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: t / 8]),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda t: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 3),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 6]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]
    ),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 8),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]
    ),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "PolynomialLR": lr_scheduler.PolynomialLR,
}


def test_every_scheduler_is_listed():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler"}


@BOTH
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduled_run_resumes_halfway(name, make):
    def run(first, second):
        model, saved = mlp(), None
        for make, steps in ((first, range(4)), (second, range(4, 8))):
            optimizer = make(decayed_groups(model))
            scheduler = SCHEDULERS[name](optimizer)
            if saved:
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            for step in steps:
                train(model, optimizer, [step])
                scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
        return model, optimizer

    model, optimizer = run(torchs if make is drop_in else make, make)
    assert_same_weights(model, run(torchs, torchs)[0])
    assert traces(optimizer) == 1


@BOTH
def test_any_number_of_a_group_is_live(make):
    def program(model, make):
        rate = torch.tensor(0.05, dtype=torch.float64)
        optimizer = make(decayed_groups(model), lr=rate)
        for step in range(5):
            train(model, optimizer, [step])
            rate.mul_(0.5)
            optimizer.param_groups[0].update(weight_decay=0.2 + step, betas=[0.5, 0.9], eps=1e-3)
            optimizer.param_groups[1]["weight_decay"] = 0.3 * (step % 2)

    assert_twins(program, make)


@BOTH
@pytest.mark.parametrize("how", ["unfrozen", "added", "unused"])
def test_a_late_layer_starts_its_own_count(make, how):
    def program(model, make):
        model[0].requires_grad_(how == "unused")
        optimizer = make((model[2] if how == "added" else model).parameters())
        for step in range(20):
            loss_at(model, step).backward()
            model[0].zero_grad()
            optimizer.step()
            optimizer.zero_grad()
        model.requires_grad_(True)
        if how == "added":
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01, "name": "body"})
        train(model, optimizer, range(3))
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer.load_state_dict(saved)
        train(model, optimizer, range(3))

    assert_twins(program, make)


EDITS = {
    "delete": lambda o, p: o.state.pop(p),
    "clear": lambda o, p: o.state.clear(),
    "empty": lambda o, p: o.state[p].clear(),
    "new_dict": lambda o, p: setattr(o, "state", type(o.state)(dict)),
    "look": lambda o, p: o.state[nn.Parameter(torch.ones(1))] and None,
    "drop_parameter": lambda o, p: o.param_groups[0]["params"].pop(0),
    "copy": lambda o, p: o.state.update({q: copy.deepcopy(s) for q, s in o.state.items()}),
    "own_key": lambda o, p: o.state[p].update(note=3),
}
TORCH_EDITS = {
    "zero_step": lambda o, p: o.state[p]["step"].zero_(),
    "new_step": lambda o, p: o.state[p].update(step=torch.tensor(40.0)),
    "mask_moment": lambda o, p: o.state[p]["exp_avg"].mul_(p > 0),
    "new_moment": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
    "transposed": lambda o, p: o.state[p].update(exp_avg=p.detach().T.contiguous().T),
    "data": lambda o, p: [setattr(x, "data", x.data.clone()) for x in o.state[p].values()],
    "maximize": lambda o, p: o.param_groups[0].update(maximize=True),
}


@pytest.mark.parametrize(
    ("make", "edit"),
    [(drop_in, name) for name in EDITS | TORCH_EDITS] + [(from_factory, name) for name in EDITS],
)
def test_an_edit_of_the_state_acts_as_in_torch(make, edit):
    states = []

    def program(model, make):
        optimizer = make(model.parameters())
        train(model, optimizer, range(3))
        (EDITS | TORCH_EDITS)[edit](optimizer, model[0].weight)
        train(model, optimizer, range(3, 6))
        if edit in TORCH_EDITS:
            states.append(optimizer.state_dict()["state"])

    assert_twins(program, make)
    assert_close(states[:1], states[1:])


def chained(groups):
    return fo.Optimizer(groups[0]["params"], fo.adamw(0.05, weight_decay=0.01), fused=False)


@pytest.mark.parametrize("make", [drop_in, from_factory, chained])
def test_a_parameter_grows_and_is_pruned_as_in_gaussian_splatting(make):
    def run(make):
        points = nn.Parameter(torch.arange(6.0, dtype=torch.float64).view(3, 2))
        optimizer = make([{"params": [points], "name": "xyz"}])
        group = optimizer.param_groups[0]
        for resize in (lambda x: torch.cat([x, x[:2] / 2]), lambda x: x[1:].clone(), None):
            for _ in range(2):
                points.grad = points.detach().sin()
                optimizer.step()
            if resize:
                state = optimizer.state.pop(points)
                state.update({k: resize(x) for k, x in state.items() if x.ndim})
                group["params"][0] = points = nn.Parameter(resize(points.detach()))
                optimizer.state[points] = state
        return points

    assert_close(run(make), run(torchs))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has no way to swap state in")
@pytest.mark.torch_version
def test_state_that_is_swapped_in_advances_in_place():
    def run(make):
        train(model := mlp(), optimizer := make(model.parameters()), range(2))
        other, saved = copy.deepcopy((model, optimizer.state_dict()))
        swap_in = torch.optim.swap_in_optimizer_params_and_state
        for step in range(2, 5):
            with swap_in(optimizer, dict(other.named_parameters()), saved):
                train(other, optimizer, [step])
        train(model, optimizer, [7])
        return model.state_dict(), other.state_dict(), saved["state"]

    assert_close(run(drop_in), run(torchs))
    for tx, options in ((fo.adam, {"lr": 0.1}), (fo.adam(0.1), {})):
        with pytest.raises(RuntimeError, match="swapped in.*funcopt.step"):
            run(lambda params, tx=tx, x=options: fo.Optimizer(params, tx, fused=False, **x))


def test_a_step_leaves_the_counts_of_a_loaded_checkpoint():
    train(model := mlp(), optimizer := torchs(model.parameters()), range(2))
    (ours := drop_in(model.parameters())).load_state_dict(saved := optimizer.state_dict())
    train(model, ours, [2])
    assert (saved["state"][0]["step"], ours.state[model[0].weight]["step"]) == (2, 3)


@BOTH
def test_a_state_that_no_longer_fits_names_its_parameter(make):
    model = mlp()
    optimizer = make(model.named_parameters())
    train(model, optimizer, [0])
    model[2].bias.data = torch.zeros(1, dtype=torch.float64)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"'2.bias' of group 0.*\(2,\).*delete optimizer.state"):
        train(model, optimizer, [1])
    assert_same_weights(model, before, 0)


def test_the_state_has_only_parameters_that_have_had_a_gradient():
    params = [nn.Parameter(torch.ones(2)) for _ in range(40)]
    twins = copy.deepcopy(params)
    optimizer, twin = drop_in(params), torchs(twins)
    for _ in range(25):
        for p, q in zip(params, twins):
            p.grad = q.grad = torch.randn(2) if torch.rand(()) < 0.1 else None
        optimizer.step()
        twin.step()
        assert_close(optimizer.state_dict()["state"], twin.state_dict()["state"])
    assert_close(params, twins)
    assert traces(optimizer) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpp", "torch", "triton"])
@pytest.mark.parametrize("unscaled_first", [False, True])
def test_the_clip_and_a_grad_scaler_are_torchs(backend, unscaled_first):
    models, norms = (mlp(torch.float32), mlp(torch.float32)), ([], [])
    optimizers = (
        drop_in(decayed_groups(models[0]), max_grad_norm=0.1, backend=backend),
        torchs(decayed_groups(models[1])),
    )
    for is_torchs, (model, optimizer) in enumerate(zip(models, optimizers)):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_at(model, step) * (torch.inf if step in (0, 3) else 1)).backward()
            if is_torchs or unscaled_first:
                scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1) if is_torchs else None
            grad = model[0].weight.grad.clone()
            scaler.step(optimizer)
            scaler.update()
            norms[is_torchs].append(norm if is_torchs else optimizer.grad_norm)
            assert_close(model[0].weight.grad, grad, rtol=0, atol=0, equal_nan=True)
    assert_same_weights(*models, 1e-6)
    assert_close(*(x.state_dict()["state"] for x in optimizers))
    assert_close(*norms, equal_nan=True)


def test_the_bound_can_be_changed_and_is_copied():
    p = nn.Parameter(torch.zeros(2))
    optimizer = fo.optim.SGD([p], lr=1.0)
    p.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert optimizer.grad_norm is None
    optimizer.max_grad_norm = 1.0
    optimizer.step()
    assert_close(p.data, torch.tensor([-3.6, -4.8]))
    assert copy.deepcopy(optimizer).max_grad_norm == 1.0


@BOTH
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(make, clone):
    model = mlp()
    optimizer = make(decayed_groups(model))
    train(model, optimizer, range(2))
    other = clone((model, optimizer))
    train(model, optimizer, range(2, 4))
    train(*other, range(2, 4))
    assert_same_weights(model, other[0], 0)


def test_a_pickle_grows_with_the_parameters_and_no_faster():
    def size(count):
        params = [nn.Parameter(torch.ones(1)) for _ in range(count)]
        sum(params).backward()
        (optimizer := drop_in(params)).step()
        return len(pickle.dumps(optimizer.state_dict()))

    assert size(400) < 4.2 * size(100)


def test_narrow_and_strided_parameters_take_torchs_steps():
    weights = torch.randn(2, 3, 4, 5)
    a = [
        weights.bfloat16(),
        weights.contiguous(memory_format=torch.channels_last),
        weights.clone()[::2, 1:],
    ]
    b = copy.deepcopy(a)
    optimizer, twin = drop_in(a), torchs(b)
    for _ in range(3):
        for p, q in zip(a, b):
            p.grad = q.grad = torch.randn(p.shape).to(p.dtype)
        optimizer.step()
        twin.step()
    assert_close(a[1:], b[1:])
    assert_close(a[0], b[0], rtol=0.02, atol=0.01)  # torch rounds after each operation
    assert optimizer.state[a[0]]["exp_avg"].dtype == torch.float32


@pytest.mark.slow
@BOTH
def test_hooks_closures_and_compile(make):
    calls = []

    def program(model, make):
        optimizer = make(model.parameters())
        optimizer.register_step_post_hook(lambda *_: calls.append(make))

        def closure():
            optimizer.zero_grad()
            (loss := loss_at(model, 0)).backward()
            return loss

        assert optimizer.step(closure).ndim == 0
        (optimizer.step if make is torchs else torch.compile(optimizer.step, backend="eager"))()

    assert_twins(program, make)
    assert calls == [make, make, torchs, torchs]


@BOTH
class TestBadInput:
    def test_groups(self, make):
        model = mlp()
        named = list(model.named_parameters())
        with pytest.raises(ValueError, match="'0.bias' of group 1 is also in group 0"):
            make([{"params": named[:2]}, {"params": named[1:]}])
        with pytest.raises(ValueError, match="empty parameter list"):
            make([])
        for typo, option in (("weight_decy", "weight_decay"), ("LR", "lr"), ("beta", "betas")):
            with pytest.raises(ValueError, match=f"Group 1 .*{typo!r}. Write {option!r}"):
                make([{"params": named[:1]}, {"params": named[1:], typo: 0.1}])
        with pytest.raises(TypeError, match="nonsense"):
            make(named, nonsense=1)
        with pytest.raises(ValueError, match="Group 0 has `max_grad_norm`"):
            make([{"params": named, "max_grad_norm": 1.0}])
        optimizer = make([{"params": named, "lr_scale": 0.5, "name": "all", "max_momentum": 0.9}])
        optimizer.param_groups[0]["lr"] = "1e-3"
        with pytest.raises(TypeError, match=r"param_groups\[0\]\['lr'\]` is the text"):
            train(model, optimizer, [0])
        assert_same_weights(model, mlp(), 0)

    @pytest.mark.parametrize(
        ("other", "message"),
        [
            ("shapes", r"parameter 2 of group 0 .*\(3, 4\).*\(2, 4\)"),
            ("fewer", "group 0 has 2 parameters there, and 4 here"),
            ("groups", "groups: 2, where this optimizer has 1"),
            *[(name, "Group 0 .* not from") for name in ("SGD", "NAdam", "RAdam", "lion")],
            ("Adamax", "[Gg]roup 0"),
        ],
    )
    def test_a_refused_checkpoint_changes_nothing(self, make, other, message):
        model, source = mlp(), mlp()
        if other == "shapes":
            source[2] = nn.Linear(4, 3).double()
        params = {"fewer": source[0].parameters(), "groups": decayed_groups(source)}
        params = params.get(other, source.parameters())
        saver = (
            fo.Optimizer(params, fo.lion, lr=0.1)
            if other == "lion"
            else getattr(torch.optim, other, make)(params, lr=0.1)
        )
        train(source, saver, [0])
        optimizer = make(model.parameters())
        train(model, optimizer, [0])
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saver.state_dict())
        train(model, optimizer, [1])
        train(twin := mlp(), torchs(twin.parameters()), [0, 1])
        assert_same_weights(model, twin)

    def test_names_decide_where_there_are_any(self, make):
        model, twin = mlp(), mlp()
        saver = make([(f"module.{name}", p) for name, p in model.named_parameters()][::-1])
        train(model, saver, [0])
        optimizer = make(model.named_parameters())
        optimizer.load_state_dict(saver.state_dict())
        train(model, optimizer, [1])
        train(twin, torchs(twin.parameters()), [0, 1])
        assert_same_weights(model, twin)
        with pytest.raises(ValueError, match="Group 0 .* is for .*'param_names'"):
            make(zip("abcd", model.parameters())).load_state_dict(saver.state_dict())


def test_the_classes_have_public_paths():
    ours = {getattr(fo.optim, x) for x in fo.optim.__all__} - {
        getattr(torch.optim, x) for x in torch.optim.__all__
    }
    assert {inspect.getmodule(x) for x in ours} == {fo.optim}


def test_a_loop_that_offloads_the_state_through_data():
    def program(model, make):
        optimizer = make(model.parameters())
        for step in range(5):
            train(model, optimizer, [step])
            assert all(own["step"] == step + 1 + (step > 2) for own in optimizer.state.values())
            for own in optimizer.state.values():
                for name, x in own.items():
                    x.data = x.data + (name == "step" and step == 2)

    assert_twins(program)


def test_plain_steps_keep_the_view():
    optimizer = drop_in((model := mlp()).parameters())
    train(model, optimizer, range(1))
    view = optimizer._run.view
    for step in range(1, 4):
        train(model, optimizer, [step])
        copy.deepcopy(optimizer.state_dict())
    assert optimizer._run.view is view


@BOTH
def test_a_dict_from_get_state_dict_loads_by_its_names(make):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def on(model, *groups):
        named = dict(model.named_parameters())
        return make([{"params": [(k, named[k]) for k in group]} for group in groups])

    model = nn.ParameterDict({k: torch.zeros(2) for k in "abc"})
    optimizer = on(model, "ab", "c")
    sum(i * p.sum() for i, p in enumerate(model.values(), 1)).backward()
    optimizer.step()
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    (other := on(model, "ba", "c")).load_state_dict(saved)
    for p in model.values():
        assert_close(other.state[p], optimizer.state[p])
    with pytest.raises(ValueError, match="'c', which the state_dict has in another group"):
        on(model, "ac", "b").load_state_dict(saved)


@pytest.mark.torch_version
def test_the_rest_of_torch_optim():
    assert fo.optim.lr_scheduler is lr_scheduler and fo.optim.Optimizer is torch.optim.Optimizer
    from funcopt.optim.lr_scheduler import LambdaLR

    assert (LambdaLR, fo.optim.LBFGS) == (lr_scheduler.LambdaLR, torch.optim.LBFGS)
    for name in filter(str.islower, torch.optim.__all__):
        assert getattr(fo.optim, name) is getattr(torch.optim, name)
    with pytest.raises(ValueError, match="For no clip, pass None"):
        drop_in(mlp().parameters(), max_grad_norm=0)
